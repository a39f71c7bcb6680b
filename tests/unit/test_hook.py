"""The hook's manifest, sandbox and steps. A scripted socket stands in for the daemon, to give its rare answers."""

import contextlib
import io
import os
import socketserver
import subprocess
import sys
import tempfile
import threading

import pytest

from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged, Error, Refused
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import manifest
from condor_hooks.hook.calls import Reply, Request, Terms
from condor_hooks.hook.client import Requeue
from condor_hooks.hook.outputs import Outputs
from condor_hooks.hook.run import ASK_STARTD, DONE, REQUEUE, WAIT
from condor_hooks.hook.sandbox import Sandbox
from condor_hooks.hook.steps import HookStep
from condor_hooks.protocol import archive
from condor_hooks.protocol.archive import Archive, Member
from condor_hooks.protocol.life_cycle import Exit, HoldCode
from condor_hooks.protocol.messages import SCRATCH, Changes, Cvmfs, JobServices, Outcome, Policy, Progress

TERMS = Terms(Policy("", "", [], "", True, 1 << 20, 100, 1000, ["Chirp*"]), ["OMP_NUM_THREADS"], 0.2, 60)
JOB_AD = 'Cmd = "/home/alice/job.sh"\nIwd = "/home/alice"\nOwner = "alice"\nOut = "out"\nErr = "err"\n'
MACHINE_AD = 'Name = "slot1_2@cn1"\nCpus = 3\nMemory = 500\nDisk = 1024\n'


def resolve(job="", machine="", sandbox="/nonexistent", **terms):
    ads = Ad((JOB_AD + job).encode()), Ad((MACHINE_AD + machine).encode())
    return manifest.resolve(*ads, TERMS._replace(**terms), str(sandbox), {})


def output(files, removed=()):
    """An output archive's bytes, and its size and checksum."""
    made = Archive(
        codec.seal(Changes([*removed])), [Member(name, 0o644, len(data), data) for name, data in files.items()]
    )
    return b"".join(made.chunks()), made.blob


@pytest.mark.parametrize(
    ("attributes", "field", "value"),
    [
        ("", "executable", f"{SCRATCH}/job.sh"),
        ("TransferExecutable = false", "executable", "/home/alice/job.sh"),
        ("", "stderr", "_condor_stderr"),
        ('Err = "out"', "stderr", "_condor_stdout"),
        ('Out = "/dev/null"', "stdout", ""),
        ('In = "data/in.txt"', "stdin", "in.txt"),
        ("", "outputs", None),
        ('TransferOutput = ""', "outputs", []),
        ('TransferOutput = "a, b/c"', "outputs", ["a", "b/c"]),
        ("KillSig = 10", "kill_signal", "10"),
        ('KillSig = 10\nRemoveKillSig = "SIGHUP"', "kill_signal", "SIGHUP"),
        ("CoreSize = -1", "core_size", None),
        ('ContainerImage = "/cvmfs/image"', "image", "/cvmfs/image"),
        ('WhenToTransferOutput = "ON_EXIT_OR_EVICT"', "output_on_stop", True),
    ],
)
def test_the_manifest_follows_the_job_ad(attributes, field, value):
    assert getattr(resolve(attributes), field) == value


@pytest.mark.parametrize("attribute", ["WantFTOnCheckpoint = true", "JobSuccessExitCode = 0", 'PostCmd = "x"'])
def test_an_older_agent_is_given_no_job_that_it_would_get_wrong(attribute):
    with pytest.raises(Requeue, match="too old"):
        resolve(attribute)
    assert resolve(attribute, life_cycle=True) != resolve(life_cycle=True)
    assert resolve("StackSize = 9\nCoreSize = 9") == resolve("CoreSize = 9") and resolve().core_name is None


def test_a_job_keeps_its_own_thread_count_and_otherwise_gets_its_slots():
    assert resolve().environment["OMP_NUM_THREADS"] == "3"
    assert resolve('Environment = "OMP_NUM_THREADS=1"').environment["OMP_NUM_THREADS"] == "1"


