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
        self._targets: dict[str, str] = {}  # of the links among those

    def prefetch(self, paths: Iterable[str]) -> None:
        """Ask about every step of these paths. That takes one batch, and two more for each level of links."""
        storage, paths = self._storage, [*paths]
        while new := sorted({step for path in paths for step in self._follow(path)} - self._seen.keys() - {"/"}):
            links = []
            for path, answer in zip(new, storage.each(storage.lstat, zip(new))):
                self._seen[path] = found = answer if isinstance(answer, Problem) else Status(*answer)
                if isinstance(found, Status) and stat.S_ISLNK(found.mode):
                    links.append(path)
            if not links:
                return
            targets = zip(links, storage.each(storage.read_link, zip(links)))
            self._targets |= {path: target for path, target in targets if not isinstance(target, Problem)}

    def resolve(self, path: str) -> str:
        """Where a path leads. A step that cannot be examined stays as it is, and `status` then reports it."""
        self.prefetch([path])
        return self._follow(path)[-1]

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

    def _follow(self, path: str) -> list[str]:
        """The places that a path passes, by the links that are known so far. The last is where it leads."""
        passed, ahead, links = ["/"], urls.steps(path), 0
        while ahead:
            passed.append(real := posixpath.normpath(posixpath.join(passed[-1], ahead.pop(0))))
            if (target := self._targets.get(real)) is not None and (links := links + 1) <= _MAX_LINKS:
                passed.append("/" if target.startswith("/") else posixpath.dirname(real))
                ahead[:0] = urls.steps(target)
        return passed


def folders_above(path: str) -> list[str]:
    """From the top down, without the root."""
    steps = urls.steps(path)
    return ["/" + "/".join(steps[:length]) for length in range(1, len(steps))]


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
