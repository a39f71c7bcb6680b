"""Confines a job in user, mount, pid and IPC namespaces of its own. That takes no privilege.

A process of ours is the namespaces' first, and holds them for the job's life. It keeps its capabilities in there,
and so the job, which has none, can neither trace it nor read its memory. Each command joins it from outside.
"""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
from typing import Any, List, Sequence

from condor_hooks.agent import processes
from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.isolation import filters, root
from condor_hooks.agent.isolation.confinement import Command, Confinement, Room, spawn
from condor_hooks.agent.isolation.view import O_PATH
from condor_hooks.agent.pipe import readable
from condor_hooks.agent.processes import call_libc

_KINDS = {"user": 0x10000000, "mnt": 0x20000, "pid": 0x20000000, "ipc": 0x8000000}
_GET_OWNER = 0xB701 | (0x20000000 if os.uname().machine.startswith("ppc") else 0)  # NS_GET_USERNS
_READY = b"\0"
_SETUP_TIME, _CLOSING_TIME = 300, 5


class Namespaces(Confinement):
    NAME = "namespaces"

    def __init__(self, room: Room) -> None:
        super().__init__(room)
        self._init, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._init.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._init.settimeout(_SETUP_TIME)
        with theirs:
            maker = processes.fork(lambda: _make(room, theirs), keep=theirs.fileno())
        try:
            answer, credentials, _, _ = self._init.recvmsg(1000, socket.CMSG_SPACE(12))
        except socket.timeout:
            answer = b"a filesystem does not answer"
        with contextlib.suppress(ChildProcessError):
            os.waitpid(maker, 0)
        if answer != _READY:
            self._init.close()
            raise NodeError("Cannot confine a job in namespaces: %s" % (os.fsdecode(answer) or "a process was killed"))
        self.init_pid = int.from_bytes(credentials[0][2][:4], "little")
        self._children: List[int] = [self.init_pid]

    def start(self, command: Command, streams: Sequence[Any]) -> int:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                go_between = spawn(command, streams, preexec_fn=lambda: self._join(command.folder, theirs))
            except subprocess.SubprocessError:
                raise NodeError("Cannot enter the job's namespaces: %s" % _last_words(ours)) from None
            os.waitpid(go_between, 0)  # With that, the command has become our child.
            pid = int(_last_words(ours))
        self._children.append(pid)
        return pid

    def close(self) -> None:
        self._init.close()
        for pid in reversed(self._children):  # The first process cannot end before the others are reaped.
            with contextlib.suppress(ChildProcessError):
                processes.wait(pid, _CLOSING_TIME)

    def _join(self, folder: str, parent: socket.socket) -> None:
        """This runs between fork and exec, where the text of an exception is lost, so it sends the text."""
        try:
            for descriptor in [os.open("/proc/%d/ns/%s" % (self.init_pid, kind), os.O_RDONLY) for kind in _KINDS]:
                call_libc("setns", descriptor, 0)
            os.chdir(folder)
            filters.drop_privileges()
            pid = os.fork()  # Only a child is in the pid namespace.
        except Exception as error:
            parent.send(os.fsencode(str(error)))
            raise
        if pid:
            parent.send(b"%d" % pid)
            os._exit(0)
        os.setsid()


def _last_words(child: socket.socket) -> str:
    return os.fsdecode(child.recv(1000)) if readable([child], 0) else "it was killed"


def _make(room: Room, parent: socket.socket) -> None:
    try:
        signal.set_wakeup_fd(-1)
        own, uid, gid = os.open("/proc/self", O_PATH), os.getuid(), os.getgid()
        if room.mounts_of:
            mounts = os.open("/proc/%d/ns/mnt" % room.mounts_of, os.O_RDONLY)
            call_libc("setns", fcntl.ioctl(mounts, _GET_OWNER), _KINDS["user"])
            call_libc("setns", mounts, _KINDS["mnt"])
        maps = {"uid_map": "%d %d 1" % (uid, os.getuid()), "gid_map": "%d %d 1" % (gid, os.getgid())}
        try:
            call_libc("unshare", sum(_KINDS.values()))
        except OSError as error:
            raise OSError("the node allows no user namespaces (%s)" % error.strerror) from None
        for name, text in (("setgroups", "deny"), *maps.items()):
            with open(os.open(name, os.O_WRONLY, dir_fd=own), "w") as target:
                target.write(text)
        os.close(own)
        if os.fork():
            return
        root.enter(room)
    except Exception as error:
        parent.send(os.fsencode(getattr(error, "strerror", None) or str(error))[:1000])
        return
    _be_init(parent)


def _be_init(parent: socket.socket) -> None:
    """Reap the job's orphans, so that their CPU time counts. When the parent hangs up or dies, kill all."""

    def reap(options: int) -> None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, options)[0]:
                pass

    signal.signal(signal.SIGCHLD, lambda *_: reap(os.WNOHANG))
    for number in processes.ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        parent.send(_READY)
        parent.recv(1)
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)  # To the first process of a pid namespace, that means the others in there.
    reap(0)
