"""The launcher and the fork server, with a module of the test's own in place of the hook's.

So that no root is needed, the server keeps its uid. tests/e2e/test_faults.py has it with real ones.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from samples import Clock

from condor_hooks.common.daemon import PACKAGE
from condor_hooks.condor import processes
from condor_hooks.slots import fork_server
from condor_hooks.testbed.host import wait_for

UID = os.getuid()
PROBE = """import os, resource, sys, time
from condor_hooks.hook import launcher

def main():
    task, *words = sys.argv[1:]
    if task == "fail":
        raise ValueError("the reason")
    if task == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    if task == "beside":
        launcher.start_beside("probe", "stay")
    with open(f"{task}.partial", "w") as note:
        print(os.getpid(), os.getppid(), file=note)
    os.rename(f"{task}.partial", task)
    while task in ("stay", "beside", "wait") and not os.path.exists(f"{task}.go"):
        time.sleep(0.01)
    os.write(1, b"|".join(map(os.fsencode, words)))
    sys.exit(75)
"""


class Bench:
    def __init__(self, folder):
        self.folder, self.socket, self.started = folder, str(folder / "socket"), []
        (folder / "probe.py").write_text(PROBE)
        (folder / "sandbox").mkdir()

    def python(self, code, *arguments):
        paths = [str(PACKAGE.parent), *(path for path in sys.path if "-packages" in path)]
        preamble = f"import os, sys; sys.path += {paths}; from condor_hooks import hook; "
        return [sys.executable, "-IS", "-c", f"{preamble}hook.__path__.append('{self.folder}'); {code}", *arguments]

    def start(self, command, **options):
        self.started.append(subprocess.Popen(command, start_new_session=True, **options))
        return self.started[-1]

    def serve(self, uid=UID, change="pass"):
        code = f"from condor_hooks.hook import fork_server; os.setgroups = len; {change}; fork_server.main()"
        command = self.python(code, self.socket, str(uid), str(uid))
        server = self.start(command, stdin=subprocess.PIPE, env={**os.environ, "CONDOR_CONFIG": "ONLY_ENV"})
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
            wait_for("the server", lambda: not client.connect_ex(self.socket), every=0.01)
        return server

    def launch(self, *arguments, through=(), change="pass"):
        code = f"from condor_hooks.hook import launcher; {change}; launcher.launch('probe', '{self.socket}')"
        command = self.python(code, *arguments)
        pipe = subprocess.PIPE
        return self.start([*through, *command], cwd=self.folder / "sandbox", stdout=pipe, stderr=pipe)

    def process(self, task):
        """The pids of the process that has this task, and of its parent."""
        wait_for(task, (self.folder / "sandbox" / task).exists, every=0.01)
        return [*map(int, (self.folder / "sandbox" / task).read_text().split())]


@pytest.fixture
def bench(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("forks"))
    yield bench
    for process in bench.started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def wait_for_end(pid):
    wait_for(
        "the process to end", lambda: not ((found := processes.find(pid)) and any(found.words("cmdline"))), every=0.01
    )


def test_a_module_runs_in_a_fork_with_the_launchers_arguments_folder_output_and_status(bench):
    server, launcher = bench.serve(), bench.launch("echo", b"\xff two\nlines", "", "last")
    assert launcher.communicate() == (b"\xff two\nlines||last", b"") and launcher.returncode == 75
    assert bench.process("echo")[1] == server.pid


@pytest.mark.parametrize(
    "server",
    [
        None,
        {"uid": UID + 1},
        {"change": "fork_server.launcher.__file__ = 'of another version'"},
        {"change": "os.chdir = len"},  # so it finds another folder under the sandbox's name
        {"change": "os.fork = lambda: os.stat('')"},
        {"change": "os.setuid = lambda _: os.stat('')"},
    ],
    ids=["none", "stranger", "version", "mount", "no fork", "no uid"],
)
def test_what_no_server_takes_runs_in_the_launcher(bench, server):
    if server is not None:
        bench.serve(**server)
    launcher = bench.launch("echo", "word")
    assert launcher.communicate() == (b"word", b"") and launcher.returncode == 75
    assert bench.process("echo")[0] == launcher.pid


@pytest.mark.parametrize("has_server", [True, False])
def test_an_exception_is_a_failure_whose_last_line_is_the_reason(bench, has_server):
    if has_server:
        bench.serve()
    launcher = bench.launch("fail")
    assert launcher.communicate()[1].splitlines()[-1] == b"ValueError: the reason" and launcher.returncode == 1


def test_a_crash_is_a_failure_and_not_a_kill(bench):
    bench.serve()
    launcher = bench.launch("crash")
    assert launcher.communicate()[1] == b"The condor-hooks starter hook has crashed\n" and launcher.returncode == 1


def test_a_module_runs_only_in_its_launcher_if_the_server_answers_late(bench):
    server = bench.serve()
    server.send_signal(signal.SIGSTOP)
    launcher = bench.launch("wait", "once", change="launcher.PATIENCE = 0.1")
    assert bench.process("wait")[0] == launcher.pid
    server.send_signal(signal.SIGCONT)
    assert bench.launch("echo").wait() == 75 and bench.process("echo")[1] == server.pid
    (bench.folder / "sandbox/wait.go").touch()
    assert launcher.communicate() == (b"once", b"")


def test_a_module_goes_on_if_nothing_can_start_beside_it(bench):
    bench.serve()
    (bench.folder / "sandbox/beside.go").touch()
    assert bench.launch("beside", change="os.fork = lambda: os.stat('')").wait() == 75


@pytest.mark.parametrize("victim", ["fork", "launcher"])
def test_a_fork_and_its_launcher_die_together_and_what_runs_beside_them_goes_on(bench, victim):
    bench.serve()
    launcher = bench.launch("beside")
    (fork, _), (beside, parent) = bench.process("beside"), bench.process("stay")
    assert parent == launcher.pid != fork
    os.kill(fork if victim == "fork" else launcher.pid, signal.SIGKILL)
    assert launcher.communicate() == (b"", b"") and launcher.returncode == -signal.SIGKILL
    wait_for_end(fork)
    assert any(processes.find(beside).words("cmdline"))


def test_a_fork_ends_when_the_launchers_parent_has(bench):
    server, parent = bench.serve(), bench.launch("wait", through=["sh", "-c", '"$@"; exit', "sh"])
    fork, its_parent = bench.process("wait")
    assert its_parent == server.pid
    parent.kill()
    wait_for_end(fork)


def test_a_fork_outlasts_the_server_which_ends_with_its_input(bench):
    server, launcher = bench.serve(), bench.launch("wait")
    assert bench.process("wait")[1] == server.pid
    server.stdin.close()
    assert server.wait() == 0
    later = bench.launch("echo")
    assert later.wait() == 75 and bench.process("echo")[0] == later.pid
    (bench.folder / "sandbox/wait.go").touch()
    assert launcher.wait() == 75


def test_a_server_that_cannot_start_is_tried_ever_more_rarely_and_each_end_gives_the_reason(
    tmp_path, caplog, monkeypatch
):
    clock, uids, script = Clock(), range(UID, UID + 1), tmp_path / "fork_server.py"
    (tmp_path / "condor_hooks.py").write_text("raise SystemExit('no such code')")
    monkeypatch.setattr(fork_server, "time", SimpleNamespace(monotonic=clock))
    keeper = fork_server.ForkServer(tmp_path, tmp_path / "socket")

    def logged():
        keeper.step(uids)
        return [text for name, _, text in caplog.record_tuples if name == fork_server.__name__]

    def next_end(after, lives=0):
        caplog.clear()
        script.unlink(missing_ok=True)
        for seconds, is_started in ((after - 1, False), (1, True)):
            clock.now += seconds
            keeper.step(uids)
            assert script.exists() == is_started
        clock.now += lives
        (message,) = wait_for("its end", logged, every=0.01)
        return message.partition(" more slowly for ")[2]

    assert wait_for("its first end", logged, every=0.01)[0].endswith(" 10 s: no such code")
    assert [next_end(10), next_end(20)] == ["20 s: no such code", "40 s: no such code"]
    assert next_end(40, lives=3601) == "10 s: no such code"
