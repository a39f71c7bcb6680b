"""A folder of the supercomputer that is mounted on the bridge."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO

from condor_hooks.common.disk import Disk, Status, listing
from condor_hooks.common.files import PARTIAL
from condor_hooks.data.storage.base import Storage
from condor_hooks.ssh import LinkDown

_DEAD_MOUNT = (errno.ENOTCONN, errno.ESTALE, errno.ECONNABORTED)


class MountedStorage(Disk, Storage):
    """Paths are relative to `root`. No link is followed, since a job's link would be resolved on the bridge."""

    def __init__(self, mount: str, root: str) -> None:
        self._mount, self._root = mount, os.path.relpath(root, mount)

    def stat(self, path: str) -> Status:
        with self._parent(path) as (name, parent):
            status = os.lstat(name, dir_fd=parent)
        return Status(status.st_mode, status.st_size, status.st_mtime_ns)

    def list(self, folder: str, limit: int) -> dict[str, int]:
        with self._folder(folder) as descriptor, os.scandir(descriptor) as entries:
            return listing(entries, limit)

    def download(self, path: str, offset: int, length: int, deliver: Callable[[bytes], None]) -> None:
        try:
            super().download(path, offset, length, deliver)
        except OSError as error:
            if error.errno == errno.EIO:  # sshfs says this for a lost connection, and in a write also for a full disk
                raise LinkDown(f"{self._mount} failed: {error.strerror}") from None
            raise

    def make_folder(self, path: str) -> None:
        if path:
            self.make_folder(os.path.dirname(path))
            with contextlib.suppress(FileExistsError), self._parent(path) as (name, parent):
                os.mkdir(name, dir_fd=parent)

    def delete(self, path: str) -> None:
        with self._parent(path) as (name, parent):
            os.unlink(name, dir_fd=parent)

    def _write_small(self, path: str, content: bytes) -> None:
        """Unlike a commit, this does not open the file again, which on sshfs costs round trips."""
        with self._open(path + PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as target:
            target.write(content)
        self._rename(path + PARTIAL, path)

    def _rename(self, old: str, new: str) -> None:
        """A file is always written aside in its final folder."""
        with self._parent(new) as (name, parent):
            os.rename(os.path.basename(old), name, src_dir_fd=parent, dst_dir_fd=parent)

    @contextlib.contextmanager
    def _open(self, path: str, flags: int) -> Iterator[BinaryIO]:
        with self._parent(path) as (name, parent):
            descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=parent)
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.close(descriptor)
                raise OSError(errno.EINVAL, "not a plain file")
            with open(descriptor, "wb" if flags & os.O_WRONLY else "rb") as file:
                yield file

    @contextlib.contextmanager
    def _parent(self, path: str) -> Iterator[tuple[str, int]]:
        folder, name = os.path.split(path)
        with self._folder(folder) as descriptor:
            yield name, descriptor

    @contextlib.contextmanager
    def _folder(self, folder: str) -> Iterator[int]:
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
                if error.errno in _DEAD_MOUNT:
                    raise LinkDown(f"{self._mount} failed: {error.strerror}") from None
                raise
