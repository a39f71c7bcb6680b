"""Real jobs stage their files from and to the storage host: by the plugin, and on split slots by the queue."""

import os
import signal

import pytest
from levers import extra_file
from stores import BIG, NAMES, SESSIONS, Storage, held

from condor_hooks.testbed.faults import repeatedly
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, ORDINARY, SPLIT

ALL = ALICE_ORDINARY, ALICE_SPLIT, SFTP_ORDINARY, SFTP_SPLIT = [
    (account, site) for account in ("alice", "dropbox") for site in (ORDINARY, SPLIT)
]
release = pytest.mark.release
REPEAT = pytest.mark.both_series(release=True)


def stored_by(*cases, on_25=pytest.mark.both_series):
    """Each case is an account on the storage host and a site. A server that has only SFTP is the same to any series."""
    marks = {ALICE_ORDINARY: on_25, ALICE_SPLIT: on_25, SFTP_ORDINARY: (), SFTP_SPLIT: release}
    params = [pytest.param(case, marks=marks[case]) for case in cases]
    return pytest.mark.parametrize("storage", params, indirect=True, ids="-".join)


@pytest.fixture
def storage(idle, request):
    storage = Storage(idle, *request.param)
    yield storage
    storage.clear()


@stored_by(*ALL)
def test_files_and_folders_with_any_names_go_out_and_come_back(storage):
    files = {f"tree/{name}": name for name in NAMES}
    script = (
        "mv tree res; mkdir -p res/sub/deep; : >res/sub/deep/empty; chmod 750 res/-rf; echo top >top; ln -s top link"
    )
    commands = f"transfer_input_files = tree\ntransfer_output_files = res, link\noutput_destination = {storage.url}/a/b"
    job = storage.submit(script, commands, files=files)
    job.wait()
    expected = {**{f"res/{name}": name for name in NAMES}, "res/sub/deep/empty": "", "link": "top\n"}
    assert storage.texts() == {f"a/b/{name}": text for name, text in expected.items()}
    assert job.history()[0]["TransferOutputStats"]["SCPSizeBytesLastRun"] == len("".join(expected.values()).encode())

    inputs = f"{storage.url}/a/b/res, {storage.url.replace('scp', 'sftp', 1)}/a/b/link, {storage.url}/a/b/res/%41?x#y"
    job = storage.submit(
        "mv res back; stat -c %a back/-rf; cat link %41",  # HTCondor drops the ?... of a local name
        f"transfer_input_files = {inputs}\ntransfer_output_files = back",
    )
    job.wait()
    assert job.read() == "750\ntop\n%41?x#y"
    assert {name: job.read(f"back/{name}") for name in NAMES} == {name: name for name in NAMES}
    assert not storage.host.find("/home", "/data", "-name", "pwned")


@stored_by(*ALL, on_25=REPEAT)
def test_a_remap_replaces_a_file_through_a_login_banner_with_sha256(storage):
    storage.send("echo old >x", "final").wait()
    banner = extra_file(storage.host, f"/home/{storage.user}/.bashrc", "echo Welcome; printf 'Quota: 4711'\n")
    with storage.knobs(CHECKSUM="SHA256"), banner:
        job = storage.submit("echo new >a; echo home >b", f'transfer_output_remaps = "a = {storage.url}/final"')
        job.wait()
    assert (storage.texts(), job.read("b")) == ({"final": "new\n"}, "home\n")


@stored_by(ALICE_ORDINARY, ALICE_SPLIT)
def test_every_way_of_naming_a_url_sends_the_same_files(storage):
    url, script = storage.url, "mkdir -p d/e; echo 1 >d/e/f; echo 2 >a; echo 3 >'b=c'; echo said; echo >&2 cried"
    ways = [
        f"output_destination = {url}/changed/",
        f"output_destination = {url}/listed\ntransfer_output_files = ./a, d/",
        f"output_destination = {url}/inner\ntransfer_output_files = d/e/f",
        f'transfer_output_files = a, d\ntransfer_output_remaps = "d = {url}/folder; a = z; z = {url}/twice"',
        f'transfer_output_remaps = "b\\=c = {url}/escaped\\;; a = {url}/into/"',
        f"output_destination = {url}\ntransfer_output_files = a\noutput = {url}/stdout\nerror = {url}/stderr",
    ]
    jobs = [storage.submit(script, way) for way in ways]
    for job in jobs:
        job.wait()
    expected = {"changed/a": 2, "changed/b=c": 3, "listed/a": 2, "listed/d/e/f": 1, "inner/d/e/f": 1, "folder/e/f": 1}
    expected |= {"a": 2, "twice": 2, "escaped;": 3, "into/a": 2, "stdout": "said", "stderr": "cried"}
    assert storage.texts() == {name: f"{text}\n" for name, text in expected.items()}
    assert [job.read() for job in jobs[:-1]] == ["said\n"] * 5


@stored_by(ALICE_ORDINARY, ALICE_SPLIT)
def test_the_executable_and_stdin_can_come_from_urls(storage):
    storage.put("printf '#!/bin/sh\\ncat; echo more >>in\\n' >run; chmod 755 run; echo hello >in; echo same >same")
    url, commands = storage.url, "executable = run\ntransfer_executable = false"
    job = storage.submit("exit 1", f"{commands}\ninput = {url}/in\ntransfer_input_files = {url}/run, {url}/same")
    job.wait()
    assert (job.read(), job.read("in"), (job.folder / "same").exists()) == ("hello\n", "hello\nmore\n", False)
    assert job.history()[0]["TransferInputStats"]["SCPFilesCountLastRun"] == 3


