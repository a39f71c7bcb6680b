"""Real jobs on the ordinary slot stage their files from and to the storage host."""

import contextlib
import os
import secrets
import signal

import pytest
from levers import extra_file

from condor_hooks.testbed.faults import repeatedly
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, HELD, ORDINARY

pytestmark = pytest.mark.both_series
NAMES = ["with space", "quo'te", 'dou"ble', "$(touch pwned)", "st*r", "-rf", "naïve-名前", "%41?x#y", "back\\slash"]
SESSIONS = "^sshd-session: (alice|dropbox)"
BIG = 100 << 20


class Storage:
    """A fresh folder on the storage host, through an account with a shell or one that has only SFTP."""

    def __init__(self, pool, user):
        self.pool, self.host, self.user = pool, pool.rig["storage"], user
        self.path = f"/data/{secrets.token_hex(4)}"
        self.url, self.folder = f"scp://{user}@storage{self.path}", self.host.path(self.path)

    def submit(self, script, commands, **options):
        return self.pool.submit(script, commands, site=ORDINARY, **options)

    def put(self, script):
        self.host.shell(f"mkdir -p {self.path}; cd {self.path}; {script}", user=self.user)

    def files(self):
        return {str(path.relative_to(self.folder)): path for path in self.folder.rglob("*") if path.is_file()}

    def send_big(self):
        script = f"head -c {BIG} /dev/urandom >big; cksum <big"
        return self.submit(script, f'transfer_output_files = big\ntransfer_output_remaps = "big = {self.url}/big"')

    def partial(self, size):
        def grown():
            with contextlib.suppress(FileNotFoundError):
                return [path for path in self.folder.glob(".*.partial") if path.stat().st_size >= size]
            return []

        return wait_for("a partial file", grown, every=0.02)[0]

    def has_big(self, job):
        job.wait()
        return [*self.files()] == ["big"] and self.host.shell(f"cksum <{self.path}/big") == job.read()

    @contextlib.contextmanager
    def slow(self):
        """About 25 MB/s towards the server. Yields a count of the bytes since."""

        def total():
            return int(self.host.run("cat", "/sys/class/net/site/statistics/rx_bytes"))

        before = total()
        self.pool.ap.shell("tc qdisc add dev site root tbf rate 200mbit burst 1mb latency 200ms")
        try:
            yield lambda: total() - before
        finally:
            self.pool.ap.shell("tc qdisc del dev site root")

    def knobs(self, **knobs):
        text = "".join(f"CONDOR_HOOKS_SCP_{name} = {value}\n" for name, value in knobs.items())
        return extra_file(self.pool.ap, "/etc/condor/config.d/99-scp.conf", text, 0o644)


@pytest.fixture(params=["alice", "dropbox"])
def storage(pool, request):
    storage = Storage(pool, request.param)
    yield storage
    pool.ap.attempt("condor_rm", "-all")
    storage.host.run("rm", "-rf", storage.path)


one_server = pytest.mark.parametrize("storage", ["alice"], indirect=True)


def held(job, code):
    job.wait(HELD)
    ad = job.held()
    assert ad["HoldReasonCode"] == code and "\n" not in ad["HoldReason"] and ad["NumShadowStarts"] == 1
    return ad["HoldReason"]


def test_files_and_folders_with_any_names_go_out_and_come_back(storage):
    files = {f"tree/{name}": name for name in NAMES}
    script = (
        "mv tree res; mkdir -p res/sub/deep; : >res/sub/deep/empty; chmod 750 res/-rf; echo top >top; ln -s top link"
    )
    commands = f"transfer_input_files = tree\ntransfer_output_files = res, link\noutput_destination = {storage.url}/a/b"
    job = storage.submit(script, commands, files=files)
    job.wait()
    expected = {**{f"res/{name}": name for name in NAMES}, "res/sub/deep/empty": "", "link": "top\n"}
    found = {name: path.read_text() for name, path in storage.files().items()}
    assert found == {f"a/b/{name}": text for name, text in expected.items()}
    assert job.history()[0]["TransferOutputStats"]["SCPSizeBytesLastRun"] == len("".join(expected.values()).encode())

    inputs = f"{storage.url}/a/b/res, {storage.url.replace('scp', 'sftp', 1)}/a/b/link, {storage.url}/a/b/res/%41?x#y"
    job = storage.submit(
        "mv res back; stat -c %a back/-rf; cat link %41",  # HTCondor drops the ?... of a local name
        f"transfer_input_files = {inputs}\ntransfer_output_files = back",
    )
    job.wait()
    assert job.read() == "750\ntop\n%41?x#y"
    assert {name: job.read(f"back/{name}") for name in NAMES} == {name: name for name in NAMES}
    assert not storage.host.run("find", "/home", "/data", "-name", "pwned")


