"""The transfers with a grid server, under the job's own credential or else the site's."""

from __future__ import annotations

import contextlib
import errno
import functools
import secrets
import stat
import time
from collections.abc import Iterator, Mapping, Sequence

from condor_hooks.common.disk import FOLDER, SECOND
from condor_hooks.common.errors import Error, StoreError
from condor_hooks.data.areas import Areas
from condor_hooks.data.copy import CopyFile, temporary, whole_adler32
from condor_hooks.data.credentials import ANONYMOUS, Credential, JobCredentials
from condor_hooks.data.fetcher import Fetcher, Source
from condor_hooks.data.grid.access import GridAccess
from condor_hooks.data.grid.base import GridStorage, Unreadable
from condor_hooks.data.grid.upload import Upload
from condor_hooks.data.records import PartialFiles
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.storage import urls
from condor_hooks.data.transfer_queue import EXAMINE, OUT, Transfer
from condor_hooks.data.turns import Postponed, TransferContext, check_wanted, failure, hpc_session, pace
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import FOR_CHECKSUM, FOR_CREATION, FOR_READ, TransferResult
from condor_hooks.ssh import LinkDown


class GridTransfers:
    def __init__(self, context: TransferContext, settings: TransferSettings, fetcher: Fetcher) -> None:
        self._context, self._settings, self._fetcher = context, settings, fetcher

    def move(self, transfer: Transfer) -> TransferResult:
        try:
            credential, is_own = self._credential(transfer)
        except Error as error:
            return TransferResult(str(error), errno=errno.EACCES)
        result = (self._send if transfer.direction == OUT else self._read)(transfer)
        if result.error and result.errno == errno.EACCES:
            if self._valid_credential(transfer)[0] != credential:
                raise Postponed(result.error, errno.EACCES)
            whose = "the job's own" if is_own else "no" if credential == ANONYMOUS else "the site's"
            return result._replace(error=f"{result.error} (with {whose} credential)")
        return result

    def _valid_credential(self, transfer: Transfer) -> tuple[Credential, bool]:
        credential, is_own = self._credential(transfer)
        if credential.expires < time.time():
            text = f"the {'job' if is_own else 'site'}'s token has expired, and has not been renewed"
            raise Postponed(text, errno.EACCES, is_urgent=True)
        return credential, is_own

    def _credential(self, transfer: Transfer) -> tuple[Credential, bool]:
        """The newest, and whether it is the job's own."""
        url = transfer.request.url or transfer.request.parcels[0].url
        own = (transfer.credentials or JobCredentials(ANONYMOUS, {})).for_service(urls.service(url))
        return (own, True) if own != ANONYMOUS else (self._context.grid.site_credential(), False)

    @contextlib.contextmanager
    def _access(self, transfer: Transfer) -> Iterator[GridAccess]:
        credential, is_own = self._valid_credential(transfer)
        take = functools.partial(self._context.grid.take, transfer.endpoint)
        anonymous = None if credential == ANONYMOUS else functools.partial(take, ANONYMOUS)
        areas = Areas(transfer.endpoint, self._settings.storage, transfer.owner)
        with take(credential) as storage:
            access = GridAccess(storage, areas, self._context.owners, is_own, anonymous)
            access.may_replace = transfer.request.purpose != FOR_CREATION
            yield access

    def _read(self, transfer: Transfer) -> TransferResult:
        (path,), purpose = transfer.paths, transfer.request.purpose
        try:
            with self._access(transfer) as access:
                if transfer.lane == EXAMINE:
                    return _examine(access, path, with_checksum=purpose == FOR_CHECKSUM)
                found = access.survey(path, takes_folders=purpose != FOR_READ)
                checksums = {file.path: checksum for file, checksum in found.items() if file.size != FOLDER}
                agrees = functools.partial(_agrees, access.storage, checksums)
                source = Source(access.storage, [*found], "adler32", [*checksums.values()], agrees)
                with hpc_session(self._context) as hpc:
                    return self._fetcher.fetch(transfer, source, hpc)
        except Unreadable as error:
            return TransferResult(str(error), errno=error.errno)
        except OSError as error:
            return failure(f"cannot read {path}", error)

    def _send(self, transfer: Transfer) -> TransferResult:
        context, request = self._context, transfer.request
        folder, path = context.path(layout.staged(transfer.name)), transfer.paths[0]
        waiting = [*zip(transfer.paths, request.parcels)][transfer.stored :]
        try:
            with hpc_session(context) as hpc:
                connect = functools.partial(self._access, transfer)
                upload = Upload(connect, hpc, folder, request.algorithm, pace(context.queue, transfer))
                for path, file in waiting:
                    check_wanted(transfer)
                    upload.check(path, file)
                if (earlier := context.partials.get(transfer.name)) and earlier.endpoint == transfer.endpoint:
                    upload.take_up(earlier, waiting)
                aside = self._new_temporary_names(transfer, [path for path, _ in waiting])
                for (path, file), name in zip(waiting, aside):
                    check_wanted(transfer)
                    upload.store(path, name, file)
                    transfer.stored += 1
                    context.queue.reached(transfer, transfer.stored)
        except Exception as error:
            self._remove_temporary_file(transfer, len(waiting), is_down=isinstance(error, LinkDown))
            if isinstance(error, OSError):
                return failure(f"cannot write {path}", error)
            raise
        with contextlib.suppress(StoreError):  # the sweeper removes the record later
            del context.partials[transfer.name]
        return TransferResult(size=sum(file.size for file in request.parcels))

    def _new_temporary_names(self, transfer: Transfer, targets: Sequence[str]) -> list[str]:
        """Each turn has its own, since a credential that may create a file need not be able to replace one."""
        token = secrets.token_hex(8)
        names = [temporary(target, token) for target in targets]
        self._context.partials[transfer.name] = PartialFiles(transfer.endpoint, names, token)
        return names

    def _remove_temporary_file(self, transfer: Transfer, count: int, is_down: bool) -> None:
        """Of the turn's `count` names, only one can exist. The sweeper would not have the job's credential."""
        partials = self._context.partials
        if (record := partials.get(transfer.name)) is None or record.endpoint != transfer.endpoint:
            return
        place = transfer.stored - (len(transfer.paths) - count)
        left = record.paths[place : place + 1] if len(record.paths) == count else record.paths
        with contextlib.suppress(Error, OSError):
            partials[transfer.name] = record._replace(paths=left)
            if not (is_down and transfer.wanted):
                with self._access(transfer) as access:
                    access.storage.remove(left)


def _examine(access: GridAccess, path: str, with_checksum: bool) -> TransferResult:
    status, checksum = access.examine(path, with_checksum)
    is_folder = stat.S_ISDIR(status.mode)
    if with_checksum and not checksum:
        raise OSError(errno.EISDIR if is_folder else errno.ENOTSUP, "the server has no adler32 checksum of it")
    return TransferResult(size=status.size, is_folder=is_folder, changed=status.changed // SECOND, adler32=checksum)


def _agrees(storage: GridStorage, checksums: Mapping[str, str | None], files: Sequence[CopyFile]) -> bool:
    """Whether each whole copy has the server's checksum. Without one, the file is read a second time."""
    return all(
        whole_adler32(file.piece_digests, file.size)
        == (checksums[file.source] or storage.whole_checksum(file.source, file.size))
        for file in files
        if file.is_done and file.size != FOLDER
    )
