"""What only the bridge's transfer queue does. test_interrupted_uploads.py has what it shares with the scp plugin."""

import contextlib
import json
import secrets
import socket
from pathlib import Path

import pytest
from jobs import EVICTED, HELD, GatedJob
from processes import wait_for
from storage_host import BIG, Relay, write_random


def queue_figures(bridge, direction):
    return json.loads((bridge.state / "statistics.json").read_text())["sites"]["DEMO"]["transfers"][direction]


def fresh_figures(bridge, direction):
    """The daemon writes its statistics every few seconds, so this waits for the next write."""
    path = bridge.state / "statistics.json"
    before = wait_for(lambda: path.exists() and path.read_text(), "statistics")
    wait_for(lambda: path.read_text() != before, "new statistics")
    return bridge.status()["transfers"][direction]


def wait_until_put_back(bridge, direction):
    """Wait until the queue has one transfer, which has been tried in vain."""

    def reached():
        figures = queue_figures(bridge, direction)
        return figures["pending"] + figures["active"] == 1 and figures["trouble"]

    wait_for((bridge.state / "statistics.json").exists, "statistics")
    wait_for(reached, "a transfer to wait")


def cached_input(bridge, size):
    (path,) = (path for path in bridge.rendezvous.glob("stage/in.*/data") if path.stat().st_size == size)
    return path


@contextlib.contextmanager
def unreachable(storage):
    storage.sshd.cut()
    try:
        yield
    finally:
        storage.sshd.heal()


@pytest.fixture
def transfer_host(sshd):
    """The login host's sshd under a second port."""
    with contextlib.closing(Relay(sshd)) as relay:
        yield relay


def test_an_input_that_jobs_share_is_moved_once_until_it_changes_or_expires(storage):
    bridge, url = storage.start_bridge(CPUS=8, NODE_CPUS=8, KEEP_INPUT="10s"), f"{storage.url}/in"
    digest = write_random(storage.folder / "in", 20 << 20)
    jobs = [bridge.submit("sha256sum <in", TransferInput=url) for _ in range(8)]
    assert {job.wait().read() for job in jobs} == {f"{digest}  -\n"}
    copy = cached_input(bridge, 20 << 20)
    assert 20 << 20 < storage.relay.downloaded < 25 << 20
    figures = fresh_figures(bridge, "in")
    assert (figures["done"], figures["shared"]) == (8, 7)
    assert figures["bytes_per_second"] > 0 and figures["active_seconds"] > 0

    (storage.folder / "in").write_bytes(bytes(20 << 20))
    assert bridge.submit("tr -d '\\0' <in | wc -c", TransferInput=url).wait().read() == "0\n"
    wait_for(lambda: not copy.parent.exists(), "the old copy to go")


def test_an_input_that_is_damaged_on_the_shared_filesystem_is_fetched_again(storage):
    bridge, text = storage.start_bridge(), secrets.token_hex(61)
    (storage.folder / "in").write_text(text)
    bridge.submit("true", TransferInput=f"{storage.url}/in").wait()
    cached_input(bridge, 122).write_text("x" * 122)
    job = bridge.submit("cat in", TransferInput=f"{storage.url}/in").wait(reruns=True)
    assert (job.read(), job.count(EVICTED)) == (text, 1)


def test_an_output_that_is_damaged_on_the_shared_filesystem_is_not_stored(storage):
    bridge = storage.start_bridge()
    with unreachable(storage):
        job = storage.send("echo right >x", "x")
        wait_until_put_back(bridge, "out")
        (staged,) = bridge.rendezvous.glob("stage/*/x")
        staged.write_text("wrong\n")
    job.wait(reruns=True)
    assert (storage.texts(), job.count(EVICTED)) == ({"x": "right\n"}, 1)


@pytest.mark.parametrize("direction", ["out", "in"])
def test_a_transfer_resumes_after_the_daemon_is_killed(storage, big_file, transfer_host, direction):
    bridge = storage.start_bridge(TRANSFER_HOSTS=transfer_host.host, BINDS=big_file.path)
    receiver = storage.relay if direction == "out" else transfer_host
    with receiver.paused_after(0.6 * BIG) as reached:
        if direction == "out":
            job = storage.send(f"cp {big_file.path} x; sha256sum <x", "big", RequestDisk=BIG >> 10)
        else:
            (storage.folder / "big").write_bytes(big_file.path.read_bytes())
            job = bridge.submit("sha256sum <big", TransferInput=f"{storage.url}/big", RequestDisk=BIG >> 10)
        wait_for(reached.is_set, "most of the file")
        bridge.kill_daemon()
    bridge.start(nodes=0)
    assert job.wait().read() == f"{big_file.digest}  -\n" and storage.has_only("big", big_file.digest)
    assert BIG < receiver.uploaded < 1.35 * BIG


