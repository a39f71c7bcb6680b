"""A job's last checkpoint outlasts its node, and never shows half of itself."""

import pytest
from jobs import EVICTED
from processes import wait_for

CHECKPOINTING = {"WantFTOnCheckpoint": True, "SuccessCheckpointExitCode": 85, "TransferCheckpoint": "state"}
# Many quick checkpoints, and then work that is not saved.
COUNTING = """n=$(cat state/n 2>/dev/null || echo 0); mkdir -p state; echo $((n + 1)) >state/n
[ $n -ge 8 ] || exit 85; echo $n >found"""


def on_the_bridge(job):
    return [path.read_text() for path in job.starter.sandbox.glob(".condor_hooks." + "?" * 24 + "/state/n")]


@pytest.mark.parametrize("ending", ["kill_node", "vacate"])
def test_a_job_restarts_in_place_and_goes_on_elsewhere_from_its_last_checkpoint(bridge, ending):
    job = bridge.start().gated(before=COUNTING, TransferOutput="found", **CHECKPOINTING)
    job.running()
    wait_for(lambda: on_the_bridge(job) == ["8\n"], "the last checkpoint")
    assert job.count(EVICTED) == 0
    job.vacate() if ending == "vacate" else bridge.kill_node("cn1")
    job.running(2)
    assert job.read("state/n") == "8\n" and not (job.folder / "found").exists()
    job.finish(starts=2)
    assert job.read("found") == "8\n"
    wait_for(lambda: not [*bridge.rendezvous.rglob("*.checkpoint.*")], "the checkpoints to be removed")


def test_a_hold_for_memory_waits_until_the_checkpoint_is_with_the_access_point(bridge):
    script = "[ -e state ] || { touch state; exit 85; }; head -c 400M /dev/zero | { tail; sleep 60; } | sleep 60"
    job = bridge.start().submit(script, TransferOutput="", **CHECKPOINTING).wait("held", reruns=True)
    assert (job.count(EVICTED), job.hold_codes) == (1, (21, 102)) and (job.folder / "state").exists()
