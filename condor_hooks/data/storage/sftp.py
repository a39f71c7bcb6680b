"""A server that speaks only SFTP: a checksum is taken by reading the file back."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence

import paramiko
from paramiko import sftp as wire

from condor_hooks.common import disk
from condor_hooks.common.disk import FOLDER, Ending, Entry, Fault, Piece
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.sftp import Sftp, status_of

_MAX_DEPTH = 100
_FULL = 16 << 20


class SftpStore(Sftp):
    window = 2 << 20  # which is all that one of OpenSSH's channels has in flight

    def __init__(self, link: Link) -> None:
        super().__init__(link, "")
        self._folders: set[str] = set()  # that are known to exist, during one call
        with self._session():
            pass  # so that a server without SFTP shows now

    def survey(self, paths: Sequence[str]) -> list[list[Entry] | Fault]:
        return disk.each(lambda path: [*self._walk(path, "", 0)], zip(paths))

    def read(self, pieces: Sequence[Piece]) -> Iterator[bytes]:
        for piece in pieces:
            yield from disk.padded(self.stream(*piece), piece[2])

    def write(self, pieces: Sequence[Piece], data: Iterator[bytes]) -> list[Fault | None]:
        def write(path: str, offset: int, length: int) -> None:
            chunks = disk.take(data, length)
            try:
                self._make_folder(posixpath.dirname(path))
                self.upload(path, offset, chunks, lambda _: None)
            except OSError as error:
                for _ in chunks:  # to reach the next piece
                    pass
                raise self._explained(error, path) from None

        self._folders.clear()
        return disk.each(write, pieces)

    def digests(self, pieces: Sequence[Piece], algorithm: str) -> list[str | Fault]:
        return disk.each(lambda *piece: disk.digest(algorithm, self.stream(*piece)), pieces)

    def finish(self, endings: Sequence[Ending]) -> list[Fault | None]:
        self._folders.clear()
        return disk.each(self._finish, endings)

    def _finish(self, temporary: str, final: str, size: int, mode: int) -> None:
        if size == FOLDER:
            self._make_folder(final)
            return
        attributes = paramiko.SFTPAttributes()
        attributes.st_mode = mode
        self._ask(wire.CMD_SETSTAT, self._path(temporary), attributes)  # some storage has no modes
        if self._stat(temporary).st_size != size:
            raise OSError(errno.EIO, "the copy has the wrong size")
        names = self._path(temporary), self._path(final)
        try:
            self._answer(self._ask(wire.CMD_EXTENDED, "posix-rename@openssh.com", *names))
        except OSError:  # without that extension, a file cannot be replaced in one step
            self._answer(self._ask(wire.CMD_RENAME, *names))

    def _stat(self, path: str) -> paramiko.SFTPAttributes:
        status: paramiko.SFTPAttributes = status_of(self._answer(self._ask(wire.CMD_STAT, self._path(path))))
        return status

    def _walk(self, path: str, name: str, depth: int) -> Iterator[Entry]:
        try:
            status = self._stat(path)
            mode = status.st_mode or 0
            if depth > _MAX_DEPTH or not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
                raise OSError(errno.EINVAL, f"neither a plain file nor a folder of at most {_MAX_DEPTH} levels")
            names = sorted(self.list(path, 1 << 62)) if stat.S_ISDIR(mode) else None
            if names is None:
                self._let_go(self._handle(self._open(path, wire.SFTP_FLAG_READ)))
        except OSError as error:
            raise OSError(error.errno, ": ".join(filter(None, (name, error.strerror or str(error))))) from None
        yield name, status.st_size or 0 if names is None else FOLDER, mode & 0o777, status.st_mtime or 0
        for inner in names or ():
            yield from self._walk(posixpath.join(path, inner), posixpath.join(name, inner), depth + 1)

    def _make_folder(self, path: str) -> None:
        if path in self._folders or path in ("", "/"):
            return
        try:
            self._stat(path)
        except FileNotFoundError:
            self._make_folder(posixpath.dirname(path))
            try:
                self._answer(self._ask(wire.CMD_MKDIR, self._path(path), paramiko.SFTPAttributes()))
            except OSError as error:  # another session may have made it
                try:
                    self._stat(path)
                except OSError:
                    raise error from None
        self._folders.add(path)

    def _explained(self, error: OSError, path: str) -> OSError:
        """This version of the protocol has one code for a full disk and for most other faults."""
        if error.errno:
            return error
        with contextlib.suppress(OSError):
            reply = self._ask(wire.CMD_EXTENDED, "statvfs@openssh.com", self._path(posixpath.dirname(path) or "."))
            message = self._answer(reply)
            _, block, _, _, available = (message.get_int64() for _ in range(5))
            if block * available < _FULL:
                return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return OSError(0, f"the server says {str(error)!r}, as it does when a quota is used up")