def test_a_transfer_host_carries_the_data(storage, big_file, transfer_host, sshd):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # it does not listen, so connections are refused
        hosts = f"{sshd.user}@127.0.0.1:{closed.getsockname()[1]}, {transfer_host.host}"
        assert storage.upload_by_queue(big_file.path, "big", TRANSFER_HOSTS=hosts, STALL_TIMEOUT="15s") == ""
    assert storage.has_only("big", big_file.digest)
    assert transfer_host.downloaded > BIG


def test_too_little_room_stops_matches_and_a_full_filesystem_holds_no_job(small_disks, storage):
    bridge = storage.start_bridge()
    bridge.configure(MIN_FREE_SPACE="1TB")
    bridge.wait_for_problem("MiB free")
    bridge.configure(MIN_FREE_SPACE="1MB")
    digest = write_random(storage.folder / "big", 5 << 20)
    storage.sshd.cut()
    job = bridge.submit("sha256sum <big", TransferInput=f"{storage.url}/big")
    wait_until_put_back(bridge, "in")
    with bridge.full_disk("shared"):
        storage.sshd.heal()
        wait_for(lambda: "No space left" in queue_figures(bridge, "in")["trouble"], "the lack of space to show")
    assert job.wait().read() == f"{digest}  -\n" and storage.has_only("big", digest)


def test_tails_that_the_hook_reads_late_stay_out_of_the_final_output(storage):
    bridge = storage.start_bridge()
    with unreachable(storage):
        job = storage.send("echo hello; touch x", "x")
        wait_until_put_back(bridge, "out")
        (job.starter.node.folder / "hooks" / str(job.starter.uid) / "bell").write_text("out late\n")
    assert job.wait().read() == "hello\n"


def test_a_job_keeps_its_owner_across_a_restart_of_the_daemon(storage):
    bridge, url = storage.start_bridge(), f"{storage.url}/x"
    storage.send("echo first >x; chmod 600 x", "x").wait()
    stage = f"condor-hooks-stage in {url} x && echo $(cat x) again >x && condor-hooks-stage out x {url}; echo $? >code"
    alice, bob = (GatedJob(bridge, then=stage, Owner=name) for name in ("alice", "bob"))
    assert alice.running() and bob.running()
    bridge.kill_daemon()
    bridge.start(nodes=0)
    for job in (bob, alice):
        job.finish()
    assert (alice.read("code"), bob.read("code"), storage.texts()) == ("0\n", "1\n", {"x": "first again\n"})
    assert "was not stored for bob" in bob.read("err")


def test_output_is_kept_if_its_folder_has_left_the_sites_storage_meanwhile(storage):
    bridge = storage.start_bridge()
    job = GatedJob(bridge, then="echo precious >x", TransferOutput="x", TransferOutputRemaps=f"x = {storage.url}/x")
    job.running()
    bridge.configure(STORAGE=f"{storage.url} read-only")
    job.open()
    error, _, folder = job.wait(HELD).hold_reason.partition(". The output is kept in ")
    assert "read-only" in error and Path(folder, "x").read_text() == "precious\n"


def test_only_a_held_jobs_kept_output_outlasts_the_loss_of_the_state(storage):
    bridge = storage.start_bridge()
    (storage.folder / "taken").touch()
    jobs = [storage.send("echo precious >x", "taken") for _ in range(2)]
    stays, goes = (Path(job.wait(HELD).hold_reason.partition(". The output is kept in ")[2]) for job in jobs)
    (bridge.folder / "held_jobs").write_text(jobs[0].ad["GlobalJobId"])
    bridge.kill_daemon()
    for path in bridge.state.glob("state.sqlite*"):
        path.unlink()
    bridge.start(nodes=0)
    wait_for(lambda: not goes.exists(), "the other job's output to go")
    assert (stays / "x").read_text() == "precious\n"
