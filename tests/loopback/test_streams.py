"""Sessions and suspension. The tests start the program that sshd would, as sshd needs a real starter."""

import contextlib
import hashlib
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import processes
import pytest
from jobs import ABORTED, TERMINATED
from processes import wait_for
from test_few_sessions import attended
from test_node_services import frontier_port, server  # noqa: F401

from condor_hooks.common import codec
from condor_hooks.hook.calls import Request
from condor_hooks.protocol.stream import MAX_STREAMS
from condor_hooks.testbed.terminal import Terminal


def session_argv(job):
    own = job.starter.node.path / "hooks" / str(job.starter.uid)
    note = f'echo {job.starter.uid} >"$LOOPBACK_FOLDER/callers/$$"; exec "$@"'
    program = [sys.executable, "-c", "from condor_hooks.hook.session import main; main()"]
    return ["sh", "-c", note, "-", *program, str(job.bridge.state / "socket"), f"{own}/session"]


def session(job, command):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {**job.bridge.environment, "SSH_ORIGINAL_COMMAND": command}
    return subprocess.Popen(session_argv(job), env=environment, start_new_session=True, **pipes)


def run(job, command, stdin=b""):
    with session(job, command) as process:
        return (*process.communicate(stdin, timeout=120), process.returncode)


def echoes(process, line=b"line\n"):
    os.write(process.stdin.fileno(), line)
    return process.stdout.readline() == line


def stream_files(bridge):
    return [*bridge.rendezvous.glob("streams/*"), *bridge.rendezvous.glob("*/*.data/*." + "[0-9a-f]" * 16)]


def running(bridge, **options):
    job = bridge.gated(**options)
    job.running()
    return job


def test_a_command_has_its_streams_and_status_and_leaves_no_file(bridge, either_access):
    job, data = running(bridge.start(), Environment="A='x y'"), random.Random(1).randbytes(10 << 20)
    assert not (bridge.rendezvous / "streams").exists()
    hidden = f"ls {bridge.rendezvous} 2>&-"
    assert run(job, f'echo "$A é"; ls job.sh >&2; {hidden}; exit 3') == ("x y é\n".encode(), b"job.sh\n", 3)
    assert hashlib.md5(run(job, "cat", data)[0]).digest() == hashlib.md5(data).digest()
    assert run(job, "kill -9 $$")[2] == 137
    wait_for(lambda: not stream_files(bridge), "the streams' files to go")
    job.finish()


def test_a_terminal_has_its_size_keys_and_signals(bridge):
    job = running(bridge.start())
    with contextlib.closing(Terminal(session_argv(job), {**bridge.environment, "TERM": "vt100"})) as terminal:
        terminal.expect(r"Welcome(?s:.*)[$#] ")
        terminal.resize(31, 99)
        terminal.type("until stty size | grep 99; do :; done; echo $TERM ab\x7f; sh -c 'echo g''o; exec sleep 700'\r")
        terminal.expect(r"31 99\s+vt100 a\s+go")
        terminal.type("\x03")
        terminal.expect("[$#] ")
        terminal.type("exit 7\r")
        assert terminal.process.wait(60) == 7


def test_a_session_outlasts_the_link_the_daemon_and_a_purge_of_its_files(bridge):
    job = running(bridge.start())
    with session(job, "cat") as process:
        assert echoes(process)
        with bridge.cut_link():
            os.write(process.stdin.fileno(), b"during the cut\n")
            bridge.wait_for_log("cannot reach the rendezvous directory")
        assert process.stdout.readline() == b"during the cut\n"
        bridge.restart_daemon()
        assert echoes(process)
        with bridge.frozen_node():
            os.write(process.stdin.fileno(), b"purged\n")
            for path in wait_for(lambda: [p for p in stream_files(bridge) if b"purged" in p.read_bytes()], "a file"):
                path.unlink()
        assert process.stdout.readline() == b"purged\n"
        assert (process.communicate(timeout=60), process.returncode) == ((b"", b""), 0)
    job.finish()


def test_a_session_takes_a_tunnel_and_goes_on_through_files_without_one(bridge, server):  # noqa: F811
    job = running(bridge)
    with session(job, "cat") as process:
        assert all(echoes(process) for _ in range(20))
        assert not (bridge.rendezvous / "streams").exists()
        with processes.stopped(bridge.remote_pids("^ssh -N -L")):
            assert echoes(process)
            assert (bridge.rendezvous / "streams").exists()
        assert echoes(process)


def test_a_stream_starts_no_sessions_on_a_persons_link_that_allows_few(bridge):
    def sftp_sessions():
        return bridge.sshd.log.read_text().count("Starting session: subsystem")

    with attended(bridge, 2), session(running(bridge), "cat") as process:
        assert echoes(process)
        before = sftp_sessions()
        assert all(echoes(process) for _ in range(20))
        assert before > 0 and sftp_sessions() - before < 10


@pytest.mark.parametrize("ending", ["exit", "lost client", "removal", "lost node"])
def test_a_job_that_has_ended_waits_for_its_session_and_for_nothing_else(bridge, ending):
    job = running(bridge.start())
    with session(job, "while kill -0 $_CONDOR_JOB_PIDS; do sleep 0.1; done 2>&-; tee late") as process:
        wait_for(lambda: bridge.remote_pids("tee late$"), "the session")
        job.open()
        assert echoes(process) and job.count(TERMINATED) == 0
        if ending == "exit":
            process.stdin.close()
        elif ending == "lost client":
            process.stdout.close()
        else:
            job.remove() if ending == "removal" else bridge.kill_node()
        assert process.wait(60) == (0 if ending == "exit" else 255)
    if ending == "removal":
        job.wait(ABORTED)
    elif ending != "lost node":
        assert (job.wait().read("late"), job.result["ExitCode"]) == ("line\n", 0)


