"""The rendezvous directory as the bridge reaches it: by SFTP, or as a mounted path."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO, Protocol

from condor_hooks.common.files import PARTIAL
from condor_hooks.protocol.archive import CHUNK
from condor_hooks.ssh import LinkDown

_DEAD_MOUNT = (errno.ENOTCONN, errno.ESTALE, errno.ECONNABORTED)


class Directory(Protocol):
    """Raises LinkDown where the directory cannot be reached, and OSError for trouble with one file."""

    operations: int

    def list(self, folder: str, limit: int) -> dict[str, int]:
        """About `limit` names at most, each with its size, or with -1 if it is not a plain file."""

    def read(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        """The beginnings of those files that can be read."""

    def write(self, files: Mapping[str, bytes]) -> dict[str, OSError]:
        """Write new files under temporary names and rename them. Returns the failures."""

    def remove(self, names: Sequence[str]) -> None:
        """Remove files as far as possible."""

    def upload(self, name: str, offset: int, chunks: Iterable[bytes], confirmed: Callable[[int], None]) -> None:
        """Write a part of a file in place, telling how far it is known to have arrived."""

    def download(self, name: str, offset: int, size: int, deliver: Callable[[bytes], None]) -> None: ...


class MountedDirectory:
    """A link that a job puts into the directory would be resolved on the bridge, so none is followed."""

    def __init__(self, mount: str, root: str) -> None:
        self._mount, self._root = mount, os.path.relpath(root, mount)
        self.operations = 0

    def list(self, folder: str, limit: int) -> dict[str, int]:
        entries: dict[str, int] = {}
        with self._folder(folder) as descriptor, os.scandir(descriptor) as found:
            for entry in itertools.islice(found, limit):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    entries[entry.name] = status.st_size if stat.S_ISREG(status.st_mode) else -1
        return entries

    def read(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        contents = {}
        for name, size in sizes.items():
            with contextlib.suppress(OSError), self._open(name, os.O_RDONLY) as source:
                contents[name] = source.read(size)
        return contents

    def write(self, files: Mapping[str, bytes]) -> dict[str, OSError]:
        failures = {}
        for name, content in files.items():
            folder, base = os.path.split(name)
            try:
                with self._open(name + PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as target:
                    target.write(content)
                with self._folder(folder) as descriptor:
                    os.rename(base + PARTIAL, base, src_dir_fd=descriptor, dst_dir_fd=descriptor)
            except OSError as error:
                failures[name] = error
        self.remove([name + PARTIAL for name in failures])
        return failures

    def remove(self, names: Sequence[str]) -> None:
        for folder, base in map(os.path.split, names):
            with contextlib.suppress(OSError), self._folder(folder) as descriptor:
                os.unlink(base, dir_fd=descriptor)

    def upload(self, name: str, offset: int, chunks: Iterable[bytes], confirmed: Callable[[int], None]) -> None:
        with self._open(name, os.O_WRONLY | os.O_CREAT) as target:
            target.seek(offset)
            for number, chunk in enumerate(chunks, 1):
                target.write(chunk)
                offset += len(chunk)
                if number % 8 == 0:  # a network filesystem reports a failed write only now, or at the close
                    target.flush()
                    os.fsync(target.fileno())
                    confirmed(offset)
        confirmed(offset)

    def download(self, name: str, offset: int, size: int, deliver: Callable[[bytes], None]) -> None:
        # sshfs says EIO for a lost connection, and when writing also for a full disk.
        with self._open(name, os.O_RDONLY, (*_DEAD_MOUNT, errno.EIO)) as source:
            source.seek(offset)
            while size:
                data = source.read(min(size, CHUNK))
                if not data:
                    raise OSError(errno.ENODATA, "the file ends early")
                deliver(data)
                size -= len(data)

    @contextlib.contextmanager
    def _open(self, name: str, flags: int, dead: Container[int] = _DEAD_MOUNT) -> Iterator[BinaryIO]:
        folder, base = os.path.split(name)
        with self._folder(folder, dead) as parent:
            descriptor = os.open(base, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=parent)
            with open(descriptor, "wb" if flags & os.O_WRONLY else "rb") as file:
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    raise OSError(errno.EINVAL, "not a plain file")
                yield file

    @contextlib.contextmanager
    def _folder(self, folder: str, dead: Container[int] = _DEAD_MOUNT) -> Iterator[int]:
        self.operations += 1
        with contextlib.ExitStack() as opened:

            def enter(name: str, flags: int, parent: int | None) -> int:
                descriptor = os.open(name, os.O_DIRECTORY | flags, dir_fd=parent)
                opened.callback(os.close, descriptor)
                return descriptor

            try:
                descriptor = enter(self._root, os.O_NOFOLLOW, enter(self._mount, os.O_PATH, None))
            except OSError as error:  # a mount that has died leaves an empty folder
                raise LinkDown(f"{self._root} is not in {self._mount}: {error.strerror}. Is it mounted?") from None
            try:
                for part in filter(None, folder.split("/")):
                    descriptor = enter(part, os.O_NOFOLLOW, descriptor)
                yield descriptor
            except OSError as error:
                if error.errno in dead:
                    raise LinkDown(f"{self._mount} failed: {error.strerror}") from None
                raise
