"""A job whose output was not stored does not run again, unless it has changed."""

import pytest
from jobs import EVICTED, HELD, TERMINATED
from processes import wait_for


class Counted:
    """A job that counts its runs, and whose output goes to the storage."""

    def __init__(self, bridge, target, **attributes):
        self.runs = bridge.folder / "jobs" / "runs"
        script = f"echo >>{self.runs}; echo said; cat input >result; echo $1$A >>result; echo home >home"
        remaps = f"result = {bridge.storage_url}/{target}"
        self.job = bridge.submit(script, files={"input": "first\n"}, TransferOutputRemaps=remaps, **attributes)
        (bridge.folder / "held_jobs").write_text(self.job.ad["GlobalJobId"])

    def finish(self):
        """Returns the number of runs."""
        holds, job = self.job.count(HELD), self.job
        wait_for(lambda: job.count(TERMINATED) or job.count(HELD) > holds, "the job's end")
        assert (job.count(TERMINATED), job.read(), job.read("home")) == (1, "said\n", "home\n"), job.hold_reason
        return len(self.runs.read_text())


def staged(bridge):
    return [*bridge.rendezvous.glob("stage/[0-9a-f]*")]


def held_job(bridge):
    (bridge.storage / "taken").write_text("another's")
    counted = Counted(bridge.start(**bridge.storage_knobs), "taken")
    counted.job.wait(HELD)
    (bridge.storage / "taken").unlink()
    return counted


def test_a_released_job_stores_its_output_after_a_restart_and_on_another_node(bridge):
    counted = held_job(bridge)
    bridge.kill_node("cn1")
    bridge.restart_daemon()
    wait_for(lambda: "is gone" in bridge.log(), "the node's loss")
    counted.job.ad["RequestMemory"] = 256
    counted.job.release()
    (bridge.folder / "held_jobs").write_text("")
    assert counted.finish() == 1 and (bridge.storage / "taken").read_text() == "first\n\n"
    wait_for(lambda: not staged(bridge), "its files to go")


@pytest.mark.parametrize(
    ("change", "result"),
    [
        (lambda job: job.ad.update(Arguments="other"), "first\nother\n"),
        (lambda job: job.ad.update(Environment="A=other"), "first\nother\n"),
        (lambda job: (job.folder / "input").write_text("other\n"), "other\n\n"),
        (lambda job: (job.folder / "job.sh").open("a").write("echo other >result"), "other\n"),
    ],
    ids=["arguments", "environment", "input", "program"],
)
def test_a_job_that_has_changed_runs_again(bridge, change, result):
    counted = held_job(bridge)
    change(counted.job)
    counted.job.release()
    assert counted.finish() == 2 and (bridge.storage / "taken").read_text() == result


@pytest.mark.parametrize("ending", ["vacate", "kill"])
def test_a_job_that_is_evicted_while_its_output_waits_does_not_run_again(storage, ending):
    bridge = storage.bridge
    storage.start_bridge()
    bridge.storage_url = storage.url
    storage.sshd.cut()
    counted = Counted(bridge, "result")
    bridge.wait_for_log(" waits: ")
    counted.job.vacate() if ending == "vacate" else counted.job.starter.kill()
    counted.job.wait(EVICTED)
    bridge.wait_for_log("takes the result of attempt")
    storage.sshd.heal()
    assert counted.finish() == 1 and (bridge.storage / "result").read_text() == "first\n\n"


def test_a_job_that_is_meant_to_run_again_does(bridge):
    counted = Counted(bridge.start(**bridge.storage_knobs), "result")
    counted.job.wait().release()
    wait_for(lambda: counted.job.count(TERMINATED) == 2, "the second run")
    assert len(counted.runs.read_text()) == 2


def test_a_job_whose_kept_result_was_purged_runs_again(bridge):
    counted = held_job(bridge)
    for archive in bridge.rendezvous.glob("stage/*/output"):
        archive.unlink()
    counted.job.release()
    assert counted.finish() == 2
