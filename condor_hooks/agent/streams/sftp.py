"""An SFTP server of version 3, for nodes that have none. It runs inside the job's confinement."""

import contextlib
import errno
import io
import itertools
import os
import stat
import struct
import time
from typing import Any, BinaryIO, Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple

_INIT, _VERSION, _STATUS, _HANDLE, _DATA, _NAME, _ATTRS = 1, 2, 101, 102, 103, 104, 105
_OK, _END_OF_FILE, _FAILURE, _BAD_MESSAGE, _UNSUPPORTED = 0, 1, 4, 5, 8
_CODES = {errno.ENOENT: 2, errno.ENOTDIR: 2, errno.EACCES: 3, errno.EPERM: 3, errno.EROFS: 3}
_SIZE, _OWNERS, _MODE, _TIMES = 1, 2, 4, 8
_OPEN_FLAGS = {4: os.O_APPEND, 8: os.O_CREAT, 16: os.O_TRUNC, 32: os.O_EXCL}
_MAX_PACKET, _MAX_READ = 256 << 10, 255 << 10  # OpenSSH's clients take no more.
_NAMES_AT_ONCE = 100
_Answer = Optional[Tuple[int, bytes]]  # None stands for a bare success.


class _Attributes(NamedTuple):
    size: Optional[int]
    owners: Optional[Tuple[int, int]]
    mode: Optional[int]
    times: Optional[Tuple[int, int]]


class _Request(io.BytesIO):
    def numbers(self, form: str) -> Any:
        return struct.unpack("!" + form, self.read(struct.calcsize("!" + form)))

    def number(self, form: str = "I") -> int:
        return int(self.numbers(form)[0])

    def string(self) -> bytes:
        return self.read(self.number())

    def attributes(self) -> _Attributes:
        flags = self.number()
        return _Attributes(
            self.number("Q") if flags & _SIZE else None,
            self.numbers("II") if flags & _OWNERS else None,
            stat.S_IMODE(self.number()) if flags & _MODE else None,
            self.numbers("II") if flags & _TIMES else None,
        )


class SftpServer:
    def __init__(self, source: BinaryIO, target: BinaryIO) -> None:
        self._source, self._target = source, target
        self._files: Dict[bytes, int] = {}
        self._folders: Dict[bytes, Iterator[Tuple[bytes, os.stat_result]]] = {}
        self._handles = (b"%d" % number for number in itertools.count())
        self._extensions: Dict[bytes, Callable[[_Request], _Answer]] = {
            b"posix-rename@openssh.com": lambda request: os.rename(request.string(), request.string()),
            b"hardlink@openssh.com": lambda request: os.link(request.string(), request.string()),
            b"fsync@openssh.com": lambda request: os.fsync(self._file(request)),
        }
        self._requests: Dict[int, Callable[[_Request], _Answer]] = {
            3: self._open,
            4: self._close,
            5: self._read,
            6: self._write,
            7: lambda request: (_ATTRS, _attributes(os.lstat(request.string()))),
            8: lambda request: (_ATTRS, _attributes(os.fstat(self._file(request)))),
            9: lambda request: _change(request.string(), request.attributes()),
            10: lambda request: _change(self._file(request), request.attributes()),
            11: self._open_folder,
            12: self._read_folder,
            13: lambda request: os.unlink(request.string()),
            14: lambda request: os.mkdir(request.string(), _mode(request, 0o777)),
            15: lambda request: os.rmdir(request.string()),
            16: lambda request: _name(os.path.realpath(request.string())),
            17: lambda request: (_ATTRS, _attributes(os.stat(request.string()))),
            18: _rename,
            19: lambda request: _name(os.readlink(request.string())),
            20: lambda request: os.symlink(request.string(), request.string()),  # In OpenSSH's order.
            200: lambda request: self._extensions.get(request.string(), _unsupported)(request),
        }

    def serve(self) -> None:
        with contextlib.suppress(struct.error):  # The input has ended.
            while True:
                length, kind, number = struct.unpack("!IBI", self._source.read(9))
                if not 5 <= length <= _MAX_PACKET:
                    return
                request = _Request(self._source.read(length - 5))
                if kind == _INIT:
                    kind, number, body = (
                        _VERSION,
                        3,
                        b"".join(_string(name) + _string(b"1") for name in self._extensions),
                    )
                else:
                    kind, body = self._answer(kind, request)
                self._target.write(struct.pack("!IBI", 5 + len(body), kind, number) + body)
                self._target.flush()

    def _answer(self, kind: int, request: _Request) -> Tuple[int, bytes]:
        try:
            return self._requests.get(kind, _unsupported)(request) or _status(_OK, "Success")
        except OSError as error:
            return _status(_CODES.get(error.errno or 0, _FAILURE), error.strerror or "Failure")
        except (KeyError, OverflowError, ValueError, struct.error):
            return _status(_BAD_MESSAGE, "Bad message")

    def _file(self, request: _Request) -> int:
        return self._files[request.string()]

    def _open(self, request: _Request) -> _Answer:
        path, wanted, handle = request.string(), request.number(), next(self._handles)
        flags = (os.O_RDONLY, os.O_RDONLY, os.O_WRONLY, os.O_RDWR)[wanted & 3]
        flags |= sum(flag for bit, flag in _OPEN_FLAGS.items() if wanted & bit)
        self._files[handle] = os.open(path, flags, _mode(request, 0o666))
        return _HANDLE, _string(handle)

    def _close(self, request: _Request) -> None:
        handle = request.string()
        if self._folders.pop(handle, None) is None:
            os.close(self._files.pop(handle))

    def _read(self, request: _Request) -> _Answer:
        file, offset, size = self._file(request), request.number("Q"), request.number()
        data = os.pread(file, min(size, _MAX_READ), offset)
        return (_DATA, _string(data)) if data else _status(_END_OF_FILE, "End of file")

    def _write(self, request: _Request) -> None:
        file, offset, data = self._file(request), request.number("Q"), request.string()
        while data:
            written = os.pwrite(file, data, offset)
            data, offset = data[written:], offset + written

    def _open_folder(self, request: _Request) -> _Answer:
        path, handle = request.string(), next(self._handles)
        self._folders[handle] = _entries(path, [b".", b"..", *os.listdir(path)])
        return _HANDLE, _string(handle)

    def _read_folder(self, request: _Request) -> _Answer:
        entries = [*itertools.islice(self._folders[request.string()], _NAMES_AT_ONCE)]
        names = b"".join(
            _string(name) + _string(_long_name(name, found)) + _attributes(found) for name, found in entries
        )
        return (_NAME, struct.pack("!I", len(entries)) + names) if entries else _status(_END_OF_FILE, "End of file")


