"""The sessions through which the bridge daemon reaches one site's rendezvous directory."""

from __future__ import annotations

import contextlib
import posixpath
import threading
from collections.abc import Iterator

from condor_hooks.data.sessions import SessionPool
from condor_hooks.data.storage.base import Storage
from condor_hooks.data.storage.mounted import MountedStorage
from condor_hooks.data.storage.sftp import SftpStorage
from condor_hooks.ssh.link import Link

SMALL = 1 << 20  # archives up to this size never wait behind large ones
# With the listener's session and the commands', these stay below sshd's ten even when all share one link.
_SMALL_SESSIONS, _LARGE_SESSIONS = 4, 2


class Rendezvous:
    def __init__(self, control: Link, bulk: Link, root: str, mount: str) -> None:
        """`mount` is the bridge's own path to the parent of `root`, if it has one."""

        def open_session(link: Link) -> Storage:
            if mount:
                return MountedStorage(mount, posixpath.join(mount, posixpath.basename(root)))
            return SftpStorage(link, root)

        self._small = SessionPool(lambda _: open_session(control), _SMALL_SESSIONS)
        self._large = SessionPool(lambda _: open_session(bulk), _LARGE_SESSIONS)
        self.listener = open_session(control)  # for orders and reports
        self.listener_turn = threading.Lock()

    @property
    def operations(self) -> int:
        return self.listener.operations + self._small.operations + self._large.operations

    @contextlib.contextmanager
    def polling_session(self) -> Iterator[Storage]:
        """A turn that comes many times a second. Where the server allows few sessions, each would start a new one."""
        if self.listener.is_in_the_way:
            with self.listener_turn:
                yield self.listener
        else:
            with self.session() as session:
                yield session

    def session(self, size: int = 0) -> contextlib.AbstractContextManager[Storage]:
        """A turn at moving a part of a file of this size."""
        return (self._small if size <= SMALL else self._large).take()
