"""What stays in the staging area for a time: inputs that other jobs may want, and output that was not stored."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Collection, MutableMapping

from condor_hooks.common.errors import StoreError
from condor_hooks.data.records import KeptFolder
from condor_hooks.data.settings import TransferSettings
from condor_hooks.protocol.messages import TransferResult

_RENEWAL = 3600  # how often a schedd is asked whether a job is still held


class InputCache:
    """An input's folder gets a new name each time, so no folder is used again once the sweeper has given it up.

    All methods but `folders` raise StoreError if a change cannot be stored now.
    """

    def __init__(
        self,
        settings: TransferSettings,
        records: MutableMapping[str, KeptFolder],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._settings, self._records, self._clock = settings, records, clock
        self._lock = threading.Lock()
        self._changing: set[str] = set()  # the keys whose records are being written

    def find(self, key: str) -> KeptFolder | None:
        """An input's record. The input then stays for at least KEEP_INPUT."""
        kept = self._records.get(key)
        if kept is not None and kept.until < self._clock() + self._settings.keep_input:
            self._replace(key, kept, kept._replace(until=self._until()))
        return kept

    def put(self, key: str, folder: str = "", result: TransferResult | None = None) -> KeptFolder:
        kept = KeptFolder(folder or f"in.{secrets.token_hex(8)}", self._until(), result)
        self._replace(key, self._records.get(key), kept)
        return kept

    def keep_output(self, folder: str) -> None:
        self._records[folder] = KeptFolder(folder, self._clock() + self._settings.keep_failed_output)

    def may_keep_output(self, folder: str) -> bool:
        return bool(self._settings.keep_failed_output) and not folder.startswith("in.")

    def outputs(self) -> list[str]:
        """The folders of kept output."""
        return [key for key in [*self._records] if self._is_output(key)]

    def expired_outputs(self) -> list[str]:
        return [folder for folder in self.outputs() if self._records[folder].until < self._clock()]

    def renew_output(self, folder: str) -> None:
        self._records[folder] = KeptFolder(folder, self._clock() + min(_RENEWAL, self._settings.keep_failed_output))

    def forget_output(self, folder: str) -> None:
        del self._records[folder]

    def folders(self, keys_in_use: Collection[str]) -> set[str]:
        """The folders that must stay. Other inputs are forgotten, but one that cannot be forgotten yet stays too."""
        for key in [*self._records]:
            with contextlib.suppress(StoreError):
                if key in keys_in_use:
                    self.find(key)
                elif (kept := self._records[key]).until < self._clock() and not self._is_output(key):
                    self._replace(key, kept, None)
        return {self._records[key].folder for key in [*self._records]}

    def _is_output(self, key: str) -> bool:
        return self._records[key].folder == key

    def _until(self) -> float:
        return self._clock() + 1.1 * self._settings.keep_input  # the extra tenth spares most uses a write

    def _replace(self, key: str, old: KeptFolder | None, new: KeptFolder | None) -> None:
        """If a transfer and the sweeper change a record at once, the second fails and tries again later."""
        with self._lock:
            if key in self._changing or self._records.get(key) != old:
                raise StoreError("the input's record has just been changed")
            self._changing.add(key)
        try:
            if new is None:
                del self._records[key]
            else:
                self._records[key] = new
        finally:
            self._changing.discard(key)