def test_a_remap_replaces_a_file_through_a_login_banner_with_sha256(storage):
    storage.put("echo old >final")
    banner = extra_file(storage.host, f"/home/{storage.user}/.bashrc", "echo Welcome; printf 'Quota: 4711'\n")
    with storage.knobs(CHECKSUM="SHA256"), banner:
        job = storage.submit("echo new >a; echo home >b", f'transfer_output_remaps = "a = {storage.url}/final"')
        job.wait()
    assert ({name: path.read_text() for name, path in storage.files().items()}, job.read("b")) == (
        {"final": "new\n"},
        "home\n",
    )


@one_server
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


@one_server
def test_a_refused_key_is_tried_once_and_fails_every_file(storage):
    log = storage.host.path("/var/log/sshd.log")
    before = log.read_text().count("authenticating user alice")
    job = storage.submit("true", f"transfer_input_files = {storage.url}/a, {storage.url}/b", user="bob")
    assert "Permission denied (publickey" in held(job, 13) and job.count(EXECUTE) == 0
    assert log.read_text().count("authenticating user alice") == before + 1


def test_permanent_errors_hold_the_job_at_once_and_name_the_cause(storage):
    storage.put("touch secret; chmod 0 secret; mkdir closed; chmod 555 closed; mkfifo pipe")

    def fetch(url):
        return storage.submit("true", f"transfer_input_files = {url}")

    def send(script, url):
        return storage.submit(script, f'transfer_output_files = x\ntransfer_output_remaps = "x = {url}"')

    jobs = {
        (13, "/absent: No such file"): fetch(f"{storage.url}/absent"),
        (13, "/secret: Permission denied"): fetch(f"{storage.url}/secret"),
        (13, "neither a plain file nor a folder"): fetch(f"{storage.url}/pipe"),
        (13, "expected a URL such as"): fetch("scp://-oProxyCommand=x/y"),
        (12, "/closed/sub/x: Permission denied"): send("touch x", f"{storage.url}/closed/sub/x"),
        (12, "No such file"): send("true", f"{storage.url}/x"),
    }
    for (code, cause), job in jobs.items():
        assert cause in held(job, code)


def test_a_full_disk_holds_the_job_and_leaves_no_part(storage):
    storage.host.shell(f"mkdir {storage.path}; mount -t tmpfs -o size=20m,mode=777 small {storage.path}")
    try:
        assert "/big: No space left on device" in held(storage.send_big(), 12)
        assert storage.files() == {}
    finally:
        storage.host.run("umount", "--lazy", storage.path)


@pytest.mark.parametrize("fault", ["killed", "stalled"])
def test_a_link_that_is_lost_in_mid_file_resumes(storage, fault):
    with storage.knobs(STALL_TIMEOUT=4, STREAMS=1), storage.slow() as traffic:
        job = storage.send_big()
        storage.partial(BIG * 0.6)
        assert "big" not in storage.files()
        sessions = storage.host.pids(SESSIONS)
        storage.host.kill("KILL" if fault == "killed" else "STOP", sessions)
        try:
            assert storage.has_big(job)
        finally:
            storage.host.kill("KILL", sessions)
        assert BIG < traffic() < 1.35 * BIG


@pytest.mark.parametrize("always", [False, True])
def test_corrupted_bytes_never_get_the_final_name(storage, always):
    with storage.slow():
        job = storage.send_big()
        with storage.partial(BIG * 0.7).open("r+b", buffering=0) as partial:

            def corrupt():
                os.pwrite(partial.fileno(), b"corrupted", 1000)

            if always:
                with repeatedly(corrupt, 0.01):
                    assert "its adler32 checksum was wrong 3 times" in held(job, 12)
                assert storage.files() == {}
            else:
                corrupt()
                assert storage.has_big(job)


@one_server
def test_a_server_that_stays_down_is_given_up_with_the_reason(storage):
    with storage.knobs(RETRY_TIME=3):
        reason = held(storage.submit("true", "transfer_input_files = scp://storage:2/x"), 13)
    assert "gave up after" in reason and "Connection refused" in reason


@one_server
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_plugin_gives_a_clean_hold(storage, number):
    with storage.slow():
        job = storage.send_big()
        storage.partial(1)
        storage.pool.ap.kill(number.name, storage.pool.ap.pids("condor_hooks scp-plugin"))
        held(job, 12)
    assert "big" not in storage.files()


@one_server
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


@one_server
def test_the_servers_side_runs_on_the_oldest_python(storage):
    source = storage.pool.ap.shell("cat /usr/local/lib/python3*/dist-packages/condor_hooks/transfer/disk.py")
    request = 'hello\n["digests", [["/dev/zero", 0, 1]], "adler32"]\n'
    assert storage.pool.rig["cn1"].run("python3", "-c", source, stdin=request).endswith('[{"value": "00010001"}]\n')