def _entries(folder: bytes, names: List[bytes]) -> Iterator[Tuple[bytes, os.stat_result]]:
    for name in names:
        with contextlib.suppress(OSError):  # The job has just removed it.
            yield name, os.lstat(os.path.join(folder, name))


def _rename(request: _Request) -> None:
    old, new = request.string(), request.string()
    if os.path.lexists(new):
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
    os.rename(old, new)


def _change(file: Any, attributes: _Attributes) -> None:
    if attributes.size is not None:
        os.truncate(file, attributes.size)
    if attributes.mode is not None:
        os.chmod(file, attributes.mode)
    if attributes.times is not None:
        os.utime(file, attributes.times)
    if attributes.owners is not None:
        os.chown(file, *attributes.owners)


def _mode(request: _Request, default: int) -> int:
    mode = request.attributes().mode
    return default if mode is None else mode


def _unsupported(_: _Request) -> _Answer:
    return _status(_UNSUPPORTED, "Operation unsupported")


def _status(code: int, text: str) -> Tuple[int, bytes]:
    return _STATUS, struct.pack("!I", code) + _string(text.encode()) + _string(b"")


def _name(path: bytes) -> _Answer:
    return _NAME, struct.pack("!I", 1) + _string(path) + _string(path) + struct.pack("!I", 0)


def _string(data: bytes) -> bytes:
    return struct.pack("!I", len(data)) + data


def _attributes(found: os.stat_result) -> bytes:
    times = (int(seconds) & 0xFFFFFFFF for seconds in (found.st_atime, found.st_mtime))
    flags = _SIZE | _OWNERS | _MODE | _TIMES
    return struct.pack("!IQ5I", flags, found.st_size, found.st_uid, found.st_gid, found.st_mode, *times)


def _long_name(name: bytes, found: os.stat_result) -> bytes:
    """A line as from ls -l."""
    changed = time.strftime("%b %d %H:%M", time.localtime(int(found.st_mtime) & 0xFFFFFFFF))
    fields = stat.filemode(found.st_mode), found.st_nlink, found.st_uid, found.st_gid, found.st_size, changed
    return ("%s %3d %-8d %-8d %8d %s " % fields).encode() + name
