"""How long a site's jobs have lately run. The provisioner's thread reads that through a connection of its own."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from condor_hooks.bridge.ledger import Ledger
from condor_hooks.common.errors import Error
from condor_hooks.provision.records import RunTimes

SPAN, INTERVAL = 3 * 86400, 600


class RecentRunTimes:
    def __init__(self, ledger: Path, site: str) -> None:
        self._path, self._site, self._read = ledger, site, 0.0
        self._known: dict[str, RunTimes] = {}

    def __call__(self) -> dict[str, RunTimes]:
        if abs(time.time() - self._read) >= INTERVAL:
            self._read = time.time()
            # The usage recorder reports a ledger that cannot be used.
            with contextlib.suppress(Error), contextlib.closing(Ledger(self._path, create=False)) as ledger:
                self._known = ledger.run_times(self._site, self._read - SPAN)
        return self._known