@stored_by(ALICE_ORDINARY)
def test_a_job_brings_its_own_key_and_known_hosts(storage):
    ap = storage.pool.ap
    files = {
        "my key": ap.path("/home/alice/.ssh/id_ed25519").read_text(),
        "hosts": "10.77.1.50 " + storage.host.path("/etc/ssh/ssh_host_ed25519_key.pub").read_text(),
    }
    commands = f'transfer_input_files = my key, hosts, scp://alice@10.77.1.50{storage.path}/in\n+SshKeyFile = "my key"'
    storage.put("echo hello >in")
    job = storage.submit("cat in", commands + '\n+SshKnownHostsFile = "hosts"', files=files, user="bob")
    job.wait()
    assert job.read() == "hello\n"
    assert "Host key verification failed" in held(storage.submit("cat in", commands, files=files, user="bob"), 13)


@stored_by(ALICE_ORDINARY, on_25=REPEAT)
def test_a_refused_key_is_tried_once_and_fails_every_file(storage):
    log = storage.host.path("/var/log/sshd.log")
    before = log.read_text().count("authenticating user alice")
    job = storage.submit("true", f"transfer_input_files = {storage.url}/a, {storage.url}/b", user="bob")
    assert "Permission denied (publickey" in held(job, 13) and job.count(EXECUTE) == 0
    assert log.read_text().count("authenticating user alice") == before + 1


@stored_by(*ALL)
def test_permanent_errors_hold_the_job_at_once_and_name_the_cause(storage):
    storage.put("touch secret; chmod 0 secret; mkdir closed; chmod 555 closed; mkfifo pipe")

    def fetch(url):
        return storage.submit("true", f"transfer_input_files = {url}")

    jobs = {
        (13, "/absent: No such file"): fetch(f"{storage.url}/absent"),
        (13, "/secret: Permission denied"): fetch(f"{storage.url}/secret"),
        (13, "neither a plain file nor a folder"): fetch(f"{storage.url}/pipe"),
        (13, "expected a URL such as"): fetch("scp://-oProxyCommand=x/y"),
        (12, "/closed/sub/x: Permission denied"): storage.send("touch x", "closed/sub/x"),
        (12, "No such file"): storage.send("true", "x"),
    }
    for (code, cause), job in jobs.items():
        assert cause in held(job, code)


@stored_by(*ALL, on_25=REPEAT)
def test_a_full_disk_holds_the_job_and_leaves_no_part(storage):
    storage.host.shell(f"mkdir {storage.path}; mount -t tmpfs -o size=20m,mode=777 small {storage.path}")
    try:
        assert "/big: No space left on device" in held(storage.send_big(), 12)
        assert storage.files() == {}
    finally:
        storage.host.run("umount", "--lazy", storage.path)


@stored_by(ALICE_ORDINARY, on_25=REPEAT)
def test_a_link_that_is_lost_in_mid_file_resumes(storage):
    with storage.knobs(STALL_TIMEOUT=4, STREAMS=1), storage.slow() as traffic:
        job = storage.send_big()
        storage.partial(BIG * 0.6)
        assert "big" not in storage.files()
        storage.host.kill("KILL", storage.host.pids(SESSIONS))
        assert storage.has_big(job)
        assert BIG < traffic() < 1.35 * BIG


@stored_by(*ALL, on_25=pytest.mark.both_series(release=True))
def test_bytes_that_are_corrupted_again_and_again_hold_the_job(storage):
    with storage.slow():
        job = storage.send_big()
        partial = storage.partial(BIG * 0.7).open("r+b", buffering=0)
        with partial, repeatedly(lambda: os.pwrite(partial.fileno(), b"corrupted", 1000), 0.01):
            assert "its adler32 checksum was wrong 3 times" in held(job, 12)
        assert storage.files() == {}


@stored_by(ALICE_ORDINARY, on_25=REPEAT)
def test_a_server_that_stays_down_is_given_up_with_the_reason(storage):
    with storage.knobs(RETRY_TIME=3):
        reason = held(storage.submit("true", "transfer_input_files = scp://storage:2/x"), 13)
    assert "gave up after" in reason and "Connection refused" in reason


@stored_by(ALICE_ORDINARY)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_plugin_gives_a_clean_hold(storage, number):
    with storage.slow():
        job = storage.send_big()
        storage.partial(1)
        storage.pool.ap.kill(number.name, storage.pool.ap.pids("condor_hooks scp-plugin"))
        held(job, 12)
    wait_for("the partial file to go", lambda: not storage.files())


@stored_by(ALICE_ORDINARY)
@pytest.mark.parametrize(
    ("knob", "reason"),
    [
        ("CONDOR_HOOKS_SCP_CHECKSUM = md5", "expected adler32 or sha256"),
        ("CONDOR_HOOKS_COMMAND = /nope", "did not start"),
    ],
)
def test_a_wrong_knob_holds_the_job_and_says_so(storage, knob, reason):
    with extra_file(storage.pool.ap, "/etc/condor/config.d/99-scp.conf", knob + "\n", 0o644):
        assert reason in held(storage.submit("true", f"transfer_input_files = {storage.url}/x"), 13)


def test_the_servers_side_runs_on_the_oldest_python(pool):
    source = pool.ap.shell("cat /usr/local/lib/python3*/dist-packages/condor_hooks/common/disk.py")
    request = 'hello\n["checksum", [["/dev/zero", 0, 1, "adler32"]]]\n'
    assert pool.rig["cn1"].run("python3", "-c", source, stdin=request).endswith('[{"value": "00010001"}]\n')
