"""The schedule of replicas and mirrors: each at its interval, one at a time, and sooner after an error."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import MutableMapping, Sequence
from typing import Protocol

from condor_hooks.common.backoff import backoff
from condor_hooks.common.errors import Error
from condor_hooks.services.commands import CopyCommands
from condor_hooks.services.records import CopyRecord

log = logging.getLogger(__name__)
_FIRST_RETRY = 5.0
_LONGEST_UNWATCHED = 60.0
_WATCH_SHARE = 0.05  # of the time, at most, is spent looking at a large copy's folders


class SourceChanging(Error):
    """The source is being changed, which is no problem while an older copy exists."""


class CopySource(Protocol):
    """Something of which the shared filesystem should have a copy."""

    name: str
    check_interval: float  # how often all files are looked for, even if the folders seem unchanged

    def marker_path(self, copy: CopyRecord) -> str:
        """A path that exists for as long as the copy does."""

    def is_in_place(self, copy: CopyRecord) -> bool:
        """Whether the copy is where the knobs now want it."""

    def folder_digest(self, copy: CopyRecord) -> str:
        """A cheap value that changes when files are removed."""

    def lacks_files(self, copy: CopyRecord) -> bool:
        """Look for each of its files."""

    def update(self, copy: CopyRecord | None) -> CopyRecord:
        """Bring the copy up to date, and repair it if it is damaged. After an error, it is as it was."""


class CopyScheduler:
    def __init__(
        self,
        site: str,
        sources: Sequence[CopySource],
        stored: MutableMapping[str, CopyRecord],
        commands: CopyCommands,
        interval: float,
    ) -> None:
        self._site, self._stored, self._commands, self._interval = site, stored, commands, interval
        self.sources = {source.name: source for source in sources}
        self.errors: dict[str, str] = {}  # of the last try
        self._unstored: dict[str, CopyRecord] = {}  # so that a copy is not made again when only the store failed
        self._due = dict.fromkeys(self.sources, 0.0)
        self._failures = dict.fromkeys(self.sources, 0)

    def copies(self) -> dict[str, CopyRecord]:
        """The copies that jobs can use, by name."""
        stored = {name: self._stored.get(name) for name in self.sources if not self.is_damaged(name)}
        return {name: copy for name, copy in stored.items() if copy and self.sources[name].is_in_place(copy)}

    def is_damaged(self, name: str) -> bool:
        return any(copy and copy.damaged for copy in (self._unstored.get(name), self._stored.get(name)))

    def run(self) -> None:
        watch_due = 0.0
        while True:
            name = min(self._due, key=self._due.__getitem__)
            time.sleep(max(0.0, min(self._due[name], watch_due) - time.monotonic()))
            if (began := time.monotonic()) >= self._due[name]:
                self.refresh(name)
                failures = self._failures[name]
                delay = backoff(failures, _FIRST_RETRY, self._interval) if failures else self._interval
                self._due[name] = time.monotonic() + delay
            else:
                self._due.update(dict.fromkeys(self.changed(), 0.0))
                watch_due = time.monotonic() + max(_LONGEST_UNWATCHED, (time.monotonic() - began) / _WATCH_SHARE)

    def changed(self) -> list[str]:
        """The copies whose folders have changed, and which so cannot wait for their interval."""
        with contextlib.suppress(Error):  # A link that is down shows at the next update.
            copies = self.copies().items()
            return [name for name, copy in copies if self.sources[name].folder_digest(copy) != copy.folders]
        return []

    def refresh(self, name: str) -> None:
        source, old = self.sources[name], self._unstored.get(name) or self._stored.get(name)
        old = old if old and source.is_in_place(old) else None
        try:
            if old is not None and not old.damaged:
                old = self._verify(source, old)
            new = source.update(old)
            if old is None or old.damaged or (new.path, new.sent) != (old.path, old.sent):
                new = new._replace(folders=source.folder_digest(new))
            self._store(name, new)
        except (Error, OSError, RecursionError) as error:
            self._failures[name] += 1
            if old is not None and not old.damaged and isinstance(error, SourceChanging):
                self.errors.pop(name, None)
            elif str(error) != self.errors.get(name):
                log.warning("%s: cannot update %s: %s", self._site, name, error)
                self.errors[name] = str(error)
        else:
            if old is None or old.damaged or new.version != old.version:
                log.info("%s: %s is at %s", self._site, name, new.version)
            self.errors.pop(name, None)
            self._failures[name] = 0
        finally:
            self._commands.disconnect()

    def _verify(self, source: CopySource, copy: CopyRecord) -> CopyRecord:
        """A purge removes single files. The result is stored at once, so that jobs wait during the repair."""
        now, folders = time.time(), source.folder_digest(copy)
        is_whole = self._commands.exists(source.marker_path(copy))
        if is_whole and folders == copy.folders and abs(now - (copy.checked or 0)) < source.check_interval:
            return copy
        if is_whole and not source.lacks_files(copy):
            copy = copy._replace(folders=folders, checked=now)
        else:
            log.warning("%s: files of %s are gone from the shared filesystem", self._site, source.name)
            copy = copy._replace(damaged=True)
        self._store(source.name, copy)
        return copy

    def _store(self, name: str, copy: CopyRecord) -> None:
        self._unstored[name] = copy
        self._stored[name] = copy
        del self._unstored[name]
