"""What stays in the staging area for a time: inputs that other jobs may want, and output that was not stored."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection, MutableMapping

from condor_hooks.common.errors import StoreError
from condor_hooks.data.records import KeptFolder
from condor_hooks.data.settings import TransferSettings
from condor_hooks.protocol import layout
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
        self._leaving: set[str] = set()  # those that have been chosen for eviction
        self._reserved: dict[str, int] = {}  # the sizes of inputs whose records are yet to be written
        self._used: dict[str, float] = {}  # when each was last asked for, more exactly than its record says

    def now(self) -> float:
        return self._clock()

    def find(self, key: str) -> KeptFolder | None:
        """An input's record. The input then stays for KEEP_INPUT, unless its room is needed."""
        with self._lock:
            if key in self._leaving:
                raise StoreError("the input is being evicted")
            kept = self._records.get(key)
            if kept is not None:
                self._used[key] = self._clock()
        if kept is not None and kept.until < self._clock() + self._settings.keep_input:
            self._replace(key, kept, kept._replace(until=self._until()))
        return kept

    def put(self, key: str, size: int, folder: str = "", result: TransferResult | None = None) -> KeptFolder:
        kept = KeptFolder(folder or layout.input_folder(key), self._until(), result, size)
        try:
            self._replace(key, self._records.get(key), kept)
            self._used[key] = self._clock()
        finally:
            self.unreserve(key)
        return kept

    def reserve(
        self, key: str, size: int, wanted: float, keys: Collection[str], sources: Collection[str], since: float
    ) -> tuple[bool, dict[str, int]]:
        """Set room aside for an input, and forget the least recently used for it, or until `wanted` bytes are free.

        The inputs with these keys or sources stay, and so do those that were used later than `since`.
        Returns whether there is room, and the size of each folder that should now be removed.
        """
        with self._lock:
            inputs = self._inputs()
            sizes = {name: _size(kept) for name, kept in inputs.items() if name not in self._leaving} | self._reserved
            excess = sum(sizes.values()) - sizes.get(key, 0) + size - self._settings.input_cache_size
            unused = [
                name
                for name, kept in inputs.items()
                if not (name in keys or name in self._leaving or _is_among(kept, sources))
                and self._used.get(name, 0) <= since
            ]
            if excess > sum(sizes[name] for name in unused):
                return False, {}
            chosen, needed = [], max(excess, wanted)
            for name in sorted(unused, key=lambda name: (self._used.get(name, 0), inputs[name].until)):
                if needed > 0:
                    chosen.append(name)
                    needed -= sizes[name]
            self._leaving.update(chosen)
            self._reserved.update({} if key in inputs else {key: size})
        try:
            for name in chosen:
                self._replace(name, inputs[name], None)
        except StoreError:
            self.unreserve(key)
            raise
        finally:
            self._leaving.difference_update(chosen)
        return True, {inputs[name].folder: sizes[name] for name in chosen}

    def unreserve(self, key: str) -> None:
        with self._lock:
            self._reserved.pop(key, None)

    @property
    def size(self) -> int:
        return sum(map(_size, self._inputs().values()))

    def keep_output(self, folder: str) -> None:
        self._records[folder] = KeptFolder(folder, self._clock() + self._settings.keep_failed_output)

    def may_keep_output(self, folder: str) -> bool:
        return bool(self._settings.keep_failed_output) and not folder.startswith("in.")

    def outputs(self) -> list[str]:
        """The folders of kept output."""
        return [key for key, kept in self._all().items() if kept.folder == key]

    def expired_outputs(self) -> list[str]:
        return [key for key, kept in self._all().items() if kept.folder == key and kept.until < self._clock()]

    def renew_output(self, folder: str) -> None:
        self._records[folder] = KeptFolder(folder, self._clock() + min(_RENEWAL, self._settings.keep_failed_output))

    def forget_output(self, folder: str) -> None:
        self._records.pop(folder, None)

    def folders(self, keys_in_use: Collection[str], sources_in_use: Collection[str] = ()) -> set[str]:
        """The folders that must stay. Other inputs are forgotten, but one that cannot be forgotten yet stays too."""
        for key, kept in self._inputs().items():
            with contextlib.suppress(StoreError):
                if key in keys_in_use or _is_among(kept, sources_in_use):
                    self.find(key)
                elif kept.until < self._clock():
                    self._replace(key, kept, None)
        return {kept.folder for kept in self._all().values()}

    def _all(self) -> dict[str, KeptFolder]:
        """Another thread may remove a record meanwhile."""
        return {key: kept for key in [*self._records] if (kept := self._records.get(key))}

    def _inputs(self) -> dict[str, KeptFolder]:
        return {key: kept for key, kept in self._all().items() if kept.folder != key}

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
                self._used.pop(key, None)
            else:
                self._records[key] = new
        finally:
            self._changing.discard(key)


def _size(kept: KeptFolder) -> int:
    return kept.size or (kept.verdict.size if kept.verdict else 0)


def _is_among(kept: KeptFolder, sources: Collection[str]) -> bool:
    return kept.verdict is not None and kept.verdict.source in sources
