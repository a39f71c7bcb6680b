"""Starts the sessions of condor_ssh_to_job beside a running job, and joins each to its stream."""

import contextlib
import io
import os
import pkgutil
import re
import signal
import socket
import subprocess
import sys
import threading
import zipfile
from typing import Set

from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.errors import AttemptError
from condor_hooks.agent.isolation.confinement import Command, Confinement
from condor_hooks.agent.limits import cores
from condor_hooks.agent.services.tunnels import start_thread
from condor_hooks.agent.streams.shell import Launch
from condor_hooks.common.files import read_end, write_atomically
from condor_hooks.protocol import session, tunnel
from condor_hooks.protocol.stream import MAX_DATA, SFTP, Stream, message

_PROGRAM = ".sessions.pyz"  # In the agent's `bin`, which jobs can read.
_MODULES = (
    "agent/streams/sftp.py",
    "agent/streams/shell.py",
    "common/codec.py",
    "common/errors.py",
    "common/files.py",
    "common/text.py",
    "protocol/session.py",
    "protocol/stream.py",
)


def install(folder: str) -> str:
    """Returns the program's path. The agent's own zip lies in the rendezvous directory, which a job cannot see."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as program:
        program.writestr("__main__.py", "from condor_hooks.agent.streams.shell import main\n\nmain()\n")
        for package in ("", "agent/", "agent/streams/", "common/", "protocol/"):
            program.writestr("condor_hooks/%s__init__.py" % package, "")
        for name in _MODULES:
            program.writestr("condor_hooks/" + name, pkgutil.get_data("condor_hooks", name) or b"")
    write_atomically(os.path.join(folder, _PROGRAM), [buffer.getvalue()], 0o644)
    return os.path.join(folder, _PROGRAM)


class Sessions:
    def __init__(
        self, context: NodeContext, confinement: Confinement, beside_job: Command, pid: int, cpus: Set[int]
    ) -> None:
        """`beside_job` has the job's variables and folder, and the words that put a command into its container."""
        self._confinement, self._beside_job, self._pid, self._cpus = confinement, beside_job, pid, cpus
        self._python = [os.path.realpath(sys.executable), "-IS", os.path.join(context.bin, _PROGRAM)]

    def start(self, kind: str, stream: Stream) -> None:
        """A process inside the confinement reads the client's request, so nothing out here depends on it."""
        job, start = self._beside_job, self._confinement.start
        for_python = {name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}}
        if kind == SFTP:  # The job's image need not have Python.
            launch = Launch([*self._python, SFTP], for_python, job.folder, is_whole=True)
        elif job.argv and not self._confinement.NESTS:  # Set-uid containers cannot nest.
            launch, start = Launch(job.argv, job.environment, "/"), self._confinement.start_in_image
        else:
            launch = Launch(job.argv, job.environment, job.folder, job_pid=self._inner_pid())
        ours, theirs = socket.socketpair()
        try:
            with theirs, cores.running_on(self._cpus):
                start(Command(self._python, for_python, "/"), [theirs, subprocess.DEVNULL, subprocess.DEVNULL])
        except (AttemptError, OSError) as error:
            ours.close()
            refuse(stream, "Cannot start a session on the job's node: %s" % error)
            return
        start_thread(_serve, stream, ours, launch)

    def end_placeholder(self) -> None:
        """The program of an interactive job only waits for the first session, and HTCondor kills it then."""
        with contextlib.suppress(OSError):
            os.kill(self._pid, signal.SIGTERM)

    def _inner_pid(self) -> str:
        """Nothing if a session has a container of its own, and so cannot see the job's processes."""
        if self._beside_job.argv or not self._confinement.NESTS:
            return ""
        return "".join(re.findall(r"(?m)^NSpid:.*\t([0-9]+)$", read_end("/proc/%d/status" % self._pid)))


def refuse(stream: Stream, reason: str) -> None:
    with contextlib.suppress(ConnectionError):
        stream.write(message(session.STDERR, os.fsencode(reason) + b"\r\n"))
        stream.write(message(session.EXIT, bytes([session.FAILED])))


def _serve(stream: Stream, process: socket.socket, launch: Launch) -> None:
    def send_output() -> None:
        with contextlib.suppress(OSError):
            for data in iter(lambda: process.recv(MAX_DATA), b""):
                stream.write(data)
        stream.finish()

    def send_input() -> None:
        with contextlib.suppress(OSError):
            process.sendall(launch.encode())
            for data in iter(lambda: stream.read(MAX_DATA), b""):
                process.sendall(data)

    with process:
        workers = [threading.Thread(target=work, daemon=True) for work in (send_output, send_input)]
        for worker in workers:
            worker.start()
        stream.wait_for_abort()
        tunnel.hang_up(process)
        for worker in workers:
            worker.join()
