"""Brings an input into the cache on the shared filesystem, unless it is there."""

from __future__ import annotations

import errno
import hashlib
import json
import math
import time
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import NamedTuple

from condor_hooks.common.disk import FOLDER, SECOND, Entry, Problem, fingerprint
from condor_hooks.data.copy import WRITE, Copy, CopyFile, CopyItem, SessionPair, whole_adler32
from condor_hooks.data.inputs import InputFile
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.storage.base import Storage
from condor_hooks.data.transfer_queue import Transfer
from condor_hooks.data.turns import Postponed, TransferContext, advance
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import TransferResult

_MAX_RESTARTS = 3
_CLOCK_SKEW = 60  # the most by which a storage host's clock is expected to be behind
_MAX_REMOVALS = 200  # in one command


class Source(NamedTuple):
    """An input that the transfer's owner may read now. So a kept copy goes to nobody who could not fetch it."""

    storage: Storage
    files: Sequence[InputFile]
    algorithm: str
    checksums: Sequence[str | None]  # the server's own of each file, or none at all if it has none
    is_unchanged: Callable[[Sequence[CopyFile]], bool]  # whether what was copied is what was surveyed


class Fetcher:
    def __init__(self, context: TransferContext, settings: TransferSettings) -> None:
        self._context, self._settings = context, settings
        self._queue, self._cache = context.queue, context.cache
        # Transfers of one input take turns at one copy, or each would leave temporary files in the other's result.
        self._copies: MutableMapping[str, Copy] = weakref.WeakValueDictionary()

    def fetch(self, transfer: Transfer, source: Source, hpc: Storage) -> TransferResult:
        (path,), size = transfer.paths, sum(max(file.size, 0) for file in source.files)
        if size > (limit := self._settings.max_input_size):
            return _too_large(f"{path} has {size >> 20} MiB, and this site takes {limit >> 20}")
        # The key includes the times of change, so a file that has changed is fetched again.
        identity = [transfer.endpoint, path, source.files, source.algorithm, *source.checksums]
        key = transfer.cache_key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        kept = self._cache.find(key)
        if kept is not None and kept.verdict is not None:
            transfer.copy = None
            if _size_at(hpc, self._context.path(kept.verdict.source)) == size:
                return kept.verdict
            kept = None  # a purge has removed it, or a node that found it damaged
        copy = self._copies.get(kept.folder) if kept else None
        if kept is None or copy is None:
            if refusal := self._refusal(transfer, size):
                return _too_large(refusal)
            fetched = _size_at(hpc, self._context.path(layout.staged(kept.folder))) if kept else 0
            self._make_room(key, size, size - (fetched or 0))
            resume, kept = kept is not None, kept or self._cache.put(key, size)
            copy = self._copies[kept.folder] = self._new_copy(source, kept.folder, resume)
        transfer.copy = copy
        failed = advance(self._queue, transfer, copy, SessionPair(source.storage, hpc))
        files = [file for item in copy.items for file in item.files or ()]
        if not source.is_unchanged(files):  # What was copied may be a file that this owner may not read.
            del self._copies[kept.folder]
            self._cache.put(key, size)
            return _restart(transfer, "changed, or failed its checksum," if source.checksums else "changed")
        if failed:
            del self._copies[kept.folder]
            if failed[0].failed_step == WRITE:
                raise self._cannot_write(failed[0], key, size)
            return TransferResult(failed[0].error)
        result = _result(kept.folder, source, files, size)
        self._cache.put(key, size, kept.folder, result)
        return result

    def _new_copy(self, source: Source, folder: str, resume: bool) -> Copy:
        if not (source.checksums and all(source.checksums)):
            _let_the_second_pass(source.files)
        top = self._context.path(_data(folder))
        items = [CopyItem(file.path, f"{top}/{file.name}".rstrip("/"), listed=[_entry(file)]) for file in source.files]
        return Copy(items, source.algorithm, folder, resume=resume)

    def _refusal(self, transfer: Transfer, size: int) -> str:
        """Why no wait would bring enough room."""
        needed = size + self._queue.fetched_size(transfer)
        limits = {"INPUT_CACHE_SIZE is": self._settings.input_cache_size, "its quota is": self._context.quota()}
        for words, limit in limits.items():
            if 0 < limit < needed:
                subject = f"{transfer.paths[0]} {'needs' if needed == size else 'and the other inputs need'}"
                return f"{subject} {needed >> 20} MiB on the shared filesystem, and {words} {limit >> 20}"
        return ""

    def _make_room(self, key: str, size: int, to_come: int) -> None:
        """An input must not take the room that the nodes need for their reports and their output either."""
        free = self._queue.free_space
        lacking = to_come - (math.inf if free is None else free - self._settings.min_free_space / 2)
        fits, freed = self._evict(key, size, lacking)
        if not fits:  # Jobs that each hold a part of their inputs could wait for each other without end.
            text = f"the inputs in use leave no room for {size >> 20} MiB within INPUT_CACHE_SIZE"
            raise Postponed(text, errno.ENOSPC, is_urgent=True, rerun=True)
        if freed < lacking:
            self._cache.unreserve(key)
            raise Postponed(f"No space left on the shared filesystem for an input of {size >> 20} MiB", errno.ENOSPC)

    def _evict(self, key: str, size: int, wanted: float) -> tuple[bool, int]:
        """Reserve room in the cache, and free the `wanted` bytes. Returns whether it fits, and the bytes freed."""
        context, began = self._context, self._cache.now()
        keys = {transfer.cache_key for transfer in self._queue.in_use()}
        fits, evicted = self._cache.reserve(key, size, wanted, keys, context.inputs_in_use(), began)
        folders = [context.path(layout.staged(folder)) for folder in evicted]
        for start in range(0, len(folders), _MAX_REMOVALS):
            context.shell.run(["rm", "-rf", "--", *folders[start : start + _MAX_REMOVALS]])
        if self._queue.free_space is not None:
            self._queue.free_space += sum(evicted.values())
        return fits, sum(evicted.values())

    def _cannot_write(self, item: CopyItem, key: str, size: int) -> Postponed:
        """Other users may soon make room on a full filesystem, but a quota that the cache does not fill stays full."""
        number = item.errno
        freed = self._evict(key, size, size)[1] if number in (errno.ENOSPC, errno.EDQUOT) else 0
        is_lasting = number in (errno.EDQUOT, errno.EFBIG, errno.ENAMETOOLONG) and not freed
        return Postponed(item.error, number, is_urgent=is_lasting)


