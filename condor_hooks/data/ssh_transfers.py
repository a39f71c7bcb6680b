"""The transfers with a storage host that speaks SSH, under the site's key."""

from __future__ import annotations

import contextlib

from condor_hooks.common.disk import FOLDER, Problem
from condor_hooks.common.errors import StoreError
from condor_hooks.data import inputs
from condor_hooks.data.copy import READ, Copy, CopyItem, SessionPair, temporary
from condor_hooks.data.fetcher import Fetcher, Source
from condor_hooks.data.outputs import OutputGuard
from condor_hooks.data.permissions import Permissions
from condor_hooks.data.records import PartialFiles
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.storage.base import Storage
from condor_hooks.data.transfer_queue import IN, Transfer
from condor_hooks.data.turns import SourceDamaged, TransferContext, advance, failure, hpc_session
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import TransferResult
from condor_hooks.ssh import LinkDown


class SshTransfers:
    def __init__(self, context: TransferContext, settings: TransferSettings, fetcher: Fetcher) -> None:
        self._context, self._settings, self._fetcher = context, settings, fetcher

    def move(self, transfer: Transfer) -> TransferResult:
        pool = self._context.endpoints[transfer.endpoint]
        with contextlib.ExitStack() as taken:
            try:
                storage = taken.enter_context(pool.take())
            except LinkDown as error:
                if cause := pool.endpoint.permanent_cause(error):
                    return TransferResult(cause)
                raise
            hpc = taken.enter_context(hpc_session(self._context))
            return (self._fetch if transfer.direction == IN else self._send)(transfer, storage, hpc)

    def _fetch(self, transfer: Transfer, storage: Storage, hpc: Storage) -> TransferResult:
        (path,), algorithm = transfer.paths, self._settings.storage_checksum
        try:
            files = inputs.survey(self._permissions(transfer, storage), path)
        except OSError as error:
            return failure(f"cannot read {path}", error)
        source = Source(storage, files, algorithm, (), lambda _: inputs.is_unchanged(storage, files))
        return self._fetcher.fetch(transfer, source, hpc)

    def _send(self, transfer: Transfer, storage: Storage, hpc: Storage) -> TransferResult:
        name, request, partials = transfer.name, transfer.request, self._context.partials
        guard, targets = OutputGuard(self._permissions(transfer, storage), request.algorithm), []
        for path, target in zip(transfer.paths, guard.targets(transfer.paths, request.parcels)):
            if isinstance(target, Problem):
                return TransferResult(f"cannot write {path}: {target.text}")
            targets.append(target)
        if transfer.copy is None or not {item.target for item in transfer.copy.items} <= {*targets}:
            folder = self._context.path(layout.staged(name))
            items = [
                CopyItem(f"{folder}/{file.name}", path, (file.size if file.checksum else FOLDER, file.checksum))
                for file, path in zip(request.parcels, targets)
            ]
            transfer.copy = Copy(items, request.algorithm, name, resume=name in partials)
        record = PartialFiles(transfer.endpoint, [temporary(path, name) for path in targets])
        if (earlier := partials.get(name)) != record:
            if earlier is not None and earlier.endpoint == record.endpoint:  # a link on the way has changed since
                storage.remove(sorted({*earlier.paths} - {*record.paths}))
            partials[name] = record
        failed = advance(self._context.queue, transfer, transfer.copy, SessionPair(hpc, storage), guard.commit)
        with contextlib.suppress(StoreError):  # the sweeper removes the record later
            del partials[name]
        for item in failed:
            if item.failed_step != READ:
                return TransferResult(item.error)
        if not failed:
            return TransferResult(size=sum(file.size for file in request.parcels))
        again = [CopyItem(item.source, item.target, item.expected) for item in failed]
        transfer.copy = Copy(again, request.algorithm, name)
        raise SourceDamaged(failed[0].error)

    def _permissions(self, transfer: Transfer, storage: Storage) -> Permissions:
        prefixes, records = self._settings.storage, self._context.owners
        return Permissions(storage, transfer.endpoint, prefixes, transfer.owner, records, transfer.paths)