def test_a_job_sees_only_the_gpus_of_its_slot():
    assert resolve(machine='AssignedGPUs = "CUDA0, GPU-ab"').environment["CUDA_VISIBLE_DEVICES"] == "0,GPU-ab"
    assert (
        resolve('Environment = "CUDA_VISIBLE_DEVICES=0"', "TotalGPUs = 2").environment["CUDA_VISIBLE_DEVICES"]
        == "10000"
    )


@pytest.mark.parametrize("name", ["/etc/passwd", "a/../../b"])
def test_an_output_outside_the_scratch_directory_is_refused(name):
    with pytest.raises(Error, match="outside the job's scratch directory"):
        resolve(f'TransferOutput = "{name}"')


def test_an_output_url_must_be_in_the_sites_storage_unless_another_plugin_moves_it():
    remaps = 'TransferOutputRemaps = "a = SFTP://SE/data/a; b = https://elsewhere/b"'
    assert resolve(remaps, storage=["scp://se/data"]).routes.remaps == {
        "a": "scp://se/data/a",
        "b": "https://elsewhere/b",
    }
    with pytest.raises(Error, match="not in this site's storage"):
        resolve(remaps, storage=["scp://se/other"])


def test_the_node_prepares_only_the_services_that_the_job_wants():
    cvmfs = Cvmfs("cvmfsexec", "/replicas", ["a.org", "b.org", "config.org"], "", False)
    offered = JobServices(["frontier"], {"PROXY": "here"}, {"sw": "/sw"}, 3128, "", cvmfs)
    assert resolve(supplies=offered).supplies == offered._replace(mirrors={}, cvmfs=None)
    job = resolve('WantServices = "SW, b.org"', supplies=offered)
    assert job.supplies == offered._replace(frontier_port=0, cvmfs=cvmfs._replace(repositories=["b.org", "config.org"]))
    assert job.environment["PROXY"] == "here"


def test_the_input_has_the_jobs_files_and_ads_and_none_of_the_starters_own(tmp_path):
    (tmp_path / "sandbox").mkdir()
    (tmp_path / "node").mkdir()
    for name in ("job.sh", ".chirp.config", ".job.ad.out"):
        (tmp_path / "sandbox" / name).write_text(name)
    made = Sandbox(str(tmp_path / "sandbox")).input_archive(resolve(), Ad(JOB_AD.encode()), Ad(MACHINE_AD.encode()))
    archive.extract(io.BytesIO(b"".join(made.chunks())).read, made.blob, str(tmp_path / "node"), 100)
    assert sorted(os.listdir(tmp_path / "node")) == [".job.ad", ".machine.ad", "job.sh"]
    assert f'Iwd = "{SCRATCH}"' in (tmp_path / "node" / ".job.ad").read_text()


@pytest.mark.parametrize(
    "attribute",
    [
        'TransferInput = "a, old/.chirp.config"',
        'In = ".update.ad"',
        'TransferOutput = "a, ./.job.ad.out"',
        'TransferOutput = "./, .condor_hooks/a"',
    ],
)
def test_a_file_that_cannot_travel_under_its_name_holds_the_job(attribute):
    with pytest.raises(Error, match="put is named"):
        resolve(attribute)


def test_the_jobs_own_folder_with_the_stand_ins_name_is_among_all_its_outputs(tmp_path):
    (tmp_path / ".condor_hooks").mkdir()
    for name in (".condor_hooks/inner", ".worker_stdout", ".job.ad.out"):
        (tmp_path / name).touch()
    (tmp_path / "changes").write_text('TransferOutput = ".condor_hooks/"')
    outputs = Outputs(str(tmp_path / "changes"), Sandbox(str(tmp_path)), Ad(b'TransferOutput = "./"'), "a" * 24)
    (tmp_path / "changes").unlink()
    outputs.offer_results(None)
    found = {str(path.relative_to(tmp_path / ".condor_hooks")) for path in (tmp_path / ".condor_hooks").rglob("*")}
    assert found == {".condor_hooks", ".condor_hooks/inner", ".worker_stdout"}


def test_output_replaces_and_removes_files_in_the_sandbox(tmp_path):
    for name in ("kept", "changed", "removed"):
        (tmp_path / name).write_text("old")
    data, blob = output({"changed": b"new"}, ["removed"])
    Sandbox(str(tmp_path)).accept_output(resolve(), io.BytesIO(data).read, blob)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "old", "changed": "new"}


