"""The scp plugin leaves no partial file for good, however it is killed."""

import os
import signal
import subprocess
import time

import classad2
import processes
import pytest
from processes import wait_for

SERVERS = pytest.mark.parametrize("server", ["", "ForceCommand internal-sftp"], ids=["shell", "sftp only"])


@pytest.fixture(autouse=True)
def job_ad(storage, tmp_path):
    path = tmp_path / "job.ad"
    path.write_text('GlobalJobId = "ap#1.0#1"\n')
    storage.bridge.environment["_CONDOR_JOB_AD"] = str(path)
    return path


def kill_an_upload(storage, source, number=signal.SIGKILL, family=False, **knobs):
    """Returns the plugin's descendants, and its folder in /tmp."""
    bridge, knobs = storage.bridge, {"SSH_OPTIONS": " ".join(storage.sshd.options), **knobs}
    bridge.write_knobs(**{f"CONDOR_HOOKS_SCP_{knob}": value for knob, value in knobs.items()})
    asked = bridge.folder / "killed.in"
    asked.write_text(repr(classad2.ClassAd({"Url": f"{storage.url}/big", "LocalFileName": str(source)})))
    argv = bridge.argv("scp-plugin", "-infile", asked, "-outfile", bridge.folder / "killed.out", "-upload")
    with storage.relay.paused_after(20 << 20) as reached:
        plugin = subprocess.Popen(argv, env=bridge.environment, stderr=subprocess.DEVNULL)
        wait_for(lambda: reached.is_set() and storage.files(), "a partial file")
        pids = sorted({*processes.with_descendants([plugin.pid])} - {plugin.pid})
        with open(f"/proc/{pids[0]}/cmdline") as watcher:
            folder = watcher.read().split("\0")[-2]
        assert os.path.isdir(folder)
        if family:  # as a starter does when its job is evicted
            processes.send(pids, signal.SIGSTOP)
        processes.send([plugin.pid, *(pids if family else ())], number)
    plugin.wait()
    if family:
        subprocess.run(["rm", "-r", folder], check=True)
    return pids, folder


@SERVERS
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_plugin_leaves_no_file_no_key_and_no_connection(storage, big_file, server, number):
    storage.sshd.configure(server)
    pids, folder = kill_an_upload(storage, big_file.path, number)
    wait_for(lambda: not any(map(processes.is_alive, pids)), "its processes to end")
    assert storage.files() == {} and not os.path.exists(folder)


def test_a_server_with_a_shell_cleans_up_after_a_plugin_that_was_killed_with_all_its_processes(storage, big_file):
    kill_an_upload(storage, big_file.path, family=True, RETRY_TIME=0, STALL_TIMEOUT=8)
    assert storage.files()
    wait_for(lambda: not storage.files(), "the partial file to go")


def test_on_any_server_the_jobs_next_run_cleans_up_and_another_jobs_does_not(storage, big_file, job_ad):
    storage.sshd.configure("ForceCommand internal-sftp")
    kill_an_upload(storage, big_file.path, family=True)
    (partial,), ad = storage.files(), job_ad.read_text()
    job_ad.write_text(ad.replace("1.0", "2.0"))
    assert storage.upload_by_plugin(job_ad, "other") == "" and {*storage.files()} == {partial, "other"}
    job_ad.write_text(ad)
    assert storage.upload_by_plugin(job_ad, "big") == "" and {*storage.files()} == {"big", "other"}


@SERVERS
def test_any_upload_removes_the_partial_files_beside_it_that_are_a_day_old(storage, job_ad, server):
    storage.sshd.configure(server)
    names = stale, _, _ = [f".condor-hooks-{mark}.partial" for mark in ("a" * 16, "b" * 16, "notes")]
    for name, hours in zip(names, (25, 23, 25)):
        (storage.folder / name).touch()
        os.utime(storage.folder / name, (time.time() - hours * 3600,) * 2)
    assert storage.upload_by_plugin(job_ad, "x") == "" and {*storage.files()} == {*names, "x"} - {stale}
