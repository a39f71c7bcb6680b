"""Sandboxes as tar streams: a manifest, then plain files and folders, and nothing else.

A stream can be produced again from any offset, so a transfer resumes without a copy on disk.
"""

import errno
import os
import stat
import zlib
from typing import Callable, Iterable, Iterator, List, NamedTuple, Optional, Set, Tuple, Union

from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.protocol import tar_headers
from condor_hooks.protocol.messages import Blob
from condor_hooks.protocol.tar_headers import BLOCK, FILE, FOLDER, LONG_NAME, Header, padded

CHUNK = 1 << 20
MANIFEST = ".condor_hooks"
MAX_MANIFEST = 16 << 20
MAX_NAME = 2048
MAX_DEPTH = 100
_UNREACHABLE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG)
_NO_NAMES = frozenset(("", ".", ".."))


class Member(NamedTuple):
    name: str
    mode: int
    size: int
    source: Union[bytes, str, None]  # The content, a file's path, or None for a folder.


def walk(
    root: str, name: str, locate: Callable[[str], str] = str, folder_links: Optional[List[str]] = None
) -> Iterator[Member]:
    """A file, or a folder and all in it, as HTCondor sees them.

    A link to a file stands for that file, and what cannot be examined in a folder is passed over. A link to a folder
    is added to `folder_links`, or else refused. `locate` says where a path below the root leads, for a caller to whom
    links mean something else than to the kernel.
    """

    def members(name: str, path: str, status: os.stat_result) -> Iterator[Member]:
        if stat.S_ISREG(status.st_mode):
            yield Member(name, status.st_mode & 0o777, status.st_size, path)
        elif stat.S_ISDIR(status.st_mode):
            yield Member(name, status.st_mode & 0o777, 0, None)
            for child in sorted(os.listdir(path)) if os.access(path, os.R_OK) else ():
                inner = os.path.join(name, child)
                check_name(inner)
                try:
                    located = locate(os.path.join(root, inner))
                    found = os.stat(located)
                except OSError as error:
                    if error.errno not in _UNREACHABLE:
                        raise
                    continue
                if not (stat.S_ISDIR(found.st_mode) and os.path.islink(os.path.join(path, child))):
                    yield from members(inner, located, found)
                elif folder_links is None:
                    raise Refused("%a is a link to a folder, which HTCondor does not transfer" % inner)
                else:
                    folder_links.append(inner)

    top = locate(os.path.join(root, name))
    yield from members(name, top, os.stat(top))


def check_name(name: str) -> None:
    parts = name.split("/")
    if not _NO_NAMES.isdisjoint(parts) or "\0" in name:
        raise Refused("the name %a leaves the sandbox" % name[:100])
    try:
        encoded = os.fsencode(name)
    except UnicodeError:
        raise Refused("the name %a stands for no bytes" % name[:100]) from None
    is_long = len(encoded) > 255 and (len(encoded) > MAX_NAME or max(map(len, encoded.split(b"/"))) > 255)
    if is_long or len(parts) > MAX_DEPTH:
        raise Refused("the name %a is too long or too deep" % name[:100])


class Archive:
    def __init__(self, manifest: bytes, members: Iterable[Member]) -> None:
        self._members = [Member(MANIFEST, 0o600, len(manifest), manifest), *members]
        self._headers = [_header(member) for member in self._members]
        self.size = sum(len(h) + padded(m.size) for h, m in zip(self._headers, self._members)) + 2 * BLOCK
        self._summed = self._crc32 = 0

    @property
    def blob(self) -> Blob:
        """It is known once every byte has been produced."""
        assert self._summed == self.size
        return Blob(self.size, self._crc32)

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        """The stream from an offset that an earlier call has reached."""
        assert offset <= self._summed
        gathered: List[bytes] = []
        length = 0
        for piece in self._pieces(offset):
            offset += len(piece)
            if offset > self._summed:
                self._crc32 = zlib.crc32(memoryview(piece)[self._summed - offset :], self._crc32)
                self._summed = offset
            gathered.append(piece)
            length += len(piece)
            if length >= CHUNK or offset == self.size:
                yield b"".join(gathered)
                gathered, length = [], 0

    def _pieces(self, skip: int) -> Iterator[bytes]:
        for size, source in self._parts():
            if skip >= size:
                skip -= size
                continue
            if isinstance(source, bytes):
                yield source[skip:]
            else:
                yield from _read(source, skip, size)
            skip = 0

    def _parts(self) -> Iterator[Tuple[int, Union[bytes, str]]]:
        for header, member in zip(self._headers, self._members):
            yield len(header), header
            if member.source is not None:
                yield member.size, member.source
                yield -member.size % BLOCK, bytes(-member.size % BLOCK)
        yield 2 * BLOCK, bytes(2 * BLOCK)


