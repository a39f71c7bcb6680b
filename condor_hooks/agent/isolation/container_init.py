"""The first process of a container that shows the node's own software. It runs one command for the agent.

Apptainer's own first process would turn a death by signal into an exit code, and its scripts change the variables.
"""

import contextlib
import errno
import json
import os
import signal
import socket
import sys
from typing import Dict, List, NamedTuple, Optional

from condor_hooks.agent.isolation import filters
from condor_hooks.agent.isolation.confinement import Command, spawn
from condor_hooks.agent.isolation.mount_table import mount_table
from condor_hooks.agent.isolation.view import Mount, View
from condor_hooks.agent.pipe import Pipe, readable
from condor_hooks.agent.processes import call_libc

_PR_SET_DUMPABLE = 4
_KEYCTL = {"x86_64": 250, "aarch64": 219, "ppc64le": 271}
_SESSION = "/mnt/session/"  # The runtime builds a container there, on a tmpfs that is that container's own.


class Task(NamedTuple):
    command: Command
    streams: List[int]  # Inherited descriptors.
    blocked_signals: List[int]
    mounts: Dict[str, Mount]
    entries: Dict[str, List[str]]  # All that each folder outside those mounts may hold.
    outer_ipc: str

    def encode(self) -> bytes:
        """Names keep their bytes, whichever locale either Python has."""
        return os.fsencode(json.dumps(self, ensure_ascii=False))

    @staticmethod
    def decode(data: bytes) -> "Task":
        task = Task(*json.loads(os.fsdecode(data)))
        mounts = {path: Mount(*mount) for path, mount in task.mounts.items()}
        return task._replace(command=Command(*task.command), mounts=mounts)


class Answer(NamedTuple):
    """The first says whether the command has started, and the second how it has ended."""

    problem: str = ""
    errno: Optional[int] = None  # If the problem is the command's. It is 0 where no system call could take that.
    status: int = 0


def main() -> None:
    """usage: TASK_DESCRIPTOR SOCKET_DESCRIPTOR. Each byte from the socket is a signal for the command."""
    with open(int(sys.argv[1]), "rb") as source:
        task = Task.decode(source.read())
    connection = socket.socket(socket.AF_UNIX, fileno=int(sys.argv[2]))
    agent, problem = Pipe(connection, Answer), _problem(task)
    if problem:
        agent.send(Answer(problem))
        return
    call_libc("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)  # The job can then neither trace this process nor use its socket.
    filters.close_abstract_sockets()
    wakeup, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGCHLD, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, task.blocked_signals)
    try:
        pid = spawn(task.command, task.streams)
    except (OSError, ValueError) as error:
        agent.send(Answer(str(error)[:300], getattr(error, "errno", 0)))
        return
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with contextlib.suppress(EOFError, ConnectionError):
        agent.send(Answer())
        agent.send(Answer(status=_wait(pid, connection, wakeup)))
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)  # To the first process of a pid namespace, that means the others in there.
    with contextlib.suppress(ChildProcessError):
        while os.wait():  # So that their CPU time counts.
            pass


def _wait(pid: int, agent: socket.socket, wakeup: int) -> int:
    while True:
        for ended, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
            if ended == pid:
                return status
        ready = readable([agent, wakeup], 3600)
        if wakeup in ready:
            os.read(wakeup, 4096)
        if agent in ready:
            number = agent.recv(1)
            if not number:
                raise EOFError
            os.kill(pid, number[0])


def _problem(task: Task) -> str:
    """A site's apptainer.conf can overrule an option with a mere warning, and a wrapper script can add mounts."""
    if os.getpid() != 1 or os.readlink("/proc/self/ns/ipc") == task.outer_ipc:
        return "it gives a container no pid and IPC namespaces"
    try:
        call_libc("syscall", _KEYCTL[os.uname().machine], -1)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS):
            return "it applies no seccomp profile"
    for folder, names in task.entries.items():
        unasked = {*os.listdir(folder)} - {*names, ".singularity.d"}
        if unasked:
            return "it shows %s unasked" % os.path.join(folder, min(unasked))
    for path, entry in mount_table().items():
        point = _SESSION not in path + "/" and View(task.mounts, {}).mount_point(path)
        if point and not task.mounts[point].writable and "ro" not in entry.options and os.path.exists(path):
            return "it leaves %s writable" % path
    return ""