@pytest.mark.parametrize(
    ("files", "removed", "cut", "error"),
    [
        ({".job.ad.out": b"ExitCode = 0"}, [], None, Refused),
        ({"proxy": b"another"}, [], None, Refused),
        ({}, ["../beside"], None, Refused),
        ({"large": bytes(3 << 20)}, [], None, Refused),
        ({"cut": bytes(5000)}, [], 4000, Damaged),
    ],
)
def test_output_that_fails_a_check_changes_nothing_in_the_sandbox(tmp_path, files, removed, cut, error):
    (tmp_path / "proxy").write_text("own")
    job = resolve('x509userproxy = "/tmp/proxy"', sandbox=tmp_path)
    data, blob = output({"first": b"fine", **files}, removed)
    with pytest.raises(Refused) as raised:
        Sandbox(str(tmp_path)).accept_output(job, io.BytesIO(data[:cut]).read, blob)
    assert raised.type is error
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"proxy": "own"}


class Daemon(socketserver.UnixStreamServer):
    """It hangs up without an answer on the first call of each verb in `hang_up_on`."""

    def __init__(self, path):
        super().__init__(path, None)
        self.requests, self.hang_up_on, self.progress = [], set(), Progress()
        self.downloads = []  # What each `get` returns. The last is repeated.

    def finish_request(self, connection, _):
        with contextlib.suppress(ConnectionError), connection.makefile("rb") as stream:
            request = codec.loads(Request, stream.readline())
            self.requests.append(request)
            if request.verb in self.hang_up_on:
                self.hang_up_on.remove(request.verb)
            elif request.verb == "get":
                data = (self.downloads.pop(0) if self.downloads[1:] else self.downloads[0])[request.offset :]
                connection.sendall(b"%d\n%s" % (len(data), data))
            else:
                stream.read(request.size - request.offset)
                connection.sendall(codec.dumps(Reply(terms=TERMS, progress=self.progress)) + b"\n")

    def end_job(self, kind, code=0, reason=""):
        data, blob = output({"made": b"result"})
        self.downloads, self.progress = [data], Progress(outcome=Outcome(kind, code, reason, output=blob))

    def verbs(self):
        return [request.verb for request in self.requests]


@pytest.fixture
def daemon():
    with tempfile.TemporaryDirectory() as folder, Daemon(f"{folder}/socket") as daemon:
        threading.Thread(target=daemon.serve_forever, args=(0.01,)).start()
        yield daemon
        daemon.shutdown()


@pytest.fixture
def step(tmp_path, daemon):
    """Runs one step of the hook, in folders as prepare.sh leaves them."""
    for folder in (tmp_path / "hook", tmp_path / "sandbox"):
        folder.mkdir()
        (folder / ".job.ad").write_text(JOB_AD)
        (folder / ".machine.ad").write_text(MACHINE_AD)
    (tmp_path / "sandbox" / ".job.ad.out").touch()
    os.utime(tmp_path / "sandbox" / ".job.ad.out", (1, 1))
    return lambda: HookStep(str(tmp_path / "hook"), str(tmp_path / "sandbox"), daemon.server_address, "77").run()


def result(tmp_path):
    return (tmp_path / "sandbox" / ".job.ad.out").read_text()


@pytest.mark.parametrize(("kind", "line"), [("exited", "ExitCode = 9"), ("signalled", "ExitSignal = 9")])
def test_a_later_step_goes_on_with_the_same_attempt_and_tells_the_starter_its_end(tmp_path, daemon, step, kind, line):
    assert step() == WAIT
    daemon.end_job(kind, 9)
    assert step() == DONE
    assert line in result(tmp_path) and (tmp_path / "sandbox" / "made").read_text() == "result"
    assert len({request.attempt for request in daemon.requests}) == daemon.verbs().count("begin") == 1


def test_each_call_on_which_the_daemon_hangs_up_is_repeated(tmp_path, daemon, step):
    verbs = ["begin", "put", "announce", "poll", "get", "end"]
    daemon.hang_up_on = {*verbs}
    daemon.end_job("exited")
    assert step() == DONE and "ExitCode = 0" in result(tmp_path)
    assert daemon.verbs() == [verb for verb in verbs for _ in range(2)]