def extract(read: Callable[[int], bytes], blob: Blob, folder: str, max_files: int) -> bytes:
    """Unpack an untrusted stream into an empty folder, and return its manifest.

    No more is written than `blob.size`. After an exception, the folder's content is not to be used.
    """
    stream = _Stream(read, blob)
    try:
        manifest = _extract(stream, folder, max_files)
    except Damaged:
        raise
    except Refused:
        # The sender is to blame only if the stream has arrived as it was sent.
        stream.verify()
        raise
    stream.verify()
    return manifest


class _Stream:
    """It reads in chunks, since each read may cost the caller as much as a small file."""

    def __init__(self, read: Callable[[int], bytes], blob: Blob) -> None:
        self._read, self._blob = read, blob
        self._left = self._unread = blob.size
        self._chunk, self._used = b"", 0
        self._crc32 = 0

    def pieces(self, size: int) -> Iterator[bytes]:
        if size > self._left:
            raise Refused("a member is larger than the archive")
        while size:
            if self._used == len(self._chunk):
                self._fill()
            piece = self._chunk[self._used : self._used + size]
            self._used += len(piece)
            self._left -= len(piece)
            size -= len(piece)
            yield piece

    def take(self, size: int) -> bytes:
        return b"".join(self.pieces(padded(size)))[:size]

    def verify(self) -> None:
        while self._unread:
            self._fill()
        if self._crc32 != self._blob.crc32:
            raise Damaged("the archive fails its checksum")

    def _fill(self) -> None:
        self._chunk, self._used = self._read(min(self._unread, CHUNK)), 0
        if not self._chunk:
            raise Damaged("the archive ends %d bytes early" % self._unread)
        self._crc32 = zlib.crc32(self._chunk, self._crc32)
        self._unread -= len(self._chunk)


def _extract(stream: _Stream, folder: str, max_files: int) -> bytes:
    members = _headers(stream)
    first = next(members, None)
    if first is None or first.name != MANIFEST or first.kind != FILE or first.size > MAX_MANIFEST:
        raise Refused("the archive does not begin with a manifest")
    manifest = stream.take(first.size)
    names: Set[str] = set()
    folders = {""}
    for member in members:
        check_name(member.name)
        if member.name in names or member.name.rpartition("/")[0] not in folders:
            raise Refused("%a is in the archive twice, or before its folder" % member.name[:100])
        if len(names) == max_files:
            raise Refused("the archive has more than %d files" % max_files)
        names.add(member.name)
        path = os.path.join(folder, member.name)
        if member.kind == FOLDER:
            os.mkdir(path)
            os.chmod(path, member.mode & 0o777 | 0o700)
            folders.add(member.name)
        else:
            _create(path, stream.pieces(member.size), member.mode & 0o777)
            for _ in stream.pieces(-member.size % BLOCK):
                pass
    return manifest


def _create(path: str, pieces: Iterable[bytes], mode: int) -> None:
    """A file object would make five more system calls."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        for piece in pieces:
            while piece:
                piece = piece[os.write(descriptor, piece) :]
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)


def _headers(stream: _Stream) -> Iterator[Header]:
    while True:
        member = tar_headers.decode(stream.take(BLOCK))
        if member is not None and member.kind == LONG_NAME and member.size <= 4 * MAX_NAME:
            name = stream.take(member.size)
            member = tar_headers.decode(stream.take(BLOCK), name)
        if member is None:
            return
        if member.kind not in (FILE, FOLDER):
            raise Refused("%a is a link, a device or another special file" % member.name[:100])
        yield member


def _header(member: Member) -> bytes:
    return tar_headers.encode(Header(member.name, FOLDER if member.source is None else FILE, member.mode, member.size))


def _read(path: str, offset: int, size: int) -> Iterator[bytes]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while offset < size:
            piece = os.pread(descriptor, min(CHUNK, size - offset), offset)
            if not piece:
                raise Damaged("%a shrank while it was read" % path)
            offset += len(piece)
            yield piece
    finally:
        os.close(descriptor)
