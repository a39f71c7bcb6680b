"""Which files a site's cache has, who is making or using each, and which must go. It runs on the state thread."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from condor_hooks.bridge.records import CachedFile
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import CACHE_DAMAGED, STARTED, Progress

if TYPE_CHECKING:
    from condor_hooks.bridge.attempts import Attempt
    from condor_hooks.bridge.state import SiteState

IMAGE, COMMON_INPUT = ".sif", ".tar"  # The kinds of file, by the endings of their names.
_KEEP_IMAGE = 30 * 86400


class Place(NamedTuple):
    name: str
    size: int | None  # None if the attempt that has asked is to make the file.

    @property
    def path(self) -> str:
        return layout.cached(self.name)


class CacheIndex:
    """No name is used twice, so a file that is being removed is never taken for a new one."""

    def __init__(self, state: SiteState) -> None:
        self._state = state
        self._files = state.table("cached", CachedFile)

    def take(self, uid: int, attempt: str, key: str, kind: str) -> Place | None:
        """The file then stays while the attempt needs it. None means that another attempt is making it."""
        attempts, now = self._state.attempts, self._state.time_of_day()
        user = attempts.find(uid, attempt)
        for name, file in self._files.items():
            if file.key == key and name.endswith(kind) and (not file.writer or file.writer in attempts):
                if file.writer not in ("", attempt):
                    return None
                break
        else:
            name, file = secrets.token_hex(8) + kind, CachedFile(key, 0, now, attempt)
        attempts.note_cached(user, {*(user.record.cached or ()), name})
        self._files[name] = file._replace(used=now)
        return Place(name, None if file.writer else file.size)

    def made_by(self, attempt: str, kind: str) -> Place | None:
        """The file that this attempt is making, with the size that is reserved for it."""
        files = self._files.items()
        return next((Place(name, file.size) for name, file in files if file.writer == attempt and kind in name), None)

    def reserve(self, name: str, size: int) -> bool:
        """Make room for a file that is being made, unless those that jobs use leave too little."""
        files, limit, in_use = self._files, self._state.site.cache_size, self._state.attempts.cached()
        taken = sum(files[other].size for other in files.keys() & in_use - {name})
        if name not in files or size > max(limit - taken, 0):
            return False
        files[name] = files[name]._replace(size=size)
        self._shrink()
        return True

    def complete(self, name: str) -> None:
        if name in self._files:
            self._files[name] = self._files[name]._replace(writer="")

    def withdraw(self, name: str, size: int | None = None) -> None:
        """No further job gets this file, of which `size` bytes are left."""
        if file := self._files.get(name):
            self._files[name] = file._replace(key="", writer="", size=file.size if size is None else size)

    def follow(self, attempt: Attempt, progress: Progress) -> None:
        """A node has its own copy of the common input once the job has started. Only it can find that damaged."""
        names, outcome = attempt.record.cached or [], progress.outcome
        for name in (name for name in names if name.endswith(COMMON_INPUT)):
            if outcome is not None and outcome.reason.startswith(CACHE_DAMAGED):
                self.withdraw(name)
            elif STARTED in (progress.steps or {}):
                self._state.attempts.note_cached(attempt, {*names} - {name})

    def expire(self, present: Iterable[str]) -> None:
        """`present` are the names that the cache's folder had before this call."""
        in_use, now = self._state.attempts.cached(), self._state.time_of_day()
        self._state.outbox.discard(layout.cached(name) for name in present if name not in self._files)
        for name, file in self._files.items():
            keep = _KEEP_IMAGE if name.endswith(IMAGE) else self._state.site.staging.keep_input
            if name in in_use:
                self._files[name] = file._replace(used=now)
            elif file.writer or not file.key or now > file.used + keep:
                self._remove(name)
        self._shrink()

    def _shrink(self) -> None:
        """Remove what no job uses until the rest fits: first what is of no use, and then the least recently used."""
        files = self._files
        excess = sum(file.size for file in files.values()) - self._state.site.cache_size
        order = {name: (bool(file.key and not file.writer), file.used) for name, file in files.items()}
        for name in sorted(files.keys() - self._state.attempts.cached(), key=order.__getitem__):
            if excess > 0:
                excess -= files[name].size
                self._remove(name)

    def _remove(self, name: str) -> None:
        del self._files[name]
        self._state.outbox.discard([layout.cached(name)])
