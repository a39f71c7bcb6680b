"""Runs the transfers. Each piece passes through the daemon's memory, from one session into another."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import math
import posixpath
import threading
import time
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

from condor_hooks.common.disk import FOLDER, SECOND, Entry, Problem, fingerprint
from condor_hooks.common.errors import Error, StoreError
from condor_hooks.data import inputs
from condor_hooks.data.copy import READ, WRITE, Commit, Copy, CopyItem, SessionPair, commit_files, temporary
from condor_hooks.data.input_cache import InputCache
from condor_hooks.data.outputs import OutputGuard
from condor_hooks.data.owners import OwnerRecords
from condor_hooks.data.permissions import Permissions
from condor_hooks.data.records import PartialFiles
from condor_hooks.data.sessions import EndpointPool
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.storage.base import Storage
from condor_hooks.data.transfer_queue import IN, Transfer, TransferQueue
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import TransferResult
from condor_hooks.ssh import LinkDown

log = logging.getLogger(__name__)
_IDLE_TIME = 60.0  # after which the links to a server are dropped
_MAX_RESTARTS = 3
_CLOCK_SKEW = 60  # the most by which a storage host's clock is expected to be behind


class TransferContext(NamedTuple):
    """What the worker and the sweeper of one site share."""

    root: str  # the rendezvous directory, which holds the staging area
    queue: TransferQueue
    cache: InputCache
    partials: MutableMapping[str, PartialFiles]  # by transfer
    hpc: EndpointPool
    endpoints: Mapping[str, EndpointPool]  # by storage host
    owners: OwnerRecords

    @property
    def pools(self) -> list[EndpointPool]:
        return [self.hpc, *self.endpoints.values()]


class _Postponed(Error):
    """The problem lies with the supercomputer, so the transfer waits and its job is not held."""


class TransferWorker:
    def __init__(
        self, context: TransferContext, settings: TransferSettings, patience: float, alone: Callable[[], bool]
    ) -> None:
        """An output may look wrong for `patience` seconds. While `alone` says so, one transfer runs at a time."""
        self._context, self._settings, self._patience, self._alone = context, settings, patience, alone
        self._queue, self._cache = context.queue, context.cache
        # Transfers of one input take turns at one copy, or each would leave temporary files in the other's result.
        self._fetches: MutableMapping[str, Copy] = weakref.WeakValueDictionary()

    def run(self, on_result: Callable[[str], None]) -> None:
        while True:
            transfer = self._queue.take(0.5, self._alone())
            if transfer is not None:
                threading.Thread(target=self.attempt, args=(transfer, on_result), daemon=True).start()
            self._queue.save_totals()
            for pool in self._context.pools:
                pool.disconnect_if_idle(_IDLE_TIME)

    def attempt(self, transfer: Transfer, on_result: Callable[[str], None]) -> None:
        """Run a transfer until it ends, and then give its requester to `on_result`, or until it has to wait."""
        try:
            result = self._move(transfer)
        except Exception as error:
            if not isinstance(error, (LinkDown, Error)):  # such as nonsense from a server
                log.exception("ERROR: transfer %s", transfer.name)
            self._queue.postpone(transfer, str(error) or repr(error))
        else:
            self._queue.finish(transfer, result)
            on_result(transfer.requester)

    def _move(self, transfer: Transfer) -> TransferResult:
        pool = self._context.endpoints[transfer.endpoint]
        with contextlib.ExitStack() as taken:
            try:
                storage = taken.enter_context(pool.take())
            except LinkDown as error:
                cause = pool.endpoint.permanent_cause(error)
                if not cause:
                    raise
                return TransferResult(cause) if transfer.direction == IN else self.keep_output(transfer.name, cause)
            hpc = taken.enter_context(self._context.hpc.take())
            return (self._fetch if transfer.direction == IN else self._send)(transfer, storage, hpc)

    def _send(self, transfer: Transfer, storage: Storage, hpc: Storage) -> TransferResult:
        name, request, partials = transfer.name, transfer.request, self._context.partials
        guard, targets = OutputGuard(self._permissions(transfer, storage), request.algorithm), []
        for path, target in zip(transfer.paths, guard.targets(transfer.paths, request.parcels)):
            if isinstance(target, Problem):
                return self.keep_output(transfer.name, f"cannot write {path}: {target.text}")
            targets.append(target)
        if transfer.copy is None or not {item.target for item in transfer.copy.items} <= {*targets}:
            folder = self._path(layout.staged(name))
            items = [
                CopyItem(f"{folder}/{file.name}", path, (file.size if file.checksum else FOLDER, file.checksum))
                for file, path in zip(request.parcels, targets)
            ]
            transfer.copy = Copy(items, request.algorithm, name, resume=name in partials)
        record = PartialFiles(transfer.endpoint, [temporary(path, name) for path in targets])
        if (earlier := partials.get(name)) != record:
            if earlier is not None:  # a link on the way has changed since
                storage.remove(sorted({*earlier.paths} - {*record.paths}))
            partials[name] = record
        failed = self._advance(transfer, transfer.copy, SessionPair(hpc, storage), guard.commit)
        with contextlib.suppress(StoreError):  # the sweeper removes the record later
            del partials[name]
        for item in failed:
            if item.failed_step != READ:
                return self.keep_output(transfer.name, item.error)
        if not failed:
            return TransferResult(size=sum(file.size for file in request.parcels))
        # A shared filesystem may show a file late, or in part.
        transfer.unreadable_since = min(transfer.unreadable_since, time.monotonic())
        if time.monotonic() > transfer.unreadable_since + self._patience:
            return TransferResult(failed[0].error, rerun=True)
        again = [CopyItem(item.source, item.target, item.expected) for item in failed]
        transfer.copy = Copy(again, request.algorithm, name)
        raise _Postponed(failed[0].error)

    def keep_output(self, name: str, error: str) -> TransferResult:
        """The result of an output that could not be stored. It stays on the shared filesystem, for rescue."""
        if not self._settings.keep_failed_output:
            return TransferResult(error)
        self._cache.keep_output(name)
        return TransferResult(error, source=self._path(layout.staged(name)))

    def _fetch(self, transfer: Transfer, storage: Storage, hpc: Storage) -> TransferResult:
        (path,), algorithm, limit = transfer.paths, self._settings.storage_checksum, self._settings.max_input_size
        try:  # This comes before the cache, so a kept copy goes only to an owner who may read the files now.
            found = inputs.survey(self._permissions(transfer, storage), path)
        except OSError as error:
            return TransferResult(f"cannot read {path}: {error.strerror}")
        size = sum(max(file.size, 0) for file in found)
        if size > limit:
            return TransferResult(f"{path} has {size >> 20} MiB, and this site takes {limit >> 20}")
        # The key includes the times of change, so a file that has changed is fetched again.
        key = hashlib.sha256(json.dumps([transfer.endpoint, path, found, algorithm]).encode()).hexdigest()
        transfer.cache_key = key
        kept = self._cache.find(key)
        if kept is not None and kept.verdict is not None:
            transfer.copy = None
            if not isinstance(_walk(hpc, self._path(kept.verdict.source)), Problem):
                return kept.verdict
            kept = None  # a node has found it damaged, and has removed it
        folder = (kept or self._cache.put(key)).folder
        source = f"{layout.staged(folder)}/data"
        copy = self._fetches.get(folder)
        if copy is None:
            self._check_room(size, self._path(layout.staged(folder)), hpc)
            _let_the_second_pass(found)
            items = [
                CopyItem(file.path, self._path(f"{source}/{file.name}".rstrip("/")), listed=[_entry(file)])
                for file in found
            ]
            copy = Copy(items, algorithm, folder, resume=kept is not None)
        transfer.copy = self._fetches[folder] = copy
        failed = self._advance(transfer, copy, SessionPair(storage, hpc))
        if not inputs.is_unchanged(storage, found):  # What was copied may be a file that this owner may not read.
            del self._fetches[folder]
            self._cache.put(key)
            transfer.restarts += 1
            if transfer.restarts >= _MAX_RESTARTS:
                return TransferResult(f"cannot read {path}: it has changed during each of {_MAX_RESTARTS} copies")
            raise _Postponed(f"{path} has changed while it was copied")
        if failed:
            del self._fetches[folder]
            if failed[0].failed_step == WRITE:
                raise _Postponed(failed[0].error)
            return TransferResult(failed[0].error)
        files = [file for item in copy.items for file in item.files or ()]
        checksum = fingerprint(sorted(file.checksum for file in files if file.size != FOLDER))
        result = TransferResult("", False, source, size, files[0].mode, files[0].size == FOLDER, algorithm, checksum)
        self._cache.put(key, folder, result)
        return result

    def _permissions(self, transfer: Transfer, storage: Storage) -> Permissions:
        prefixes, records = self._settings.storage, self._context.owners
        return Permissions(storage, transfer.endpoint, prefixes, transfer.owner, records, transfer.paths)

    def _check_room(self, size: int, folder: str, hpc: Storage) -> None:
        """An input must not take the room that the nodes need for their reports and their output."""
        free = self._queue.free_space
        room = math.inf if free is None else free - self._settings.min_free_space / 2
        if size > room:
            fetched = _walk(hpc, folder)
            if isinstance(fetched, Problem) or size - _size(fetched) > room:
                raise _Postponed(f"No space left on the shared filesystem for an input of {size >> 20} MiB")

    def _advance(
        self, transfer: Transfer, copy: Copy, pair: SessionPair, commit: Commit = commit_files
    ) -> list[CopyItem]:
        """Returns the items that have failed."""
        counted = copy.sent

        def before_each_step(_: int) -> SessionPair:
            nonlocal counted
            if copy.sent > counted:
                self._queue.moved(transfer, copy.sent - counted)
                counted = copy.sent
            if not transfer.wanted:
                raise _Postponed("it is no longer wanted")
            return pair

        copy.advance(before_each_step, 1, commit)
        if copy.leftovers():
            pair.target.remove(copy.leftovers())
        return [item for item in copy.items if item.error]

    def _path(self, name: str) -> str:
        return posixpath.join(self._context.root, name)


def _let_the_second_pass(files: Sequence[inputs.InputFile]) -> None:
    """Where times are whole seconds, a change in the second of the last one would not show in the cache's key."""
    times = [file.status.changed for file in files if file.size != FOLDER]
    if any(changed % SECOND == 0 and changed / SECOND > time.time() - _CLOCK_SKEW for changed in times):
        time.sleep(1)


def _entry(file: inputs.InputFile) -> Entry:
    return "", file.size, file.status.mode & 0o777, file.status.changed


def _walk(storage: Storage, path: str) -> Sequence[Entry] | Problem:
    return storage.each(storage.walk, [(path,)])[0]


def _size(entries: Sequence[Entry]) -> int:
    return sum(max(size, 0) for _, size, _, _ in entries)
