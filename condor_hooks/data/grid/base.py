"""What xrootd and WebDAV sessions have in common."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import ipaddress
import os
import posixpath
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from condor_hooks.common import disk
from condor_hooks.common.disk import Piece, Status
from condor_hooks.common.errors import Error
from condor_hooks.data.storage.base import Storage

MAX_REDIRECTS = 10
HOST = r"[\w.-]+|\[[0-9A-Fa-f:.]+\]"  # in a redirect
SPREAD = "a redirector lists only one server's part of a folder, so name the files"
_SLOWEST_DISK = 10 << 20  # bytes a second


class Reach(NamedTuple):
    """Where and how a site's sessions may connect."""

    addresses: Sequence[tuple[str, int]]  # of the servers in STORAGE
    patterns: Sequence[str]  # host[:port] or a network, for the servers to which those may redirect
    authorities: str  # a folder of certificates, or empty for the system's
    timeout: float

    def check(self, host: str, port: int) -> None:
        host = host.lower().strip("[]")
        if (host, port) not in self.addresses and not any(_fits(host, port, pattern) for pattern in self.patterns):
            text = f"the server redirects to {host[:255]}:{port}, which is not in this site's STORAGE_REDIRECTS"
            raise OSError(errno.EACCES, text)

    def time_to_sum(self, size: int) -> float:
        """A server that has not stored a file's checksum is silent while it reads the file."""
        return self.timeout + size / _SLOWEST_DISK


def _fits(host: str, port: int, pattern: str) -> bool:
    if "/" not in pattern:
        name, _, own_port = pattern.lower().partition(":")
        return fnmatch.fnmatchcase(host, name) and own_port in ("", str(port))
    with contextlib.suppress(ValueError):  # xrootd writes an IPv4 address as ::1.2.3.4.
        return ipaddress.ip_address(re.sub(r"^::(ffff:)?(?=\d+\.)", "", host)) in ipaddress.ip_network(pattern)
    return False


class Unreadable(Error):
    """The server has refused a file in the middle of a copy, where an OSError would pass for the target's."""

    def __init__(self, path: str, error: OSError) -> None:
        super().__init__(f"cannot read {path}: {error.strerror}")
        self.errno = error.errno


class GridStorage(Storage):
    """Such a server takes a file only once and in order, shows no links or modes, and has checksums of whole files."""

    has_piece_checksums = False

    @abstractmethod
    def put(self, path: str, size: int, chunks: Iterator[bytes]) -> bool:
        """Write a new file, whose folder exists. Returns whether it went to another server."""

    @abstractmethod
    def adler32(self, path: str, size: int) -> str | None:
        """The server's own, as eight hex digits, or None if it has none."""

    @abstractmethod
    def _rename(self, old: str, new: str, replace: bool) -> None: ...

    @abstractmethod
    def _make_one_folder(self, path: str) -> None: ...

    def find(self, path: str) -> Status | None:
        with contextlib.suppress(FileNotFoundError):
            return self.stat(path)
        return None

    def whole_checksum(self, path: str, size: int) -> str:
        return self.adler32(path, size) or disk.digest("adler32", self.read_range(path, 0, size))

    def try_to_read(self, path: str, size: int) -> None:
        """A server may let a credential examine a file that it would not give."""
        for _ in self.read_range(path, 0, min(size, 1)):
            pass

    def read_pieces(self, pieces: Sequence[Piece]) -> Iterator[bytes]:
        for piece in pieces:
            try:
                yield from self.read_range(*piece)
            except OSError as error:
                raise Unreadable(piece[0], error) from None

    def write_range(
        self, path: str, offset: int, chunks: Iterable[bytes], confirmed: Callable[[int], None] | None = None
    ) -> None:
        raise OSError(errno.ENOTSUP, "the server takes only whole files")

    def commit(self, temporary: str, final: str, size: int, mode: int, replace: bool = True) -> None:
        if self.stat(temporary).size != size:
            raise OSError(errno.EIO, "the copy has the wrong size")
        if not replace and self.find(final):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
        self._rename(temporary, final, replace)

    def make_folder(self, path: str) -> None:
        """A token may be unable to see the folders above its own."""
        with contextlib.suppress(PermissionError):
            if path == "/" or self.find(path):
                return
            self.make_folder(posixpath.dirname(path))
        with contextlib.suppress(FileExistsError):
            self._make_one_folder(path)


@contextlib.contextmanager
def in_memory(text: str) -> Iterator[int]:
    """The descriptor of a file that no disk has, for a library that takes a key only by a path."""
    with open(os.memfd_create("credential"), "w", encoding="ascii", errors="replace") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(text)
        file.flush()
        yield file.fileno()
