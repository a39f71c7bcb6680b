"""The contract of a storage protocol. Both the copy engine and the rendezvous directory use it."""

from __future__ import annotations

import contextlib
import errno
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from condor_hooks.common import disk
from condor_hooks.common.disk import Entry, Piece, Problem, Status
from condor_hooks.common.files import PARTIAL
from condor_hooks.data.storage import SCHEMES
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.login import Login

T = TypeVar("T")


class Storage(ABC):
    """One session with a filesystem, for one thread at a time.

    A protocol implements the abstract methods, which act on one file. They raise OSError for a problem with that
    file, and LinkDown if the server could not be asked. It may override the others to save round trips.
    """

    operations = 0  # requests so far, for the statistics
    has_piece_checksums = True  # or else `checksum` would move the bytes a second time over a long way

    @abstractmethod
    def stat(self, path: str) -> Status: ...

    @abstractmethod
    def list(self, folder: str, limit: int) -> dict[str, int]:
        """About `limit` names at most, each with its size, or with -1 if it is not a plain file."""

    @abstractmethod
    def read_range(self, path: str, offset: int, length: int) -> Iterator[bytes]:
        """Exactly that many bytes, in chunks. It is an error if the file ends earlier."""

    @abstractmethod
    def write_range(
        self, path: str, offset: int, chunks: Iterable[bytes], confirmed: Callable[[int], None] | None = None
    ) -> None:
        """Write a part of a file in place. `confirmed` is told how far the file is known to have arrived."""

    @abstractmethod
    def commit(self, temporary: str, final: str, size: int, mode: int, replace: bool = True) -> None:
        """Give a file that was written aside its mode and its final name, provided that it has this size.

        Without `replace`, it is an error if that name is taken. The file's time of change stays as it is.
        """

    @abstractmethod
    def make_folder(self, path: str) -> None:
        """Make a folder and its parents, unless they exist."""

    @abstractmethod
    def delete(self, path: str) -> None: ...

    def lstat(self, path: str) -> Status:
        """Like `stat`, but of a symbolic link itself. A protocol that shows links implements this and `read_link`."""
        return self.stat(path)

    def read_link(self, path: str) -> str:
        raise OSError(errno.EINVAL, "not a symbolic link")

    def checksum(self, path: str, offset: int, length: int, algorithm: str) -> str:
        """Unless the server can compute it, the bytes are read back."""
        return disk.digest(algorithm, self.read_range(path, offset, length))

    def walk(self, path: str) -> Sequence[Entry]:
        return [*disk.walk(self, path)]

    def remove_abandoned_after(self, seconds: float) -> None:  # noqa: B027 - most servers cannot
        """Have the server remove what this session wrote aside, once the session is gone and nothing has changed."""

    @property
    def is_lost(self) -> bool:
        """Whether the session is known to have ended."""
        return False

    @property
    def is_in_the_way(self) -> bool:
        """Whether the session should end while it is not needed, because the server allows few."""
        return False

    def close(self) -> None:  # noqa: B027 - a local filesystem has no session
        """End the session."""

    # Batches, in which a problem with one file does not stop the others.

    def each(self, method: Callable[..., T], items: Iterable[Sequence[Any]]) -> Sequence[T | Problem]:
        """Call one of this storage's methods above with each item's arguments."""
        return disk.each(method, items)

    def read_pieces(self, pieces: Sequence[Piece]) -> Iterator[bytes]:
        """What cannot be read comes as zeros, and is reported when the piece's checksum is taken."""
        return (chunk for piece in pieces for chunk in disk.padded(self.read_range(*piece), piece[2]))

    def write_pieces(self, pieces: Sequence[Piece], data: Iterator[bytes]) -> Sequence[Problem | None]:
        return disk.write_pieces(self, pieces, data)

    def remove(self, paths: Sequence[str]) -> None:
        """Remove files as far as possible."""
        self.each(self.delete, zip(paths))

    # Whole files, for the rendezvous directory.

    def download(self, path: str, offset: int, length: int, deliver: Callable[[bytes], None]) -> None:
        for chunk in self.read_range(path, offset, length):
            deliver(chunk)

    def read_files(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        """The contents of those small files that can be read up to the given size."""
        contents = {}
        for path, size in sizes.items():
            with contextlib.suppress(OSError):
                contents[path] = b"".join(self.read_range(path, 0, size))
        return contents

    def write_files(self, files: Mapping[str, bytes]) -> dict[str, OSError]:
        """Write new small files under temporary names and rename them. Returns the failures."""
        failures = {}
        for path, content in files.items():
            try:
                self._write_small(path, content)
            except OSError as error:
                failures[path] = error
        self.remove([path + PARTIAL for path in failures])
        return failures

    def _write_small(self, path: str, content: bytes) -> None:
        self.write_range(path + PARTIAL, 0, [content])
        self.commit(path + PARTIAL, path, len(content), 0o600)


class Endpoint(Protocol):
    """One server, and the connections to it."""

    def open(self, number: int) -> Storage:
        """Start a session. Those that are open at the same time have different numbers, counted from 0."""

    def permanent_cause(self, error: LinkDown) -> str:
        """The cause of this error if trying again will not mend it, and otherwise nothing."""

    def disconnect(self) -> None:
        """Drop the connections until the next session needs one."""

    def close(self) -> None: ...


def endpoint_for(scheme: str, name: str, login: Login, sessions_per_link: int) -> Endpoint:
    endpoint: Endpoint = pkgutil.resolve_name(SCHEMES[scheme])(name, login, sessions_per_link)
    return endpoint
