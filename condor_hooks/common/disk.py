"""Files on a local filesystem, and the pieces and checksums in which they are copied.

This file is also a program, which is sent to a storage server that has Python and runs there (see `serve`).
It therefore imports nothing of ours. Paths are UTF-8 text with surrogate escapes.
"""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import json
import os
import re
import stat
import sys
import time
import zlib
from typing import Any, BinaryIO, Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

CHUNK = 252 << 10  # stays in the processor's cache, and fits one of OpenSSH's SFTP blocks
PIECE = 16 << 20  # has a checksum of its own, and is sent again after a loss
GREETING = b"condor-hooks disk 1\n"
FOLDER = -1  # in place of a size
MAX_DEPTH = 100
SECOND = 10 ** 9  # fmt: skip
_SET_PIPE_SIZE = 1031  # F_SETPIPE_SZ on Linux

Piece = Tuple[str, int, int]  # a path, an offset and a length
Entry = Tuple[str, int, int, int]  # a path relative to the one asked for, a size, permissions and a time of change


class Status(NamedTuple):
    mode: int  # as in st_mode, with the type of file
    size: int
    changed: int  # in nanoseconds, though some servers know only whole seconds


class Problem(NamedTuple):
    """The OSError of one item in a batch."""

    errno: int
    text: str


def is_temporary(name: str) -> bool:
    """Whether this is the name of a file that a copy is still writing, or has left behind."""
    return re.fullmatch(r"\.condor-hooks-[0-9a-f]{16,24}\.partial", name) is not None


def digest(algorithm: str, chunks: Iterable[bytes]) -> str:
    if algorithm == "adler32":
        value = 1
        for chunk in chunks:
            value = zlib.adler32(chunk, value)
        return "%08x" % value
    state = hashlib.new(algorithm)
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()


def fingerprint(digests: Iterable[str]) -> str:
    """One checksum for the pieces of a file, or for the files of a folder."""
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]


def exactly(read: Callable[[int], Any], length: int) -> Iterator[bytes]:
    while length > 0:
        chunk = read(min(length, CHUNK))
        if not chunk:
            raise OSError(errno.ENODATA, "the file ends early")
        length -= len(chunk)
        yield chunk


def padded(chunks: Iterable[bytes], length: int) -> Iterator[bytes]:
    """Exactly that many bytes. What cannot be read becomes zeros, and the piece's checksum reports the error."""
    with contextlib.suppress(OSError):
        for chunk in chunks:
            length -= len(chunk)
            yield chunk
    for done in range(0, length, CHUNK):
        yield bytes(min(CHUNK, length - done))


def each(action: Callable[..., Any], items: Iterable[Sequence[Any]]) -> List[Any]:
    """Call the action with each item's arguments, and return its result or its Problem for each."""
    results = []
    for item in items:
        try:
            results.append(action(*item))
        except OSError as error:
            results.append(Problem(error.errno or 0, error.strerror or str(error)))
    return results


def walk(storage: Any, path: str, name: str = "", depth: int = 0) -> Iterator[Entry]:
    """A file, or a folder and all that is in it, on a Disk or any other storage. Each file must be readable."""
    try:
        mode, size, changed = storage.stat(path)
        if depth > MAX_DEPTH or not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            raise OSError(errno.EINVAL, "neither a plain file nor a folder of at most %d levels" % MAX_DEPTH)
        if stat.S_ISDIR(mode):
            size, children = FOLDER, sorted(itertools.filterfalse(is_temporary, storage.list(path, sys.maxsize)))
        else:
            children = []
            next(storage.read_range(path, 0, 0), None)
    except OSError as error:
        raise OSError(error.errno, ": ".join(filter(None, (name, error.strerror or str(error))))) from None
    yield name, size, mode & 0o777, changed
    for child in children:
        yield from walk(storage, os.path.join(path, child), os.path.join(name, child), depth + 1)


def write_pieces(storage: Any, pieces: Sequence[Piece], data: Iterator[bytes]) -> List[Optional[Problem]]:
    """Write pieces, and make their folders. No chunk of `data` may span two pieces."""
    folders = {""}

    def write(path: str, offset: int, length: int) -> None:
        chunks, folder = exactly(lambda _: next(data), length), os.path.dirname(path)
        try:
            if folder not in folders:
                storage.make_folder(folder)
                folders.add(folder)
            storage.write_range(path, offset, chunks)
        except OSError:
            for _ in chunks:  # to reach the next piece
                pass
            raise

    return each(write, pieces)


def listing(entries: Iterable["os.DirEntry[Any]"], limit: int) -> Dict[str, int]:
    sizes = {}
    for entry in itertools.islice(entries, limit):
        with contextlib.suppress(FileNotFoundError):
            status = entry.stat(follow_symlinks=False)
            name = os.fsencode(entry.name).decode("utf-8", "surrogateescape")
            sizes[name] = status.st_size if stat.S_ISREG(status.st_mode) else -1
    return sizes


