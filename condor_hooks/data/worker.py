"""Runs the transfers. Each piece passes through the daemon's memory, from one SSH session into another."""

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
from collections.abc import Callable, Mapping, MutableMapping

from condor_hooks.common import disk
from condor_hooks.common.disk import FOLDER, Entry, Fault
from condor_hooks.common.errors import Error
from condor_hooks.data.copy import READ, WRITE, Copy, Ends, Item, temporary
from condor_hooks.data.input_cache import InputCache
from condor_hooks.data.records import PartialFiles
from condor_hooks.data.sessions import SessionPool
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.storage.base import Store
from condor_hooks.data.storage.scp import permanent
from condor_hooks.data.transfer_queue import IN, Transfer, TransferQueue
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import TransferResult
from condor_hooks.ssh import LinkDown

log = logging.getLogger(__name__)


class _Later(Error):
    """The trouble is the supercomputer's, and no job is held for that."""


class TransferWorker:
    def __init__(
        self,
        settings: TransferSettings,
        patience: float,
        root: str,
        backlog: TransferQueue,
        shelf: InputCache,
        partials: MutableMapping[str, PartialFiles],
        hpc: SessionPool,
        endpoints: Mapping[str, SessionPool],
    ) -> None:
        self._settings, self._patience, self._root = settings, patience, root
        self._backlog, self._shelf, self._partials = backlog, shelf, partials
        self._hpc, self._endpoints = hpc, endpoints
        # Transfers of one input take turns at one copy, or each would leave temporary files in the other's result.
        self._fetches: MutableMapping[str, Copy] = weakref.WeakValueDictionary()

    def run(self, tell: Callable[[str], None]) -> None:
        """`tell` is given the owner of each transfer that has its verdict."""
        while True:
            # On a person's link, the rendezvous leaves one of sshd's ten sessions.
            transfer = self._backlog.take(0.5, alone=self._hpc.login.is_shared)
            if transfer is not None:
                threading.Thread(target=self._attend, args=(transfer, tell), daemon=True).start()
            for sessions in (self._hpc, *self._endpoints.values()):
                sessions.close_if_idle()

    def _attend(self, transfer: Transfer, tell: Callable[[str], None]) -> None:
        try:
            verdict = self._move(transfer)
        except Exception as error:
            if not isinstance(error, (LinkDown, _Later)):  # such as nonsense from a server
                log.exception("ERROR: transfer %s", transfer.name)
            self._backlog.postpone(transfer, str(error) or repr(error))
        else:
            self._backlog.finish(transfer, verdict)
            tell(transfer.owner)

    def _move(self, transfer: Transfer) -> TransferResult:
        endpoint = self._endpoints[transfer.endpoint]
        with contextlib.ExitStack() as taken:
            try:
                storage = taken.enter_context(endpoint.take())
            except LinkDown as error:
                cause = permanent(endpoint.login, error)
                if not cause:
                    raise
                return TransferResult(cause) if transfer.direction == IN else self._failed(transfer, cause)
            hpc = taken.enter_context(self._hpc.take())
            return (
                self._fetch(transfer, storage, hpc) if transfer.direction == IN else self._send(transfer, hpc, storage)
            )

    def _send(self, transfer: Transfer, hpc: Store, storage: Store) -> TransferResult:
        name, stage = transfer.name, transfer.stage
        if transfer.copy is None:
            folder = self._path(layout.staged(name))
            items = [
                Item(f"{folder}/{one.name}", path, expected=(one.size if one.checksum else FOLDER, one.checksum))
                for one, path in zip(stage.parcels, transfer.paths)
            ]
            transfer.copy = Copy(items, stage.algorithm, name, resume=name in self._partials)
        self._partials[name] = PartialFiles(transfer.endpoint, [temporary(path, name) for path in transfer.paths])
        failed = self._advance(transfer, transfer.copy, Ends(hpc, storage))
        del self._partials[name]
        for item in failed:
            if item.step != READ:
                return self._failed(transfer, item.error)
        if not failed:
            return TransferResult(size=sum(parcel.size for parcel in stage.parcels))
        # A shared filesystem may show a file late, or in part.
        transfer.doubted = min(transfer.doubted, time.monotonic())
        if time.monotonic() > transfer.doubted + self._patience:
            return TransferResult(failed[0].error, rerun=True)
        transfer.copy = Copy([Item(one.source, one.target, one.expected) for one in failed], stage.algorithm, name)
        raise _Later(failed[0].error)

    def _failed(self, transfer: Transfer, error: str) -> TransferResult:
        if not self._settings.keep_failed_output:
            return TransferResult(error)
        self._shelf.keep_output(transfer.name)
        return TransferResult(error, source=self._path(layout.staged(transfer.name)))

    def _fetch(self, transfer: Transfer, storage: Store, hpc: Store) -> TransferResult:
        (path,), algorithm = transfer.paths, self._settings.storage_checksum
        (found,) = storage.survey([path])
        if isinstance(found, Fault):
            return TransferResult(f"cannot read {path}: {found.text}")
        size = _size(found)
        if size > self._settings.max_input_size:
            return TransferResult(
                f"{path} has {size >> 20} MiB, and this site takes {self._settings.max_input_size >> 20}"
            )
        # With the times in the key, a file that has changed is another file.
        key = hashlib.sha256(json.dumps([transfer.endpoint, path, found, algorithm]).encode()).hexdigest()
        transfer.key, kept = key, self._shelf.find(key)
        if kept is not None and kept.verdict is not None:
            transfer.copy = None
            if not isinstance(hpc.survey([self._path(kept.verdict.source)])[0], Fault):
                return kept.verdict
            kept = None  # a node has found it damaged
        folder = (kept or self._shelf.put(key)).folder
        source = f"{layout.staged(folder)}/data"
        copy = self._fetches.get(folder)
        if copy is None:
            self._check_room(size, self._path(layout.staged(folder)), hpc)
            copy = Copy([Item(path, self._path(source))], algorithm, folder, resume=kept is not None)
        transfer.copy = self._fetches[folder] = copy
        (item,) = copy.items
        if self._advance(transfer, copy, Ends(storage, hpc)):
            del self._fetches[folder]
            if item.step == WRITE:
                raise _Later(item.error)
            return TransferResult(item.error)
        files = item.files or []
        checksum = disk.fingerprint(sorted(file.checksum for file in files if file.size != FOLDER))
        verdict = TransferResult("", False, source, size, files[0].mode, files[0].size == FOLDER, algorithm, checksum)
        self._shelf.put(key, folder, verdict)
        return verdict

    def _check_room(self, size: int, folder: str, hpc: Store) -> None:
        """An input must not take the room that the nodes need for their reports and their output."""
        free = self._backlog.free_space
        room = math.inf if free is None else free - self._settings.min_free_space / 2
        if size > room:
            (there,) = hpc.survey([folder])
            if isinstance(there, Fault) or size - _size(there) > room:
                raise _Later(f"No space left on the shared filesystem for an input of {size >> 20} MiB")

    def _advance(self, transfer: Transfer, copy: Copy, ends: Ends) -> list[Item]:
        """Returns the items that have failed."""
        counted = copy.sent

        def sessions(_: int) -> Ends:
            nonlocal counted
            if copy.sent > counted:
                self._backlog.moved(transfer, copy.sent - counted)
                counted = copy.sent
            if not transfer.wanted:
                raise _Later("it is no longer wanted")
            return ends

        copy.advance(sessions, 1)
        if copy.leftovers():
            ends.target.remove(copy.leftovers())
        return [item for item in copy.items if item.error]

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name)


def _size(entries: list[Entry]) -> int:
    return sum(max(size, 0) for _, size, _, _ in entries)
