"""Drains with times and objects, and cancellations, under a running daemon."""

import time

import pytest
from processes import wait_for

DRAINING = "its allocation is draining"


def listed(bridge):
    """The slots by host, once the status has all of their allocations."""
    slots = {slot["node"]["host"]: slot for slot in bridge.slots()}
    wait_for(lambda: len(bridge.status()["allocations"]) == len({slot["batch_id"] for slot in slots.values()}), "them")
    return slots


def test_a_timed_drain_outlasts_a_restart_and_is_withdrawn_by_resume(bridge):
    (before,) = bridge.start().slots()
    start = int(time.time()) + 3600
    bridge.run("drain", "DEMO", "--start", f"@{start}", "--deadline", f"@{start + 600}")
    bridge.restart_daemon()
    wait_for(lambda: [(s["retires"], s["dies"]) for s in bridge.slots()] == [(start, start + 600)], "the slot's times")
    status = bridge.status()
    assert status["order"] == "running" and "Drain of the site: no job starts from " in bridge.run("status")
    assert status["drains"] == [{"allocation": "", "node": "", "start": start, "deadline": start + 600, "until": None}]
    bridge.submit("true").wait()
    assert "Withdrew the drain of the site" in bridge.run("resume", "DEMO")
    wait_for(lambda: bridge.slots() == [before], "the slot's own times")
    assert bridge.status()["drains"] == []


def test_at_the_deadline_a_job_is_ended_and_it_runs_again_once_the_drain_has_lapsed(bridge):
    job = bridge.start().gated()
    job.running()
    (first,), deadline = bridge.allocations(), int(time.time()) + 15
    bridge.run(
        "drain", "DEMO", "--start", f"@{deadline - 2}", "--deadline", f"@{deadline}", "--until", f"@{deadline + 4}"
    )
    wait_for(lambda: first not in bridge.allocations(), "the allocation to end")
    assert time.time() >= deadline and "the deadline of a drain has passed" in bridge.log()
    job.running(2)
    assert time.time() >= deadline + 4
    job.finish(starts=2)
    assert not bridge.status()["node_types"][0]["hindrance"]


def test_a_node_or_an_allocation_drains_alone_and_takes_jobs_again_after_resume(bridge):
    bridge.start(ALLOCATIONS=2)
    jobs = [bridge.gated(RequestCpus=4) for _ in range(2)]
    assert {job.running() for job in jobs} == {"cn1", "cn2"}
    slot = listed(bridge)["cn1"]
    name = slot["node"]["allocation"]
    for words in (
        ["CN1.example.org"],
        ["--node", f"slot1@cn1-{name}@bridge"],
        [name],
        ["--allocation", slot["batch_id"]],
    ):
        assert name in bridge.run("drain", "DEMO", *words)
        wait_for(lambda: bridge.problems() == {"cn1": DRAINING, "cn2": ""}, "one slot to close")
        status = bridge.status()
        assert [held["name"] for held in status["allocations"] if held["state"] == "draining"] == [name]
        assert status["order"] == "running"
        bridge.cycles(1)
        bridge.run("resume", "DEMO", *words)
        bridge.settle(2)
    bridge.run("drain", "DEMO", "cn1")
    for job in jobs:
        job.finish()
    wait_for(lambda: slot["batch_id"] not in bridge.allocations(), "its allocation to end")


def test_a_cancelled_allocation_is_no_failure_and_resume_does_not_save_it(bridge):
    job = bridge.start(MAX_FAILURES=1).gated()
    job.running()
    (slot,) = listed(bridge).values()
    bridge.kill_daemon()
    bridge.write_knobs(NODE_CPUS="many")
    assert "is being cancelled" in bridge.run("cancel", "DEMO", slot["batch_id"])
    bridge.run("resume", "DEMO")
    bridge.start(nodes=0, NODE_CPUS=4)
    job.running(2)
    job.finish(starts=2)
    assert slot["batch_id"] not in bridge.allocations() and "an operator has cancelled it" in bridge.log()
    assert "tries with allocations" not in bridge.log()


def test_a_drain_closes_the_slots_while_the_batch_system_fails(bridge):
    job = bridge.start().gated()
    job.running()
    (bridge.sshd.bin / "ps").symlink_to("/bin/false")
    (bridge.sshd.bin / "id").symlink_to("/bin/false")
    wait_for(lambda: "batch" in bridge.status()["alarms"], "the listing to fail")
    bridge.run("drain", "DEMO")
    bridge.wait_for_problem(DRAINING)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["drain", "DEMO", ""], "has no allocation or node ''"),
        (["drain", "DEMO", "--node", "cn9"], "has no node 'cn9'"),
        (["cancel", "DEMO", "4711"], "has no allocation '4711'"),
        (["drain", "DEMO", "--deadline", "soon"], "--deadline 'soon': expected a time such as"),
        (["drain", "DEMO", "--deadline", "2020-01-01"], "which has passed"),
        (["drain", "DEMO", "--start", "2h", "--deadline", "1h"], "before the start"),
        (["drain", "DEMO", "--deadline", "2h", "--until", "1h"], "must be after the start and the deadline"),
    ],
)
def test_a_wrong_order_is_refused_and_changes_nothing(bridge, words, said):
    bridge.write_knobs()
    bridge.state.mkdir()
    done = bridge.attempt(*words)
    assert done.returncode == 1 and said in done.stderr and not (bridge.state / "DEMO.control").exists()


def test_a_drain_corrects_one_that_it_overlaps_but_opens_no_closed_site(bridge):
    def drain(*words):
        bridge.run("drain", "DEMO", *words)
        status = bridge.status()
        return status["order"], len(status["drains"])

    bridge.write_knobs()
    bridge.state.mkdir()
    assert drain("--start", "1d", "--until", "2d") == drain("--start", "25h", "--until", "2d") == ("running", 1)
    assert drain("--start", "8d", "--until", "9d") == ("running", 2)
    assert drain("--deadline", "1h") == ("draining", 1)
    assert drain("--start", "1d") == ("draining", 2)