class Disk:
    """The operations on one file that data/storage/base.py describes. Links are followed."""

    durable = False  # whether a file is flushed to the disk before it gets its name

    def stat(self, path: str) -> Status:
        status = os.stat(_native(path))
        return Status(status.st_mode, status.st_size, status.st_mtime_ns)

    def lstat(self, path: str) -> Status:
        status = os.lstat(_native(path))
        return Status(status.st_mode, status.st_size, status.st_mtime_ns)

    def read_link(self, path: str) -> str:
        return os.readlink(_native(path)).decode("utf-8", "surrogateescape")

    def list(self, folder: str, limit: int) -> Dict[str, int]:
        with os.scandir(_native(folder)) as entries:
            return listing(entries, limit)

    def read_range(self, path: str, offset: int, length: int) -> Iterator[bytes]:
        with self._open(path, os.O_RDONLY) as source:
            source.seek(offset)
            yield from exactly(source.read, length)

    def write_range(
        self, path: str, offset: int, chunks: Iterable[bytes], confirmed: Optional[Callable[[int], None]] = None
    ) -> None:
        with self._open(path, os.O_WRONLY | os.O_CREAT) as target:
            target.seek(offset)
            for number, chunk in enumerate(chunks, 1):
                target.write(chunk)
                offset += len(chunk)
                if confirmed and number % 8 == 0:  # a network filesystem reports a failed write only at a flush
                    target.flush()
                    os.fsync(target.fileno())
                    confirmed(offset)
        if confirmed:
            confirmed(offset)

    def checksum(self, path: str, offset: int, length: int, algorithm: str) -> str:
        return digest(algorithm, self.read_range(path, offset, length))

    def commit(self, temporary: str, final: str, size: int, mode: int, replace: bool = True) -> None:
        with self._open(temporary, os.O_WRONLY) as file:
            if os.fstat(file.fileno()).st_size != size:
                raise OSError(errno.EIO, "the copy has the wrong size")
            if self.durable:
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # some storage has no modes
                os.fchmod(file.fileno(), mode)
        (self._rename if replace else self._rename_to_new_name)(temporary, final)

    def make_folder(self, path: str) -> None:
        os.makedirs(_native(path), exist_ok=True)

    def delete(self, path: str) -> None:
        os.unlink(_native(path))

    def walk(self, path: str) -> List[Entry]:
        return list(walk(self, path))

    def _rename(self, old: str, new: str) -> None:
        os.rename(_native(old), _native(new))

    def _rename_to_new_name(self, old: str, new: str) -> None:
        try:
            os.link(_native(old), _native(new))
        except OSError:  # The name is taken, or the filesystem has no hard links.
            if os.path.lexists(_native(new)):
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
            self._rename(old, new)
        else:
            self.delete(old)

    @contextlib.contextmanager
    def _open(self, path: str, flags: int) -> Iterator[BinaryIO]:
        flags |= os.O_NOFOLLOW if flags & os.O_WRONLY else 0  # Only temporary files are written.
        with open(os.open(_native(path), flags, 0o600), "wb" if flags & os.O_WRONLY else "rb") as file:
            yield file


def _native(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    """Answer batches. A request is a line of JSON with a method of Disk and the arguments for each item.

    The answer is a line of JSON too. The pieces' bytes follow a request to write, and answer a request to read.
    The request to expire has no answer. It gives the seconds after which abandoned temporary files are removed.
    """
    disk = Disk()
    disk.durable = True
    requests.readline()
    replies.write(GREETING)
    replies.flush()
    written: Set[str] = set()
    expiry = 0.0
    try:
        for line in requests:
            verb, items = json.loads(line.decode("ascii"))
            if verb == "expire":
                (expiry,) = items
            elif verb == "read":
                replies.writelines(chunk for piece in items for chunk in padded(disk.read_range(*piece), piece[2]))
            else:
                written.update(piece[0] for piece in items if expiry and verb == "write")
                data = (chunk for _, _, length in items for chunk in exactly(requests.read, length))
                results = write_pieces(disk, items, data) if verb == "write" else each(getattr(disk, verb), items)
                answer = [{"problem" if isinstance(result, Problem) else "value": result} for result in results]
                replies.write(json.dumps(answer).encode("ascii") + b"\n")
            replies.flush()
    finally:
        _remove_abandoned(disk, sorted(written), expiry)


def _remove_abandoned(disk: Disk, paths: Sequence[str], seconds: float) -> None:
    """A sender that has lost its link comes back for its temporary files, and one that was killed does not."""

    def look() -> Dict[str, Status]:
        return {path: found for path, found in zip(paths, each(disk.lstat, zip(paths))) if isinstance(found, Status)}

    left, since = look(), time.monotonic()
    if not left or os.fork():
        return
    os.setsid()
    os.closerange(0, 3)  # so that the session ends
    while left and time.monotonic() < since + seconds:
        time.sleep(min(seconds / 4, 1 + len(left) / 10))
        before, left = left, look()
        since = since if left == before else time.monotonic()
    each(disk.delete, zip(left))
    os._exit(0)


if __name__ == "__main__":
    for pipe in (0, 1):
        with contextlib.suppress(OSError):  # with 64 KiB, sshd and this program wake each other 16,000 times a GiB
            fcntl.fcntl(pipe, _SET_PIPE_SIZE, 1 << 20)
    serve(sys.stdin.buffer, sys.stdout.buffer)
