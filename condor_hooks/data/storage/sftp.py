"""sftp://, which is also how the bridge reaches the rendezvous directory unless that is mounted."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import posixpath
import re
import stat
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from condor_hooks.common import disk
from condor_hooks.common.disk import PIECE, Piece, Problem, Status
from condor_hooks.common.files import PARTIAL
from condor_hooks.common.text import bytes_of
from condor_hooks.data.storage.base import Storage
from condor_hooks.ssh import LinkDown, sftp
from condor_hooks.ssh.link import FAST_CIPHER, Link
from condor_hooks.ssh.login import Login
from condor_hooks.ssh.sftp import STANDARD_BLOCK, Offset, Reply, SftpClient

_BATCH = 200  # files open at once
_CHANNEL_WINDOW = 2 << 20  # all that one of OpenSSH's channels has in flight
_NEARLY_FULL = 16 << 20
_FSYNC, _REPLACE = b"fsync@openssh.com", b"posix-rename@openssh.com"
# Errors that will not pass by themselves. A refused login is known by other means.
_PERMANENT = re.compile(
    "Host key verification failed|Name or service not known|cannot run ssh|No user exists|Bad (owner|configuration)"
    "|subsystem request failed|no SFTP server answered"
)


class SftpEndpoint:
    """An SSH server, with as many links to it as its sessions need."""

    def __init__(self, name: str, login: Login, sessions_per_link: int) -> None:
        self._name, self._login, self._sessions_per_link = name, login, sessions_per_link
        self._links: dict[int, Link] = {}

    def open(self, number: int) -> Storage:
        storage = SftpStorage(self._link(number), window=_CHANNEL_WINDOW)
        storage.durable = True
        storage.connect()  # so that a server without SFTP shows now
        return storage

    def permanent_cause(self, error: LinkDown) -> str:
        return self._login.refusal or (str(error) if _PERMANENT.search(str(error)) else "")

    def disconnect(self) -> None:
        for link in [*self._links.values()]:
            link.disconnect()

    def close(self) -> None:
        for link in [*self._links.values()]:
            link.close()

    def _link(self, session: int) -> Link:
        number = session // self._sessions_per_link
        return self._links.setdefault(number, Link(f"{self._name}.{number}", self._login, [FAST_CIPHER]))


class SftpStorage(Storage):
    """It connects at its first request, and again at the first one after a LinkDown."""

    durable = False  # whether what is written is flushed to the server's disk

    def __init__(self, link: Link, root: str = "", window: int = 8 << 20) -> None:
        """Paths are relative to `root`. At most `window` bytes of a file are in flight."""
        self._link, self._root, self._window = link, root, window
        self._client: SftpClient | None = None

    def connect(self) -> SftpClient:
        if self._client is None or self._client.channel.is_closed:
            self._client = SftpClient(self._link)
        return self._client

    @property
    def is_lost(self) -> bool:
        return self._client is not None and self._client.channel.is_lost

    @property
    def is_in_the_way(self) -> bool:
        return self._link.is_crowded

    def close(self) -> None:
        if self._client is not None:
            self._client.channel.close()

    def stat(self, path: str) -> Status:
        status: Status = self._call(sftp.STAT, self._path(path))
        return status

    def lstat(self, path: str) -> Status:
        status: Status = self._call(sftp.LSTAT, self._path(path))
        return status

    def read_link(self, path: str) -> str:
        target: str = self._call(sftp.READLINK, self._path(path))[0][0]
        return target

    def list(self, folder: str, limit: int) -> dict[str, int]:
        sizes: dict[str, int] = {}
        with self._opened(self._ask(sftp.OPENDIR, self._path(folder))) as handle:
            # The second request usually meets the end, and so saves a round trip.
            asked = collections.deque(self._ask(sftp.READDIR, handle) for _ in range(2))
            while len(sizes) < limit and (entries := self._result(asked.popleft())) is not None:
                if not asked or (len(asked) < 2 and sizes):
                    asked.extend(self._ask(sftp.READDIR, handle) for _ in range(4))
                sizes.update((name, status.size if stat.S_ISREG(status.mode) else -1) for name, status in entries)
        return {name: size for name, size in sizes.items() if name not in (".", "..")}

    def read_range(self, path: str, offset: int, length: int) -> Iterator[bytes]:
        client, end, asked_to = self.connect(), offset + length, offset
        in_flight: collections.deque[tuple[Reply, int]] = collections.deque()
        with self._opened(self._open(path, sftp.FOR_READING)) as handle:
            while offset < end:
                while asked_to < end and asked_to - offset < self._window:
                    size = min(client.block, end - asked_to)
                    in_flight.append((self._ask(sftp.READ, handle, Offset(asked_to), size), size))
                    asked_to += size
                reply, size = in_flight.popleft()
                data = (self._result(reply) or b"")[:size]
                if not data:
                    raise OSError(errno.ENODATA, "the file ends early")
                yield data
                offset += len(data)
                if len(data) < size:  # an older server sends at most 64 KiB at once
                    client.block, asked_to = max(len(data), STANDARD_BLOCK), offset
                    in_flight.clear()

    def write_range(
        self, path: str, offset: int, chunks: Iterable[bytes], confirmed: Callable[[int], None] | None = None
    ) -> None:
        in_flight: collections.deque[tuple[Reply, int]] = collections.deque()

        def confirm(leaving: int) -> None:
            while len(in_flight) > leaving:
                reply, end = in_flight.popleft()
                self._result(reply)
                if confirmed:
                    confirmed(end)

        with self._explaining(path):
            with self._opened(self._open(path, sftp.FOR_WRITING)) as handle:
                for chunk in chunks:
                    in_flight.extend(self._send_blocks(handle, offset, chunk))
                    offset += len(chunk)
                    confirm(self._window // self.connect().block)
                if self.durable and _FSYNC in self.connect().extensions:  # here it costs no round trip
                    in_flight.append((self._ask(sftp.EXTENDED, _FSYNC, handle), offset))
            confirm(0)

    def commit(self, temporary: str, final: str, size: int, mode: int, replace: bool = True) -> None:
        names = self._path(temporary), self._path(final)
        if self.stat(temporary).size != size:
            raise OSError(errno.EIO, "the copy has the wrong size")
        self._ask(sftp.SETSTAT, names[0], sftp.PERMISSIONS, mode)  # some storage has no modes
        if replace:
            with contextlib.suppress(OSError):  # without that extension, a file cannot be replaced in one step
                self._call(sftp.EXTENDED, _REPLACE, *names)
                return
        self._call(sftp.RENAME, *names)  # which fails if the name is taken

    def make_folder(self, path: str) -> None:
        try:
            self.stat(path or ".")
        except FileNotFoundError:
            if path.strip("/"):
                self.make_folder(posixpath.dirname(path))
            try:
                with self._explaining(path):
                    self._call(sftp.MKDIR, self._path(path), 0)
            except OSError as error:  # another session may have made it
                try:
                    self.stat(path)
                except OSError:
                    raise error from None

    def delete(self, path: str) -> None:
        self._call(sftp.REMOVE, self._path(path))

    def each(self, method: Callable[..., Any], items: Iterable[Sequence[Any]]) -> Sequence[Any]:
        """A batch does only what goes well. Any other item is done alone, which gives its error."""
        items = [*items]
        batched: dict[Any, Callable[..., Any]] = {self.checksum: self._checksums, self.commit: self._commits}
        if method in batched and 1 < len(items) == len({item[:2] for item in map(tuple, items)}):
            found: dict[int, Any] = batched[method](items)
            alone = iter(super().each(method, [item for number, item in enumerate(items) if number not in found]))
            return [found[number] if number in found else next(alone) for number in range(len(items))]
        if method != self.lstat:
            return super().each(method, items)
        results: list[Any] = []  # Each transfer asks about every step of its paths, so these share a round trip.
        for batch in _batches([path for (path,) in items]):
            results += super().each(self._result, [(self._ask(sftp.LSTAT, self._path(path)),) for path in batch])
        return results

    def read_pieces(self, pieces: Sequence[Piece]) -> Iterator[bytes]:
        contents = self._read_small(pieces) if len(pieces) > 1 else {}
        for number, piece in enumerate(pieces):
            yield from filter(None, contents.pop(number)) if number in contents else super().read_pieces([piece])

    def write_pieces(self, pieces: Sequence[Piece], data: Iterator[bytes]) -> Sequence[Problem | None]:
        """Several pieces share their round trips."""
        if len(pieces) < 2:
            return super().write_pieces(pieces, data)
        folders = sorted({posixpath.dirname(path) for path, _, _ in pieces} - {""})
        problems = dict(zip(folders, super().each(self.make_folder, zip(folders))))
        asked = [[self._open(path, sftp.FOR_WRITING)] for path, _, _ in pieces]
        for replies, (_, offset, length) in zip(asked, pieces):
            handle = super().each(self._result, [replies])[0]
            for chunk in disk.exactly(lambda _: next(data), length):
                if not isinstance(handle, Problem):
                    replies += [reply for reply, _ in self._send_blocks(handle, offset, chunk)]
                offset += len(chunk)
            if not isinstance(handle, Problem):
                if self.durable and _FSYNC in self.connect().extensions:
                    replies.append(self._ask(sftp.EXTENDED, _FSYNC, handle))
                self._ask(sftp.CLOSE, handle)

        def confirm(path: str, replies: Sequence[Reply]) -> None:
            with self._explaining(path):
                for reply in replies:
                    self._result(reply)

        failures = super().each(confirm, [(piece[0], replies) for piece, replies in zip(pieces, asked)])
        return [problems.get(posixpath.dirname(piece[0])) or failure for piece, failure in zip(pieces, failures)]

    def remove(self, paths: Sequence[str]) -> None:
        for batch in _batches(paths):
            for reply in [self._ask(sftp.REMOVE, self._path(path)) for path in batch]:
                self.connect().wait(reply)

    def download(self, path: str, offset: int, length: int, deliver: Callable[[bytes], None]) -> None:
        if not stat.S_ISREG(self.lstat(path).mode):  # opening a pipe would hang the server
            raise OSError(errno.EINVAL, "not a plain file")
        super().download(path, offset, length, deliver)

    def read_files(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        contents = {}
        for batch in _batches([*sizes]):
            asked = {}
            for path, opening in [(path, self._open(path, sftp.FOR_READING)) for path in batch]:
                with contextlib.suppress(OSError), self._opened(opening) as handle:
                    offsets = range(0, sizes[path], STANDARD_BLOCK)
                    asked[path] = [self._ask(sftp.READ, handle, Offset(at), STANDARD_BLOCK) for at in offsets]
                    if len(offsets) > 4:  # keep the requests in flight few enough for the socket's buffer
                        self.connect().wait(asked[path][-1])
            for path, replies in asked.items():
                with contextlib.suppress(OSError):
                    contents[path] = b"".join(self._result(reply) or b"" for reply in replies)
        return contents

    def write_files(self, files: Mapping[str, bytes]) -> dict[str, OSError]:
        failures = {}
        for batch in _batches([*files]):
            asked = {path: [self._open(path + PARTIAL, sftp.FOR_WRITING | sftp.TRUNCATE)] for path in batch}
            for path, replies in asked.items():
                with contextlib.suppress(OSError):  # it is raised again below
                    handle = self._result(replies[0])
                    replies += [reply for reply, _ in self._send_blocks(handle, 0, files[path])]
                    replies.append(self._ask(sftp.CLOSE, handle))
                    # Renaming before the writes are confirmed saves a round trip. The reader has the checksum.
                    replies.append(self._ask(sftp.RENAME, self._path(path + PARTIAL), self._path(path)))
            for path, replies in asked.items():
                try:
                    for reply in replies:
                        self._result(reply)
                except OSError as error:
                    failures[path] = error
        self.remove([path + ending for path in failures for ending in ("", PARTIAL)])
        return failures

    def _read_small(self, pieces: Sequence[Piece]) -> dict[int, Sequence[bytes]]:
        """By their numbers, the blocks of those pieces that could be read whole in one go."""
        block, small, room = self.connect().block, {}, PIECE
        for number, piece in enumerate(pieces[:_BATCH]):
            if piece[2] <= min(room, self._window):
                small[number], room = self._open(piece[0], sftp.FOR_READING), room - piece[2]
        asked, contents = {}, dict[int, Sequence[bytes]]()
        for number, opening in small.items():
            _, offset, length = pieces[number]
            ranges = [(at, min(block, offset + length - at)) for at in range(offset, offset + length, block)]
            with contextlib.suppress(OSError), self._opened(opening) as handle:
                asked[number] = [(self._ask(sftp.READ, handle, Offset(at), size), size) for at, size in ranges]
        for number, replies in asked.items():
            with contextlib.suppress(OSError):
                blocks = [self._result(reply) or b"" for reply, _ in replies]
                if [*map(len, blocks)] == [size for _, size in replies]:
                    contents[number] = blocks
        return contents

    def _checksums(self, items: Sequence[Sequence[Any]]) -> dict[int, str]:
        contents = self._read_small([(path, offset, length) for path, offset, length, _ in items])
        return {number: disk.digest(items[number][3], blocks) for number, blocks in contents.items()}

    def _commits(self, items: Sequence[Sequence[Any]]) -> dict[int, None]:
        asked, renamed = [self._ask(sftp.STAT, self._path(item[0])) for item in items[:_BATCH]], {}
        for number, status in enumerate(super().each(self._result, zip(asked))):
            temporary, final, size, mode, *more = items[number]
            if isinstance(status, Status) and status.size == size:
                names = self._path(temporary), self._path(final)
                self._ask(sftp.SETSTAT, names[0], sftp.PERMISSIONS, mode)
                renamed[number] = (
                    self._ask(sftp.EXTENDED, _REPLACE, *names) if all(more) else self._ask(sftp.RENAME, *names)
                )
        results = super().each(self._result, zip(renamed.values()))
        return {number: None for number, result in zip(renamed, results) if result is None}

    def _path(self, path: str) -> bytes:
        return bytes_of(posixpath.join(self._root, path))

    def _ask(self, kind: int, *fields: bytes | int) -> Reply:
        self.operations += 1
        return self.connect().ask(kind, *fields)

    def _result(self, reply: Reply) -> Any:
        return self.connect().result(reply)

    def _call(self, kind: int, *fields: bytes | int) -> Any:
        return self._result(self._ask(kind, *fields))

    def _open(self, path: str, flags: int) -> Reply:
        return self._ask(sftp.OPEN, self._path(path), flags, sftp.PERMISSIONS, 0o600)

    @contextlib.contextmanager
    def _opened(self, opening: Reply) -> Iterator[bytes]:
        """Yields the handle, and then closes it without waiting for the answer."""
        channel, handle = self.connect().channel, self._result(opening)
        try:
            yield handle
        finally:
            if not channel.is_closed:
                self._ask(sftp.CLOSE, handle)

    def _send_blocks(self, handle: bytes, offset: int, data: bytes) -> Iterator[tuple[Reply, int]]:
        """Yields each block's reply, and the offset at which the block ends."""
        size = self.connect().block
        for start in range(0, len(data), size):
            block = data[start : start + size]
            yield self._ask(sftp.WRITE, handle, Offset(offset + start), block), offset + start + len(block)

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        """This version of SFTP has the same code for a full disk as for most other errors, so ask for the room."""
        try:
            yield
        except OSError as error:
            if error.errno:
                raise
            free = _NEARLY_FULL
            with contextlib.suppress(OSError):
                answer = self._call(sftp.EXTENDED, b"statvfs@openssh.com", self._path(posixpath.dirname(path) or "."))
                _, block, _, _, available = struct.unpack_from(">5Q", answer)
                free = block * available
            if free < _NEARLY_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
            raise OSError(f"the server says {str(error)!r}, as it does when a quota is used up") from None


def _batches(paths: Sequence[str]) -> Iterator[Sequence[str]]:
    return (paths[start : start + _BATCH] for start in range(0, len(paths), _BATCH))
