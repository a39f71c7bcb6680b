"""After a reboot of the bridge, a job that comes back unchanged takes over its attempt or its result."""

import pytest
from jobs import TERMINATED
from processes import wait_for

TOOK_OVER = "Job does not start again: it has run on while the bridge was away"


def reboot(bridge, *jobs, orphans=None):
    for job in jobs:
        job.running()
        wait_for(lambda job=job: "RemoteUserCpu" in job.starter.news(), "the end of the hook's first step")
    before = bridge.log().count("has lost its starter")
    bridge.kill_daemon()
    bridge.pool.reboot()
    bridge.start(nodes=0)
    bridge.wait_for_log("has lost its starter", before + (len(jobs) if orphans is None else orphans))


def take_over(job, node=None, times=1):
    job.next = node
    job.release()
    wait_for(lambda: job.notes.count(TOOK_OVER) == times, "the takeover")


@pytest.mark.parametrize("node", ["cn1", "cn2"])
def test_a_running_job_goes_on_from_any_slot_and_through_a_second_reboot(bridge, node):
    job = bridge.start(ALLOCATIONS=2).gated(first="cn1", then="cat input >result", files={"input": "data"})
    for times in (1, 2):
        reboot(bridge, job)
        take_over(job, node, times)
    job.open()
    job.wait(reruns=True)
    assert (job.starts, job.nodes) == (["cn1"], ["cn1", node, node])
    assert (job.read(), job.read("result"), job.result["ExitCode"]) == ("done on cn1\n", "data", 0)
    wait_for(lambda: not [*bridge.rendezvous.glob("*/*.data/*")], "the attempt's files to go")


@pytest.mark.parametrize("to_url", [False, True])
def test_a_result_waits_for_its_job_and_outlasts_its_node(bridge, to_url):
    remaps = {"TransferOutputRemaps": f"result = {bridge.storage_url}/result"} if to_url else {}
    job = bridge.start(ALLOCATIONS=2, **bridge.storage_knobs).gated(first="cn1", then="echo made >result", **remaps)
    reboot(bridge, job)
    job.open()
    bridge.wait_for_log(" returns ")
    bridge.kill_node("cn1")
    bridge.wait_for_log("is gone")
    take_over(job, "cn2")
    job.wait(reruns=True)
    assert job.starts == ["cn1"] and ((bridge.storage if to_url else job.folder) / "result").read_text() == "made\n"


def test_a_job_that_has_taken_over_gets_its_new_proxy_and_can_be_stopped(bridge):
    before = "(until grep -q new $X509_USER_PROXY; do sleep 0.1; done; touch {0}) &"
    seen = bridge.folder / "jobs" / "seen"
    job = bridge.start(ALLOCATIONS=2).gated(before=before.format(seen), files={"proxy": "old"}, x509userproxy="proxy")
    reboot(bridge, job)
    (job.folder / "proxy").write_text("new")
    take_over(job, "cn2")
    wait_for(seen.exists, "the new proxy")
    job.vacate()
    job.running(2)
    job.finish(starts=2)


@pytest.mark.parametrize(
    "change",
    [lambda job: job.ad.update(Arguments="other"), lambda job: (job.folder / "input").write_text("other")],
    ids=["arguments", "input"],
)
def test_a_job_that_has_changed_starts_again(bridge, change):
    job = bridge.start().gated(files={"input": "first"})
    reboot(bridge, job)
    change(job)
    job.release()
    job.running(2)
    job.finish(starts=2)
    assert "its job has changed" in bridge.log() and TOOK_OVER not in job.notes


@pytest.mark.parametrize("to_url", [False, True])
def test_a_job_that_has_failed_meanwhile_starts_again(bridge, to_url):
    remaps = {"TransferOutputRemaps": f"result = {bridge.storage_url}/result"} if to_url else {}
    failed = bridge.folder / "jobs" / "failed"
    job = bridge.start(**bridge.storage_knobs).gated(then=f"echo >result; mkdir {failed} && exit 7", **remaps)
    reboot(bridge, job)
    job.open()
    bridge.wait_for_log("is not taken over: it has failed")
    job.release()
    job.wait(reruns=True)
    assert (len(job.starts), job.result["ExitCode"], job.count(TERMINATED)) == (2, 0, 1)


def test_the_attempts_of_jobs_that_are_removed_run_elsewhere_or_stream_are_killed(bridge):
    bridge.start()
    removed, moved, kept = (bridge.gated() for _ in range(3))
    streaming = bridge.gated(StreamOut=True)
    reboot(bridge, removed, moved, kept, streaming, orphans=3)
    removed.remove()
    moved.elsewhere = "slot1@worker.example.org"
    names = {job.attempt()[2] for job in (removed, moved, streaming)}
    wait_for(lambda: names.isdisjoint(path.name for path in bridge.scratch.glob("*/*/*")), "the sandboxes to go")
    assert [*bridge.scratch.glob(f"*/*/{kept.attempt()[2]}")]
    take_over(kept)
