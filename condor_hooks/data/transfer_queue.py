"""Which transfers are wanted, and whose turn it is. Any thread may call it, and only `save_totals` does I/O.

A requester is an attempt or a plugin. It states all that it wants again and again, which also fills the queue after
a restart. Each storage host has a queue for each direction, which serves its requesters in turn.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import logging
import math
import posixpath
import random
import re
import threading
import time
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field

from condor_hooks.common.backoff import backoff
from condor_hooks.common.errors import Error, Refused, StoreError
from condor_hooks.common.text import bytes_of, printable
from condor_hooks.data import prefixes
from condor_hooks.data.bandwidth import Bandwidth
from condor_hooks.data.copy import Copy
from condor_hooks.data.credentials import JobCredentials
from condor_hooks.data.owners import NOBODY, Owner
from condor_hooks.data.records import TransferTotals
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.storage import urls
from condor_hooks.protocol.archive import check_name
from condor_hooks.protocol.messages import (
    CHECKSUMS,
    FOR_CHECKSUM,
    FOR_STATUS,
    PURPOSES,
    TransferRequest,
    TransferResult,
)
from condor_hooks.status.statistics import DirectionStatistics, TransferStatistics

log = logging.getLogger(__name__)
OUT, IN = "out", "in"
EXAMINE = "examine"  # A question about a file has a queue of its own, so that it waits for no copy.
NUMBER = re.compile(r"[0-9]{1,9}")  # of a transfer, among those of its requester
_LONGEST_PAUSE = 60
_RATE_WINDOW = 60


@dataclass(eq=False)
class Transfer:
    requester: str
    owner: Owner
    number: str
    request: TransferRequest
    asked: float
    endpoint: str = ""
    paths: list[str] = field(default_factory=list)  # on the storage host, of the input or of each output file
    result: TransferResult | None = None
    wanted: bool = True
    not_before: float = 0.0
    failures: int = 0  # since it last made progress
    problem: str = ""
    active: float = 0.0  # seconds
    credentials: JobCredentials | None = None  # the newest that its job has
    furthest: int = 0  # that any of its turns has come
    stuck_since: float = math.inf
    # What the worker keeps from one turn to the next:
    copy: Copy | None = None
    stored: int = 0  # how many of its files a grid server has
    cache_key: str = ""
    restarts: int = 0  # how often its input has changed in mid-copy
    unreadable_since: float = math.inf  # since when the shared filesystem has shown a wrong source

    @property
    def name(self) -> str:
        return f"{self.requester}.{self.number}"

    @property
    def direction(self) -> str:
        return IN if self.request.url else OUT

    @property
    def lane(self) -> str:
        return EXAMINE if self.request.url and self.request.purpose in (FOR_STATUS, FOR_CHECKSUM) else self.direction


@dataclass
class _HostQueue:
    """The transfers of one storage host in one direction."""

    limit: int
    waiting: dict[str, collections.deque[Transfer]] = field(default_factory=dict)  # by requester, the next first
    active: dict[Transfer, float] = field(default_factory=dict)  # each with its start

    @property
    def backlog(self) -> set[str]:
        """The requesters that wait. Another try of a transfer that has failed is a part of that wait."""
        return {*self.waiting, *(transfer.requester for transfer in self.active if transfer.failures)}

    def take(self, now: float) -> Transfer | None:
        if len(self.active) >= self.limit:
            return None
        # A transfer of an input that is being fetched waits for that, and then finds it in the cache.
        fetching = {transfer.paths[0] for transfer in self.active if transfer.direction == IN}
        for requester, transfers in self.waiting.items():
            for transfer in transfers:
                if transfer.not_before <= now and transfer.paths[0] not in fetching:
                    self.remove(transfer)
                    if transfers:
                        self.waiting[requester] = self.waiting.pop(requester)
                    self.active[transfer] = now
                    return transfer
        return None

    def add(self, transfer: Transfer) -> None:
        self.waiting.setdefault(transfer.requester, collections.deque()).append(transfer)

    def remove(self, transfer: Transfer) -> None:
        self.waiting[transfer.requester].remove(transfer)
        if not self.waiting[transfer.requester]:
            del self.waiting[transfer.requester]


class TransferQueue:
    def __init__(
        self,
        settings: TransferSettings,
        stored_totals: MutableMapping[str, TransferTotals],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._stored_totals, self._clock = settings, stored_totals, clock
        self._changed = threading.Condition()
        self._requesters: dict[str, dict[str, Transfer]] = {}
        self._leases: dict[str, float] = {}
        limits = {OUT: settings.max_stage_out, IN: settings.max_stage_in}
        lanes = {**limits, EXAMINE: settings.max_stage_in}
        self._queues = {(host, lane): _HostQueue(lanes[lane]) for host in settings.endpoints for lane in lanes}
        self._moved = {way: collections.Counter[int]() for way in limits}  # the bytes of each second
        self._bandwidth = Bandwidth(
            settings.bandwidth, {OUT: settings.output_share, IN: 100 - settings.output_share}, clock
        )
        self._totals = {way: stored_totals.get(way, TransferTotals()) for way in limits}
        self.free_space: int | None = None  # on the shared filesystem

    def want(
        self,
        requester: str,
        requests: Mapping[str, TransferRequest],
        owner: Owner = NOBODY,
        lease: float = 0.0,
        credentials: JobCredentials | None = None,
    ) -> dict[str, TransferResult]:
        """Replace what this requester wants, for good or for `lease` seconds. Returns the results so far."""
        with self._changed:
            before = self._requesters.pop(requester, {})
            kept = {number: before[number] for number in before if before[number].request == requests.get(number)}
            for number in before.keys() - kept.keys():
                self._cancel(before[number])
            new = {
                number: self._enter(requester, owner, number, requests[number])
                for number in requests
                if number not in kept
            }
            for transfer in (kept | new).values():
                if transfer.credentials != credentials:  # It may have been waiting for these.
                    transfer.credentials, transfer.not_before = credentials, 0.0
            refused = [transfer for transfer in new.values() if transfer.result]
            self._leases.pop(requester, None)
            if requests:
                self._requesters[requester] = kept | new
                if lease:
                    self._leases[requester] = self._clock() + lease
            results = {number: transfer.result for number, transfer in (kept | new).items() if transfer.result}
        for transfer in refused:
            _log_failure(transfer)
        return results

    def renew(self, prefix: str, lease: float) -> None:
        """Keep for longer the requests of those whose names begin so."""
        with self._changed:
            self._leases.update((name, self._clock() + lease) for name in [*self._leases] if name.startswith(prefix))

    def take_over(self, prefix: str) -> list[TransferResult]:
        """End the requests of those whose names begin so, and return their results."""
        with self._changed:
            names = [name for name in self._leases if name.startswith(prefix)]
            results = [transfer.result for name in names for transfer in self._requesters[name].values()]
            for name in names:
                self.want(name, {})
        return [*filter(None, results)]

    def fetched_size(self, transfer: Transfer) -> int:
        """That of the other inputs which its job needs in the cache at the same time."""
        # The hook's files for xrootd come on top of the plugin's. The names of both begin with the job's uid.
        prefix = transfer.requester.partition("-")[0] + "-" if transfer.request.purpose else transfer.requester
        with self._changed:
            names = [name for name in self._leases if name.startswith(prefix)]
            others = [other for name in names for other in self._requesters[name].values()]
            return sum({other.result.source: other.result.size for other in others if other.result}.values())

    def waits(self, requester: str) -> bool:
        with self._changed:
            return any(transfer.result is None for transfer in self._requesters.get(requester, {}).values())

    def wait(self, requester: str, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.waits(requester), seconds)

    def take(self, seconds: float = 0.0, alone: bool = False) -> Transfer | None:
        """The next transfer to run, if there is one in that time. If `alone`, no two run at once."""
        with self._changed:
            for requester in [requester for requester, end in self._leases.items() if end < self._clock()]:
                self.want(requester, {})
            return self._changed.wait_for(lambda: self._next(alone), seconds)

    def moved(self, transfer: Transfer, size: int) -> float:
        """Count some bytes. Returns the seconds to wait before the next."""
        with self._changed:
            self._moved[transfer.direction][int(self._clock())] += size
        return self._bandwidth.delay(transfer.direction, size)

    def reached(self, transfer: Transfer, amount: int) -> None:
        """A copy that starts anew and fails at the same place makes no progress."""
        with self._changed:
            if amount > transfer.furthest:
                transfer.furthest, transfer.stuck_since = amount, math.inf
                transfer.failures, transfer.problem = 0, ""

    def stuck_for(self, transfer: Transfer) -> float:
        return self._clock() - transfer.stuck_since

    def postpone(self, transfer: Transfer, problem: str, is_excused: bool = False) -> None:
        """End the transfer's turn. It is tried again later. A wait that `is_excused` does not count as stuck."""
        if transfer.wanted and problem != transfer.problem:
            log.warning("transfer %s waits: %s", transfer.name, printable(problem))
        with self._changed:
            queue = self._leave(transfer)
            if transfer.wanted:
                transfer.failures, transfer.problem = transfer.failures + 1, problem
                transfer.stuck_since = math.inf if is_excused else min(transfer.stuck_since, self._clock())
                pause = backoff(transfer.failures, 1, _LONGEST_PAUSE)
                transfer.not_before = self._clock() + random.uniform(pause / 2, pause)
                queue.add(transfer)

    def finish(self, transfer: Transfer, result: TransferResult) -> None:
        with self._changed:
            self._leave(transfer)
            self._record(transfer, result)
        _log_failure(transfer)

    def save_totals(self) -> None:
        """Store the counters. They are only statistics, so no transfer waits for this, and it may fail."""
        for direction, totals in self._totals.items():
            if totals != self._stored_totals.get(direction, TransferTotals()):
                with contextlib.suppress(StoreError):
                    self._stored_totals[direction] = totals

    def in_use(self) -> list[Transfer]:
        """The transfers that are wanted, and those that have yet to stop."""
        with self._changed:
            wanted = [transfer for transfers in self._requesters.values() for transfer in transfers.values()]
            active = [transfer for queue in self._queues.values() for transfer in queue.active]
            return wanted + [transfer for transfer in active if not transfer.wanted]

    @property
    def problem(self) -> str:
        """Why no new job should match."""
        if self.backlog(OUT) >= self._settings.max_backlog:
            return f"at least {self._settings.max_backlog} jobs wait in the transfer queue"
        if self.free_space is not None and self.free_space < self._settings.min_free_space:
            return f"the shared filesystem has less than {self._settings.min_free_space >> 20} MiB free"
        return ""

    @property
    def read_problem(self) -> str:
        """Why no new job that reads from the storage should match."""
        limit = min(self._settings.max_read_backlog, self._settings.max_backlog)
        return f"at least {limit} jobs wait for input in the transfer queue" if self.backlog(IN) >= limit else ""

    def backlog(self, lane: str) -> int:
        with self._changed:
            return len({name for (_, its), queue in self._queues.items() if its == lane for name in queue.backlog})

    def statistics(self) -> TransferStatistics:
        with self._changed:
            directions = {direction: self._figures(direction, self._clock()) for direction in self._totals}
            return TransferStatistics(self.problem, self.free_space, directions, self.read_problem)

    def _figures(self, direction: str, now: float) -> DirectionStatistics:
        queues = [queue for (_, way), queue in self._queues.items() if way == direction]
        pending = [transfer for queue in queues for transfers in queue.waiting.values() for transfer in transfers]
        totals, moved = self._totals[direction], self._moved[direction]
        for second in [second for second in moved if second < now - _RATE_WINDOW]:
            del moved[second]
        return DirectionStatistics(
            pending=len(pending),
            active=sum(len(queue.active) for queue in queues),
            done=totals.done,
            failed=totals.failed,
            shared=totals.shared,
            bytes_per_second=sum(moved.values()) // _RATE_WINDOW,
            waiting_seconds=round(totals.waited, 1),
            active_seconds=round(totals.active, 1),
            longest_wait=round(max((now - transfer.asked for transfer in pending), default=0), 1),
            trouble=next((printable(transfer.problem) for transfer in pending if transfer.problem), ""),
        )

    def _enter(self, requester: str, owner: Owner, number: str, request: TransferRequest) -> Transfer:
        transfer = Transfer(requester, owner, number, request, self._clock())
        try:
            transfer.endpoint, transfer.paths = self._admit(owner, number, request)
        except (Error, Refused, UnicodeError) as error:
            self._record(transfer, TransferResult(str(error), errno=errno.EACCES))
        else:
            self._queues[transfer.endpoint, transfer.lane].add(transfer)
            self._changed.notify_all()
        return transfer

    def _admit(self, owner: Owner, number: str, request: TransferRequest) -> tuple[str, list[str]]:
        """Check a request, any part of which a job may have written. Returns its host, and its paths there."""
        wanted = [request.url] if request.url else [file.url for file in request.parcels]
        allowed = prefixes.for_owner(self._settings.storage, owner)
        found = [prefixes.admit(url, allowed, is_output=not request.url) for url in wanted]
        bytes_of("".join(wanted))  # which fails for text that stands for no bytes
        for file, url in zip(request.parcels, found):
            check_name(file.name)
            if file.checksum:  # its temporary name lies beside it
                prefixes.admit(str(url._replace(path=posixpath.dirname(url.path))), allowed)
        well_formed = NUMBER.fullmatch(number) and (request.url or request.algorithm in CHECKSUMS)
        fits_purpose = request.purpose is None or (
            request.purpose in PURPOSES and all(url.protocol == urls.XROOTD for url in found)
        )
        if not (well_formed and fits_purpose) or len({url.endpoint for url in found}) != 1:
            raise Error("the request for a transfer is malformed")
        return found[0].endpoint, [url.path for url in found]

    def _next(self, alone: bool) -> Transfer | None:
        if alone and any(queue.active for queue in self._queues.values()):
            return None
        for name, queue in self._queues.items():
            if transfer := queue.take(self._clock()):
                self._queues[name] = self._queues.pop(name)
                return transfer
        return None

    def _cancel(self, transfer: Transfer) -> None:
        transfer.wanted = False
        if transfer.result is None:
            queue = self._queues[transfer.endpoint, transfer.lane]
            if transfer not in queue.active:
                queue.remove(transfer)

    def _leave(self, transfer: Transfer) -> _HostQueue:
        queue = self._queues[transfer.endpoint, transfer.lane]
        transfer.active += self._clock() - queue.active.pop(transfer)
        self._changed.notify_all()
        return queue

    def _record(self, transfer: Transfer, result: TransferResult) -> None:
        waited = max(0.0, self._clock() - transfer.asked - transfer.active)
        shared = transfer.direction == IN and not result.error and transfer.copy is None
        if transfer.request.purpose is None:  # An agent that asks so may not know the newer fields.
            result = result._replace(errno=None, changed=None, adler32=None)
        transfer.result = result._replace(error=result.error[-2000:], waited=waited, active=transfer.active)
        transfer.copy = None
        if transfer.lane == EXAMINE:
            return
        change = TransferTotals(not result.error, bool(result.error), shared, waited, transfer.active)
        self._totals[transfer.direction] = TransferTotals._make(map(sum, zip(self._totals[transfer.direction], change)))


def _log_failure(transfer: Transfer) -> None:
    if transfer.result and transfer.result.error and transfer.lane != EXAMINE:
        log.warning("transfer %s failed: %s", printable(transfer.name), printable(transfer.result.error))
