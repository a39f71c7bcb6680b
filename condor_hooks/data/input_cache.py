"""What stays in the staging area for a time: inputs that other jobs may want, and output that was not stored."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterable, MutableMapping

from condor_hooks.data.records import KeptFolder
from condor_hooks.data.settings import TransferSettings
from condor_hooks.protocol.messages import TransferResult


class InputCache:
    """An input's folder has a new name each time, so none is in use again once the sweeper has given it up."""

    def __init__(
        self,
        settings: TransferSettings,
        records: MutableMapping[str, KeptFolder],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._settings, self._records, self._clock = settings, records, clock
        self._lock = threading.RLock()

    def find(self, key: str) -> KeptFolder | None:
        with self._lock:
            kept = self._records.get(key)
            if kept is not None and kept.until < self._clock() + self._settings.keep_input:
                kept = self.put(key, kept.folder, kept.verdict)
            return kept

    def put(self, key: str, folder: str = "", verdict: TransferResult | None = None) -> KeptFolder:
        until = self._clock() + 1.1 * self._settings.keep_input  # so that not every use is a write
        with self._lock:
            kept = self._records[key] = KeptFolder(folder or f"in.{secrets.token_hex(8)}", until, verdict)
            return kept

    def keep_output(self, folder: str) -> None:
        with self._lock:
            self._records[folder] = KeptFolder(folder, self._clock() + self._settings.keep_failed_output)

    def folders(self, keys_in_use: Iterable[str]) -> set[str]:
        """Those that must stay. The others are forgotten."""
        with self._lock:
            for key in keys_in_use:
                self.find(key)
            for key in [key for key, kept in self._records.items() if kept.until < self._clock()]:
                del self._records[key]
            return {kept.folder for kept in self._records.values()}