def test_output_that_is_damaged_at_first_is_read_again(tmp_path, daemon, step):
    daemon.end_job("exited")
    daemon.downloads.insert(0, daemon.downloads[0].replace(b"result", b"rusult"))
    assert step() == DONE and (tmp_path / "sandbox" / "made").read_text() == "result"


def test_output_that_stays_damaged_requeues_the_job(tmp_path, daemon, step):
    daemon.end_job("exited")
    daemon.downloads = [daemon.downloads[0].replace(b"result", b"rusult")]
    assert step() == REQUEUE and "ExitCode" not in result(tmp_path)
    assert "missing or damaged" in daemon.requests[-1].text


@pytest.mark.parametrize(("kind", "code"), [("retry", 0), ("exited", 256), ("signalled", 0), ("stopped", 0)])
def test_an_outcome_that_is_no_result_of_the_job_requeues_it(tmp_path, daemon, step, kind, code):
    daemon.end_job(kind, code)
    assert (step(), daemon.verbs()[-1]) == (REQUEUE, "end") and "ExitCode" not in result(tmp_path)


def test_the_nodes_reason_for_a_hold_is_the_hooks_error(daemon, step):
    daemon.end_job("hold", reason="No such interpreter")
    with pytest.raises(Error, match="No such interpreter"):
        step()


@pytest.mark.parametrize(
    ("shadow", "codes", "status", "told"),
    [
        ("25.0.1", (34, 102), REQUEUE, "Code = 34\nVacateReasonSubCode = 102"),
        ("24.0.10", (6, 2), REQUEUE, "Code = 6\nVacateReasonSubCode = 2"),
        ("25.0.1", (1005, 0), REQUEUE, "Code = 6\nVacateReasonSubCode = 0"),  # It would run again for ever.
        ("24.9.2", (34, 102), ASK_STARTD, '"subcode":102'),
        ("23.9.6", (43, 0), ASK_STARTD, '"subcode":43'),
    ],
)
def test_a_hold_takes_the_way_that_the_access_point_understands(tmp_path, daemon, step, shadow, codes, status, told):
    (tmp_path / "hook" / ".job.ad").write_text(f'{JOB_AD}ShadowVersion = "$CondorVersion: {shadow} 2025-01-01 $"')
    daemon.progress = Progress(outcome=Outcome("hold", reason="Too much", hold=HoldCode(*codes)))
    assert (step(), daemon.verbs()[-1]) == (status, "held")
    assert told in (result(tmp_path) if status == REQUEUE else (tmp_path / "hook" / "hold").read_text())


def test_a_job_that_was_stopped_has_its_own_exit_code(tmp_path, daemon, step):
    assert step() == WAIT
    (tmp_path / "hook" / "stop.77.1").touch()
    daemon.progress = Progress(outcome=Outcome("stopped", exits={"": Exit("exited", 7), "Evil\n": Exit("exited", 0)}))
    assert step() == DONE and result(tmp_path).rstrip().endswith("ExitBySignal = False\nExitCode = 7")


def test_the_starters_first_request_to_stop_is_passed_on_and_its_second_ends_the_hook(tmp_path, daemon, step):
    assert step() == WAIT
    (tmp_path / "hook" / "stop.77.1").touch()
    assert step() == WAIT and daemon.verbs()[-2:] == ["stop", "poll"]
    (tmp_path / "hook" / "stop.77.2").touch()
    assert step() == DONE and "ExitSignal = 9" in result(tmp_path)


def test_the_hook_loads_neither_the_agent_nor_what_only_the_daemon_needs():
    code = "import sys, condor_hooks.hook.steps, condor_hooks.hook.chirp; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"condor_hooks.agent", "condor_hooks.bridge", "sqlite3", "htcondor2"} & {*loaded}


def test_a_plain_job_does_not_pay_for_the_modules_of_images_storage_and_tunnels():
    code = "import sys; from condor_hooks.hook import cached, manifest, prefetch, steps; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"dataclasses", "hashlib", "condor_hooks.data.prefixes", "condor_hooks.protocol.tunnel"} & {*loaded}