def test_a_session_does_not_keep_a_job_from_restarting_after_its_checkpoint(bridge):
    job = running(
        bridge.start(),
        then="[ -e saved ] || { touch saved; exit 85; }",
        WantFTOnCheckpoint=True,
        SuccessCheckpointExitCode=85,
    )
    with session(job, "cat") as process:
        assert echoes(process)
        job.open()
        assert (job.running(2), process.wait(60)) == ("cn1", 255)
    assert job.wait().result["ExitCode"] == 0


def test_the_first_session_ends_the_program_of_an_interactive_job(bridge):
    job = running(bridge.start(), InteractiveJob=True)
    assert run(job, "while kill -0 $_CONDOR_JOB_PIDS; do sleep 0.1; done 2>&-; echo x >made")[2] == 0
    assert job.wait().read("made") == "x\n"


def test_openssh_copies_files_without_a_server_of_the_nodes(bridge, tmp_path):
    job, data = running(bridge.start()), random.Random(2).randbytes(1 << 20)
    original, program = tmp_path / "é 7", tmp_path / "server"
    original.write_bytes(data)
    original.chmod(0o751)
    os.utime(original, (1000, 1000))
    words = " ".join(f"'{word}'" for word in session_argv(job))
    processes.write_program(
        program, f"#!/bin/sh\nSSH_ORIGINAL_COMMAND=condor-hooks-sftp-server exec setsid -w {words}\n"
    )
    batch = ["mkdir d", 'put -p "é 7" d/a', "ln -s a d/l", "ln d/a d/h", "rename d/h d/r", "rm d/a", "ls d"]
    batch += ["!echo refused", f"-ls {bridge.rendezvous}", "-put server /usr/new", "-rmdir d", "get -p d/r"]
    done = subprocess.run(
        ["sftp", "-b", "-", "-D", program],
        input="\n".join(f"@{line}" for line in [*batch, "ls -1 /usr/bin"]),
        cwd=tmp_path,
        env={**bridge.environment, "LANG": "C.UTF-8"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 3), done.stderr
    assert done.stdout.split()[:3] == ["d/l", "d/r", "refused"]
    assert {*done.stdout.split()[3:]} == {str(path) for path in Path("/usr/bin").glob("[!.]*")}
    status = (tmp_path / "r").stat()
    assert ((tmp_path / "r").read_bytes() == data, status.st_mode & 0o777, status.st_mtime) == (True, 0o751, 1000)


def test_a_stream_reaches_only_its_callers_job_and_a_job_has_only_so_many(bridge):
    job, other = running(bridge.start()), running(bridge)

    def ask(stack, uid, number):
        connection = stack.enter_context(bridge.connect(uid))
        connection.sendall(codec.dumps(Request("stream", job.attempt()[2], f"shell {number:024x}")) + b"\n")
        return connection.recv(1000).decode()

    with bridge.frozen_node(), contextlib.ExitStack() as stack:
        assert "no such attempt of this user" in ask(stack, other.starter.uid, 0)
        answers = [ask(stack, job.starter.uid, number) for number in range(MAX_STREAMS + 1)]
        assert ["too many sessions" in answer for answer in answers] == [False] * MAX_STREAMS + [True]
    job.finish()


def test_chirp_and_streamed_output_share_a_stream_that_outlasts_the_daemon(bridge):
    script = "condor_chirp set_job_attr ChirpA 7; condor_chirp get_job_attr ChirpA\n"
    script += "printf 12345 | condor_chirp write f -"
    bridge.start()
    job = bridge.submit(
        f"{script}\nuntil [ -e {bridge.folder}/jobs/go ]; do sleep 0.1; done; echo more; sleep 700",
        WantIOProxy=True,
        StreamOut=True,
    )
    wait_for(lambda: (job.folder / "out").exists() and (job.folder / "f").exists() and job.read("f"), "the files")
    bridge.restart_daemon()
    (bridge.folder / "jobs/go").touch()
    wait_for(lambda: job.read() == "7\nmore\n", "further output")
    assert job.read("f") == "12345"


class TestSuspension:
    @staticmethod
    def set_activity(job, activity):
        (job.starter.sandbox / ".update.ad").write_text(f'AcceptedWhileDraining = false\nActivity = "{activity}"\n')

    @staticmethod
    def state(job):
        return job.starter.news().get("JobState")

    def suspended(self, bridge):
        job = running(bridge.start(), before="setsid sleep 7005 &")
        self.set_activity(job, "Suspended")
        wait_for(lambda: self.state(job) == "Suspended", "the suspension")
        return job

    def test_all_processes_stop_also_across_a_restart_of_the_daemon_and_go_on(self, bridge):
        job = self.suspended(bridge)
        pids = bridge.remote_pids("^sleep 7005|/job.sh$")

        def states():
            return {Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] for pid in pids}

        bridge.restart_daemon()
        assert len(pids) >= 2 and states() == {"T"}
        processes.send(pids, signal.SIGCONT)  # as when Slurm resumes the allocation
        wait_for(lambda: states() == {"T"}, "the job to be stopped again")
        self.set_activity(job, "Busy")
        job.finish()
        assert job.result["JobState"] == "Running"

    def test_a_suspended_job_gets_its_kill_signal(self, bridge):
        job = self.suspended(bridge)
        job.remove()
        job.wait(ABORTED)
        assert not bridge.remote_pids("^sleep 7005|/job.sh$")
