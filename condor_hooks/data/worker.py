"""Gives the transfers their turns. Each piece passes through the daemon's memory, from one session into another."""

from __future__ import annotations

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Callable

from condor_hooks.common.durations import format_duration
from condor_hooks.common.errors import Error, StoreError
from condor_hooks.data.fetcher import Fetcher
from condor_hooks.data.grid.transfers import GridTransfers
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.ssh_transfers import SshTransfers
from condor_hooks.data.transfer_queue import OUT, Transfer
from condor_hooks.data.turns import Postponed, SourceDamaged, SupercomputerAway, TransferContext
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import TransferResult
from condor_hooks.ssh import LinkDown

log = logging.getLogger(__name__)
_IDLE_TIME = 60.0  # after which the links to a server are dropped
_URGENT_STALLS = 5  # so many times STALL_TIMEOUT is the longest wait of an xrootd client, or for a renewed token


class TransferWorker:
    def __init__(
        self, context: TransferContext, settings: TransferSettings, patience: float, alone: Callable[[], bool]
    ) -> None:
        """An output may look wrong for `patience` seconds. While `alone` says so, one transfer runs at a time."""
        self._context, self._settings, self._patience, self._alone = context, settings, patience, alone
        self._queue, self._cache, fetcher = context.queue, context.cache, Fetcher(context, settings)
        self._ssh, self._grid = SshTransfers(context, settings, fetcher), GridTransfers(context, settings, fetcher)

    def run(self, on_result: Callable[[str], None]) -> None:
        while True:
            transfer = self._queue.take(0.5, self._alone())
            if transfer is not None:
                threading.Thread(target=self.attempt, args=(transfer, on_result), daemon=True).start()
            self._queue.save_totals()
            self._context.grid.disconnect_if_idle(_IDLE_TIME)
            for pool in self._context.pools:
                pool.disconnect_if_idle(_IDLE_TIME)

    def attempt(self, transfer: Transfer, on_result: Callable[[str], None]) -> None:
        """Run a transfer until it ends, and then give its requester to `on_result`, or until it has to wait."""
        try:
            result = self._settled(transfer, self._move(transfer))
        except Exception as error:
            if not isinstance(error, (LinkDown, Error)):  # such as nonsense from a server
                log.exception("ERROR: transfer %s", transfer.name)
            self._queue.postpone(
                transfer, str(error) or repr(error), isinstance(error, (SupercomputerAway, StoreError))
            )
        else:
            self._queue.finish(transfer, result)
            on_result(transfer.requester)

    def keep_output(self, name: str, result: TransferResult) -> TransferResult:
        """An output that could not be stored stays on the shared filesystem, for rescue."""
        if not self._settings.keep_failed_output:
            return result
        self._cache.keep_output(name)
        return result._replace(source=self._context.path(layout.staged(name)))

    def _move(self, transfer: Transfer) -> TransferResult:
        """Raises what has gone wrong, unless the transfer has waited long enough."""
        try:
            return (self._ssh if transfer.endpoint in self._context.endpoints else self._grid).move(transfer)
        except SourceDamaged as error:  # A shared filesystem may show a file late, or in part.
            transfer.unreadable_since = min(transfer.unreadable_since, time.monotonic())
            if time.monotonic() > transfer.unreadable_since + self._patience:
                return TransferResult(str(error), rerun=True)
            raise
        except (LinkDown, Postponed) as error:
            cause = error if isinstance(error, Postponed) else Postponed(str(error), errno.EHOSTUNREACH)
            longest = self._settings.max_transfer_wait
            if cause.is_urgent or transfer.request.purpose:
                longest = min(longest, _URGENT_STALLS * self._settings.stall_timeout)
            if self._queue.stuck_for(transfer) < longest:
                raise
            return cause.result._replace(error=f"{cause}, and that has lasted for {format_duration(longest)}")

    def _settled(self, transfer: Transfer, result: TransferResult) -> TransferResult:
        if transfer.direction != OUT or result.rerun:
            return result
        if result.error:
            return self.keep_output(transfer.name, result)
        with contextlib.suppress(StoreError):  # It has been stored after a release.
            self._cache.forget_output(transfer.name)
        return result
