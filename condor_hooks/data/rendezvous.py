"""The sessions through which the bridge daemon reaches one site's rendezvous directory."""

from __future__ import annotations

import contextlib
import posixpath
import queue
import threading
from collections.abc import Callable, Iterator

from condor_hooks.data.directory import Directory, MountedDirectory
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.sftp import SftpDirectory

SMALL = 1 << 20  # archives up to this size never wait behind large ones
# With the exchange's session and the commands', these stay below sshd's ten even when all share one link.
_SMALL_SESSIONS, _LARGE_SESSIONS = 4, 2


class _Lane:
    """A few sessions that transfers take turns at."""

    def __init__(self, connect: Callable[[], Directory], sessions: int) -> None:
        self.sessions = [connect() for _ in range(sessions)]
        self._free: queue.LifoQueue[Directory] = queue.LifoQueue()
        self._turn = threading.Lock()  # keeps a transfer from taking back its session ahead of those that wait
        for session in self.sessions:
            self._free.put(session)

    @contextlib.contextmanager
    def turn(self) -> Iterator[Directory]:
        with self._turn:
            session = self._free.get()
        try:
            yield session
        finally:
            self._free.put(session)


class Rendezvous:
    def __init__(self, control: Link, bulk: Link, root: str, mount: str) -> None:
        """`mount` is the bridge's own path to the parent of `root`, if it has one."""

        def connect(link: Link) -> Directory:
            if mount:
                return MountedDirectory(mount, posixpath.join(mount, posixpath.basename(root)))
            return SftpDirectory(link, root)

        self._small = _Lane(lambda: connect(control), _SMALL_SESSIONS)
        self._large = _Lane(lambda: connect(bulk), _LARGE_SESSIONS)
        self.listener = connect(control)  # for orders and reports alone

    @property
    def operations(self) -> int:
        return sum(one.operations for one in (self.listener, *self._small.sessions, *self._large.sessions))

    def session(self, size: int = 0) -> contextlib.AbstractContextManager[Directory]:
        """A turn at moving a part of a file of this size."""
        return (self._small if size <= SMALL else self._large).turn()
