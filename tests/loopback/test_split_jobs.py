"""What a job on a split slot gets, and what the hook tells the starter of it."""

import sys

from jobs import EVICTED, HELD
from processes import wait_for


def test_a_job_has_its_input_and_returns_its_output_and_exit_code(bridge):
    job = bridge.start().submit("tr a-z A-Z <in >made; echo $NODE; echo e >&2; exit 3", files={"in": "text"}).wait()
    assert (job.read("made"), job.read(), job.read("err")) == ("TEXT", "cn1\n", "e\n")
    assert (job.result["ExitBySignal"], job.result["ExitCode"]) == (False, 3)


def test_urls_are_fetched_from_the_sites_storage_and_stored_there(bridge):
    bridge.start(**bridge.storage_knobs)
    (bridge.storage / "in").write_text("text")
    urls = {"TransferInput": f"{bridge.storage_url}/in", "TransferOutputRemaps": f"made = {bridge.storage_url}/made"}
    bridge.submit("tr a-z A-Z <in >made", **urls).wait()
    assert (bridge.storage / "made").read_text() == "TEXT"
    missing = bridge.submit("true", TransferInput=f"{bridge.storage_url}/absent").wait(HELD)
    assert "No such file" in missing.hold_reason


def test_a_prologue_prepares_the_environment_and_its_failure_is_the_nodes(bridge):
    prologue = '[ $NODE = cn2 -o -z "$WHO" ] || { echo no such module >&2; exit 1; }\n'  # The self-test passes.
    prologue += 'export TOOL="v1 for $WHO"\nHIDDEN=1\necho noise'
    prologue = "NODE=${PWD#*/scratch/}; NODE=${NODE%%/*}\n" + prologue
    bridge.start(
        ALLOCATIONS=2, PROLOGUE=prologue, MAX_NODE_FAILURES=1, PYTHON=bridge.node_python("export SLURM_JOB_ID=7")
    )
    job = bridge.submit('echo "$TOOL,$HIDDEN,$SLURM_JOB_ID"', Environment="WHO=me", first="cn1").wait(reruns=True)
    assert job.read() == "v1 for me,,\n" and job.count(EVICTED)
    bridge.wait_for_problem("prologue failed: no such module", "cn1")
    assert bridge.problems()["cn2"] == ""


def test_a_job_too_short_to_be_sampled_still_has_its_usage(bridge):
    job = bridge.start().submit(f"{sys.executable} -c 'x = b\"x\" * (300 << 20)'", RequestMemory=1000).wait()
    assert 300 << 10 < job.result["ResidentSetSize"] < 400 << 10


def test_memory_that_processes_share_counts_once(bridge):
    script = f"{sys.executable} -c 'import os, time; x = b\"x\" * (150 << 20); os.fork(); os.fork(); time.sleep(6)'"
    assert bridge.start().submit(script, RequestMemory=256).wait().result["ExitCode"] == 0


def test_a_running_job_shows_its_node_its_phase_and_what_it_chirps(bridge):
    job = bridge.start().gated(before="condor_chirp set_job_attr ChirpNow '1 + 1'")
    wait_for(lambda: len(job.chirps) == 3, "the attributes")
    assert job.chirps["ChirpNow"] == "1 + 1"
    assert '"cn1"' in job.chirps["ChirpCondorHooksNode"] and '"running"' in job.chirps["ChirpCondorHooksPhase"]
    job.finish()


def test_a_job_that_is_vacated_gets_its_signal_and_finds_what_it_saved(bridge):
    before = "[ ! -e saved ] || exec cat saved; trap 'echo 41 >saved; exit 1' USR1"
    job = bridge.start().gated(before=before, KillSig="SIGUSR1", WhenToTransferOutput="ON_EXIT_OR_EVICT")
    job.running()
    job.vacate()
    assert job.wait(reruns=True).read() == "41\n" and job.count(EVICTED) == 1