def _restart(transfer: Transfer, what: str) -> TransferResult:
    transfer.restarts += 1
    if transfer.restarts < _MAX_RESTARTS:
        raise Postponed(f"{transfer.paths[0]} has {what} while it was copied")
    return TransferResult(f"cannot read {transfer.paths[0]}: it has {what} during each of {_MAX_RESTARTS} copies")


def _result(folder: str, source: Source, files: Sequence[CopyFile], size: int) -> TransferResult:
    checksum, top = fingerprint(sorted(file.checksum for file in files if file.size != FOLDER)), files[0]
    result = TransferResult("", False, _data(folder), size, top.mode, top.size == FOLDER, source.algorithm, checksum)
    if result.is_folder or not source.checksums:
        return result
    adler32 = whole_adler32(top.piece_digests, size)
    return result._replace(changed=source.files[0].status.changed // SECOND, adler32=adler32)


def _too_large(text: str) -> TransferResult:
    return TransferResult(text, errno=errno.EDQUOT)


def _data(folder: str) -> str:
    return f"{layout.staged(folder)}/data"


def _let_the_second_pass(files: Sequence[InputFile]) -> None:
    """Where times are whole seconds, a change in the second of the last one would not show in the cache's key."""
    times = [file.status.changed for file in files if file.size != FOLDER]
    if any(changed % SECOND == 0 and changed / SECOND > time.time() - _CLOCK_SKEW for changed in times):
        time.sleep(1)


def _entry(file: InputFile) -> Entry:
    return "", file.size, file.status.mode & 0o777, file.status.changed


def _size_at(storage: Storage, path: str) -> int | None:
    entries = storage.each(storage.walk, [(path,)])[0]
    return None if isinstance(entries, Problem) else sum(max(size, 0) for _, size, _, _ in entries)
