"""One end of a copy, on a filesystem. The plugin uses it for the sandbox, and sends it to a server that has Python.

The agent has it too. So it keeps to the standard library of Python 3.6, and imports nothing of ours.
Paths are UTF-8 with surrogate escapes. A call takes many items, so that it costs one round trip, and returns
a result for each.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import socket
import stat
import sys
import zlib
from typing import Any, BinaryIO, Callable, Dict, Iterable, Iterator, List, NamedTuple, Sequence, Tuple, Union

CHUNK = 252 << 10  # stays in the processor's cache, and is one of OpenSSH's SFTP blocks
PIECE = 16 << 20  # what has a checksum of its own, and is sent again after a loss
GREETING = b"condor-hooks disk 1\n"
FOLDER = -1  # in place of a size
_MAX_DEPTH = 100
_SET_PIPE_SIZE = 1031  # on Linux

Piece = Tuple[str, int, int]  # a path, an offset and a length
Entry = Tuple[str, int, int, int]  # a path relative to the one asked for, a size, a mode and a time of change
Ending = Tuple[str, str, int, int]  # a temporary path, the final one, a size and a mode


class Fault(NamedTuple):
    errno: int
    text: str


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


def padded(chunks: Iterator[bytes], length: int) -> Iterator[bytes]:
    """Exactly that many bytes. What cannot be read is zeros here, and a fault when its digest is asked for."""
    with contextlib.suppress(OSError):
        for chunk in chunks:
            length -= len(chunk)
            yield chunk
    for done in range(0, length, CHUNK):
        yield bytes(min(CHUNK, length - done))


def take(data: Iterator[bytes], length: int) -> Iterator[bytes]:
    """One piece from a stream in which no chunk spans two."""
    while length > 0:
        chunk = next(data)
        length -= len(chunk)
        yield chunk


def each(action: Callable[..., Any], items: Iterable[Sequence[Any]]) -> List[Any]:
    results = []
    for item in items:
        try:
            results.append(action(*item))
        except OSError as error:
            results.append(Fault(error.errno or 0, error.strerror or str(error)))
    return results


class Reading(Iterator[bytes]):
    """The bytes of some pieces, to iterate over or to have the kernel send."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._chunks = (chunk for piece in pieces for chunk in padded(_chunks(*piece), piece[2]))

    def __next__(self) -> bytes:
        return next(self._chunks)

    def send(self, connection: socket.socket) -> None:
        for path, offset, length in self._pieces:
            try:
                file = open(_native(path), "rb", buffering=0)  # noqa: SIM115
            except OSError:
                sent = 0
            else:
                with file:
                    sent = connection.sendfile(file, offset, length) if length else 0
            for zeros in padded(iter(()), length - sent):
                connection.sendall(zeros)


class Disk:
    def survey(self, paths: Sequence[str]) -> List[Union[List[Entry], Fault]]:
        """Each file, or each folder with all that is in it. Links are followed."""
        return each(lambda path: list(walk(self, path)), zip(paths))

    def read(self, pieces: Sequence[Piece]) -> Iterator[bytes]:
        return Reading(pieces)

    def write(self, pieces: Sequence[Piece], data: Iterator[bytes]) -> List[Union[Fault, None]]:
        def write(path: str, offset: int, length: int) -> None:
            chunks = take(data, length)
            try:
                os.makedirs(os.path.dirname(_native(path)) or b".", exist_ok=True)
                with open(os.open(_native(path), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as target:
                    target.seek(offset)
                    target.writelines(chunks)
            finally:
                for _ in chunks:  # to reach the next piece
                    pass

        return each(write, pieces)

    def digests(self, pieces: Sequence[Piece], algorithm: str) -> List[Union[str, Fault]]:
        return each(lambda *piece: digest(algorithm, _chunks(*piece)), pieces)

    def finish(self, endings: Sequence[Ending], durable: bool = False) -> List[Union[Fault, None]]:
        """Give each file its mode and its name, or make the folder."""

        def finish(temporary: str, final: str, size: int, mode: int) -> None:
            if size == FOLDER:
                os.makedirs(_native(final), exist_ok=True)
                return
            with open(_native(temporary), "r+b") as file:
                if os.fstat(file.fileno()).st_size != size:
                    raise OSError(errno.EIO, "the copy has the wrong size")
                if durable:
                    os.fsync(file.fileno())
                with contextlib.suppress(OSError):  # some storage has no modes
                    os.fchmod(file.fileno(), mode)
            os.rename(_native(temporary), _native(final))

        return each(finish, endings)

    def remove(self, paths: Sequence[str]) -> List[Union[Fault, None]]:
        return each(lambda path: os.unlink(_native(path)), zip(paths))

    def close(self) -> None:
        """A filesystem has no session."""


def _native(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def walk(disk: Disk, path: str, name: str = "", depth: int = 0) -> Iterator[Entry]:
    try:
        status = os.stat(_native(path))
        if depth > _MAX_DEPTH or not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
            raise OSError(errno.EINVAL, "neither a plain file nor a folder of at most %d levels" % _MAX_DEPTH)
        os.close(os.open(_native(path), os.O_RDONLY))
        names = sorted(os.listdir(_native(path))) if stat.S_ISDIR(status.st_mode) else None
    except OSError as error:
        raise OSError(error.errno, "%s: %s" % (name, error.strerror) if name else error.strerror) from None
    yield name, status.st_size if names is None else FOLDER, status.st_mode & 0o777, status.st_mtime_ns
    for inner in names or ():
        text = inner.decode("utf-8", "surrogateescape")
        yield from walk(disk, os.path.join(path, text), os.path.join(name, text), depth + 1)


def _chunks(path: str, offset: int, length: int) -> Iterator[bytes]:
    with open(_native(path), "rb", buffering=0) as source:
        source.seek(offset)
        yield from exactly(source.read, length)


def exactly(read: Callable[[int], Any], length: int) -> Iterator[bytes]:
    while length > 0:
        chunk = read(min(length, CHUNK))
        if not chunk:
            raise OSError(errno.ENODATA, "the file ends early")
        length -= len(chunk)
        yield chunk


def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    """A request is a line of JSON, and so is its answer. The pieces' bytes follow a write, and answer a read."""
    disk = Disk()
    requests.readline()
    replies.write(GREETING)
    replies.flush()
    for line in requests:
        verb, items, *more = json.loads(line.decode("ascii"))
        if verb == "read":
            replies.writelines(disk.read(items))
        else:
            if verb == "write":
                more = [(chunk for _, _, length in items for chunk in exactly(requests.read, length))]
            results: List[Dict[str, Any]] = [
                {"fault" if isinstance(one, Fault) else "value": one} for one in getattr(disk, verb)(items, *more)
            ]
            replies.write(json.dumps(results).encode("ascii") + b"\n")
        replies.flush()


if __name__ == "__main__":
    for pipe in (0, 1):
        with contextlib.suppress(OSError):  # with 64 KiB, sshd and this program wake each other 16,000 times a GiB
            fcntl.fcntl(pipe, _SET_PIPE_SIZE, 1 << 20)
    serve(sys.stdin.buffer, sys.stdout.buffer)
