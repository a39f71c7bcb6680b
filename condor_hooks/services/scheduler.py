"""The schedule of replicas and mirrors: each at its interval, one at a time, and sooner after an error."""

from __future__ import annotations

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


class SourceChanging(Error):
    """The source is being changed, which is no problem while an older copy exists."""


class CopyIncomplete(Exception):
    """Files of the copy are gone from the shared filesystem, so no job should get it."""


class CopySource(Protocol):
    """Something of which the shared filesystem should have a copy."""

    name: str

    def marker_path(self, copy: CopyRecord) -> str:
        """A path that exists for as long as the copy does."""

    def is_in_place(self, copy: CopyRecord) -> bool:
        """Whether the copy is where the knobs now want it."""

    def update(self, copy: CopyRecord | None) -> CopyRecord:
        """Bring the copy up to date. After an error, it is as it was."""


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
        stored = {name: self._stored.get(name) for name in self.sources}
        return {name: copy for name, copy in stored.items() if copy and self.sources[name].is_in_place(copy)}

    def run(self) -> None:
        while True:
            name = min(self._due, key=self._due.__getitem__)
            time.sleep(max(0.0, self._due[name] - time.monotonic()))
            self.refresh(name)
            failures = self._failures[name]
            delay = backoff(failures, _FIRST_RETRY, self._interval) if failures else self._interval
            self._due[name] = time.monotonic() + delay

    def refresh(self, name: str) -> None:
        source, old = self.sources[name], self._unstored.get(name) or self.copies().get(name)
        try:
            try:
                if old is not None and not self._commands.exists(source.marker_path(old)):
                    raise CopyIncomplete
                new = source.update(old)
            except CopyIncomplete:
                log.warning("%s: the copy of %s is gone from the shared filesystem, or a part is", self._site, name)
                self._unstored.pop(name, None)
                self._stored.pop(name, None)
                old = None
                new = source.update(None)
            self._unstored[name] = new
            self._stored[name] = new
            del self._unstored[name]
        except (Error, OSError, RecursionError) as error:
            self._failures[name] += 1
            if old is not None and isinstance(error, SourceChanging):
                self.errors.pop(name, None)
            elif str(error) != self.errors.get(name):
                log.warning("%s: cannot update %s: %s", self._site, name, error)
                self.errors[name] = str(error)
        else:
            if old is None or new.version != old.version:
                log.info("%s: %s is at %s", self._site, name, new.version)
            self.errors.pop(name, None)
            self._failures[name] = 0
        finally:
            self._commands.disconnect()
