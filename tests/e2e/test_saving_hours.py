"""Allocations that give nodes back, or end early, on real Slurm."""

import time

from gated import Gated

from condor_hooks.testbed.host import wait_for

QUICK = {"BATCH_POLL_INTERVAL": "0.5s", "QUEUE_POLL_INTERVAL": "0.1s"}


def test_an_idle_node_goes_back_to_slurm_and_the_job_on_the_other_runs_on(empty):
    def hosts():
        return empty.login.run("squeue", "--noheader", "--format=%N").split()

    began, knobs = time.time(), {**QUICK, "NODES": 2, "MAX_ALLOCATIONS": 1, "SHRINK": "true"}
    empty.configure(**knobs, IDLE_TIMEOUT="1h")
    job = Gated(empty, first=None, commands='requirements = CondorHooksNode =!= "cn2"')
    assert job.running() == "cn1" and hosts() == ["cn[1-2]"]
    (whole,) = wait_for("both nodes", lambda: [one for one in empty.status()["allocations"] if one["nodes_alive"] == 2])
    empty.configure(**knobs, IDLE_TIMEOUT="1s")
    wait_for("Slurm to take cn2", lambda: hosts() == ["cn1"])
    (shrunk,) = wait_for("the status", lambda: [one for one in empty.status()["allocations"] if one["nodes"] == 1])
    assert (shrunk["name"], 2 * shrunk["cores"]) == (whole["name"], whole["cores"])
    job.finish()
    wait_for("the allocation to go", lambda: not empty.allocations())
    assert [decision["action"] for decision in empty.decisions(began)].count("shrink") == 1


def test_an_allocation_ends_in_place_of_a_drain_and_its_job_runs_again(empty):
    """Each allocation takes jobs for a minute, and may end early in the second half of that."""
    began, knobs = time.time(), {**QUICK, "LIFETIME": "10m", "DRAIN_PERIOD": 540 - 60, "IDLE_TIMEOUT": "5m"}
    empty.configure(**knobs, MAX_LOST_TIME="1h")
    job = Gated(empty, first=None)
    job.running()
    wait_for("the early end", lambda: any("within MAX_LOST_TIME" in made["reason"] for made in empty.decisions(began)))
    empty.configure(**knobs)
    job.running(2)
    job.finish(starts=None)
    assert not empty.status()["node_types"][0]["hindrance"]
