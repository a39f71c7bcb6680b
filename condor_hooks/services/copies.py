"""The schedule of replicas and mirrors: each at its interval, one at a time, and sooner after an error."""

from __future__ import annotations

import logging
import time
from collections.abc import MutableMapping, Sequence
from typing import Protocol

from condor_hooks.common.errors import Error
from condor_hooks.services.carrier import Carrier
from condor_hooks.services.records import CopyRecord

log = logging.getLogger(__name__)
_FIRST_RETRY = 5.0


class NotYet(Error):
    """The source is being changed, which is no trouble while there is a copy."""


class Original(Protocol):
    """Something of which the shared filesystem should have a copy."""

    name: str

    def mark(self, copy: CopyRecord) -> str:
        """A path that exists for as long as the copy does."""

    def holds(self, copy: CopyRecord) -> bool:
        """Whether the copy is where the knobs now want it."""

    def update(self, copy: CopyRecord | None) -> CopyRecord:
        """Bring the copy up to date. After an error, it is as it was."""


class Copies:
    def __init__(
        self,
        site: str,
        originals: Sequence[Original],
        stored: MutableMapping[str, CopyRecord],
        carrier: Carrier,
        interval: float,
    ) -> None:
        self._site, self._stored, self._carrier, self._interval = site, stored, carrier, interval
        self.originals = {one.name: one for one in originals}
        self.errors: dict[str, str] = {}  # of the last try
        self._due = dict.fromkeys(self.originals, 0.0)
        self._failures = dict.fromkeys(self.originals, 0)

    def copy(self, name: str) -> CopyRecord | None:
        copy = self._stored.get(name)
        return copy if copy is not None and self.originals[name].holds(copy) else None

    def run(self) -> None:
        while True:
            name = min(self._due, key=self._due.__getitem__)
            time.sleep(max(0.0, self._due[name] - time.monotonic()))
            self.refresh(name)
            failures = min(self._failures[name], 20)
            delay = min(_FIRST_RETRY * 2 ** (failures - 1), self._interval) if failures else self._interval
            self._due[name] = time.monotonic() + delay

    def refresh(self, name: str) -> None:
        original, old = self.originals[name], self.copy(name)
        try:
            if old is not None and not self._carrier.exists(original.mark(old)):
                log.warning("%s: the copy of %s is gone from the shared filesystem", self._site, name)
                del self._stored[name]
                old = None
            new = self._stored[name] = original.update(old)
        except (Error, OSError, RecursionError) as error:
            self._failures[name] += 1
            if old is not None and isinstance(error, NotYet):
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
            self._carrier.rest()
