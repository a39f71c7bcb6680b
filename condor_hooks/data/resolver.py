"""Follows a storage host's symbolic links on the bridge, so that the server is only given paths that have none."""

from __future__ import annotations

import errno
import os
import posixpath
import stat
from collections.abc import Iterable

from condor_hooks.common.disk import Problem, Status
from condor_hooks.data.storage import urls
from condor_hooks.data.storage.base import Storage

_MAX_LINKS = 40  # as in Linux


class Resolver:
    """It asks about each path once, so it shows one moment. Paths are absolute."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._seen: dict[str, Status | Problem] = {}

    def prefetch(self, paths: Iterable[str]) -> None:
        """Ask about these paths and their folders in one batch."""
        new = sorted({step for path in paths for step in (*folders_above(path), path)} - self._seen.keys() - {"/"})
        if new:
            for path, found in zip(new, self._storage.each(self._storage.lstat, zip(new))):
                self._seen[path] = found if isinstance(found, Problem) else Status(*found)

    def resolve(self, path: str) -> str:
        """Where a path leads. A step that cannot be examined stays as it is, and `status` then reports it."""
        real, ahead, links = "/", urls.steps(path), 0
        while ahead:
            real = posixpath.normpath(posixpath.join(real, ahead.pop(0)))
            self.prefetch([real])
            found = self._seen.get(real)
            if isinstance(found, Status) and stat.S_ISLNK(found.mode) and (links := links + 1) <= _MAX_LINKS:
                (target,) = self._storage.each(self._storage.read_link, [(real,)])
                if not isinstance(target, Problem):
                    real = "/" if target.startswith("/") else posixpath.dirname(real)
                    ahead[:0] = urls.steps(target)
        return real

    def status(self, path: str) -> Status | None:
        """Of the last step itself, or None if it is missing. Raises OSError unless all above it are real folders."""
        self.prefetch([path])
        found: Status | Problem = Status(stat.S_IFDIR | 0o755, 0, 0)
        for step in (*folders_above(path), path):
            assert isinstance(found, Status)
            if not stat.S_ISDIR(found.mode):
                number = errno.ELOOP if stat.S_ISLNK(found.mode) else errno.ENOTDIR
                raise OSError(number, os.strerror(number))
            found = self._seen.get(step, found)
            if isinstance(found, Problem):
                if found.errno == errno.ENOENT:
                    return None
                raise OSError(*found)
        assert isinstance(found, Status)
        return found


def folders_above(path: str) -> list[str]:
    """From the top down, without the root."""
    steps = urls.steps(path)
    return ["/" + "/".join(steps[:length]) for length in range(1, len(steps))]


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
