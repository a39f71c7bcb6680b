"""condor_chirp's requests to the access point, and streamed output, compared with an ordinary slot."""

import re

import pytest
from apps import copy_htcondor
from gated import Gated

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import ABORTED, ORDINARY, SPLIT

pytestmark = pytest.mark.both_series
PATH = "PATH={}:$PATH:/usr/libexec/condor\n"
SHOW = 'c() { condor_chirp "$@"; echo "$1 $?"; }; fails() { condor_chirp "$@" >/dev/null || echo "$1 fails"; }\n'
# HTCondor's client does not wait until a file has been stored, so the last request races with the job's end.
FILES = """seq 1500000 >big; c put big 'a b'; c fetch 'a b' back; cmp big back; c remove 'a b'
echo 0123456789 >small; c put -perm 640 small put; echo more | c put -mode wa - put; c fetch put -
printf XY | c write -offset 2 put - 2; c read -offset 1 put 4; c truncate put 8; c link -s put link
condor_chirp getdir folder; c chmod put 604; c utime put 1000 2000; c stat link | grep 'size\\|mode\\|mtime'
c access put rw; fails access put x; fails rmdir folder; c rmdir -r folder; fails fetch missing -
c set_job_attr ChirpA 5; c get_job_attr ChirpA; c get_job_attr Edited; c ulog 'from the job'
: >small; c put small empty; seq 9 >small; c put small last; rm big back small"""


def test_a_job_reads_and_writes_on_its_access_point_with_our_client_and_with_htcondors(idle):
    commands = 'want_io_proxy = true\n+Edited = "é x"\nshould_transfer_files = YES'
    clients = [(ORDINARY, "/bin"), (SPLIT, "/bin"), (SPLIT, copy_htcondor(idle))]
    jobs = [
        idle.submit(PATH.format(folder) + SHOW + FILES, commands, site=where, files={"folder/file": ""})
        for where, folder in clients
    ]
    seen = []
    for job in jobs:
        job.wait()
        files = {path.name: path.lstat().st_mode for path in job.folder.iterdir()}
        seen.append((job.read(), files, job.read("put"), job.read("last")[-2:], "from the job" in job.log))
    assert seen[1] == seen[0] and seen[2] == seen[0]
    assert seen[0][2:] == ("01XY4567", "9\n", True) and re.search(r'5\nget_job_attr 0\n"é x"', seen[0][0])


def test_a_job_that_has_not_asked_for_chirp_gets_no_file_even_if_it_streams(idle):
    script = "condor_chirp fetch job.sh - || condor_chirp put job.sh planted || condor_chirp ulog x || echo refused"
    job = idle.submit(script, "stream_output = true")
    job.wait()
    assert (job.read(), (job.folder / "planted").exists()) == ("refused\n", False)


def test_a_job_that_keeps_its_output_over_restarts_streams_to_the_end_of_it(idle):
    earlier = "earlier\n" * 300000
    ways = ("erase_output_and_error_on_restart = false", "checkpoint_exit_code = 85")
    cases = [(f"stream_output = true\n{way}", site) for way in ways for site in (ORDINARY, SPLIT)]
    jobs = [idle.submit("echo later", f"{commands}\nhold = true", site=site) for commands, site in cases]
    for job in jobs:
        idle.ap.run("tee", f"{job.iwd}/out", user="alice", stdin=earlier)
        job.command("condor_release")
    for job in jobs:
        job.wait()
        assert job.read() == earlier + "later\n"


def test_streamed_output_arrives_while_the_job_runs_and_stays_when_it_is_removed(idle):
    commands = "stream_output = true\nstream_error = true"
    before = "seq 30000; echo oops >&2; trap 'echo last words; exit' TERM"
    finished, removed = (Gated(idle, commands, before=before, files={"out": "x" * 300000}) for _ in range(2))
    numbers = "".join(f"{number}\n" for number in range(1, 30001))
    finished.running(), removed.running()
    for job in (finished.job, removed.job):
        wait_for("both streams", lambda job=job: (job.read(), job.read("err")) == (numbers, "oops\n"))
    finished.open()
    removed.job.command("condor_rm")
    finished.job.wait()
    removed.job.wait(ABORTED)
    assert finished.job.read() == f"{numbers}done on cn1\n"
    wait_for("the last words", lambda: removed.job.read() == f"{numbers}last words\n")
    wait_for("the gateways to end", lambda: not idle.bridge.pids("step.py"))
