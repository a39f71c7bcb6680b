"""Which transfers are wanted, and whose turn it is. It does no remote I/O, and serves any thread.

An owner is an attempt or a plugin. It says again and again all that it wants, which is also how the queue
is filled after a restart. A lane is one direction to one storage host, and serves its owners in turn.
"""

from __future__ import annotations

import collections
import logging
import math
import posixpath
import random
import re
import threading
import time
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field

from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.text import bytes_of, printable
from condor_hooks.data.copy import Copy
from condor_hooks.data.records import TransferTotals
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.storage import urls
from condor_hooks.protocol.archive import check_name
from condor_hooks.protocol.messages import CHECKSUMS, TransferRequest, TransferResult

log = logging.getLogger(__name__)
OUT, IN = "out", "in"
_LONGEST_PAUSE = 60
_RATE_WINDOW = 60


@dataclass(eq=False)
class Transfer:
    owner: str
    number: str
    stage: TransferRequest
    asked: float
    endpoint: str = ""
    paths: list[str] = field(default_factory=list)  # there, for the input or for each parcel
    verdict: TransferResult | None = None
    wanted: bool = True
    not_before: float = 0.0
    failures: int = 0  # since it last made progress
    trouble: str = ""
    active: float = 0.0
    # The mover's, from one turn to the next:
    copy: Copy | None = None
    key: str = ""  # on the shelf
    doubted: float = math.inf  # since when the shared filesystem has shown a wrong source

    @property
    def name(self) -> str:
        return f"{self.owner}.{self.number}"

    @property
    def direction(self) -> str:
        return IN if self.stage.url else OUT


@dataclass
class _Lane:
    limit: int
    waiting: dict[str, collections.deque[Transfer]] = field(default_factory=dict)  # by owner, the next first
    active: dict[Transfer, float] = field(default_factory=dict)  # each with its start

    def take(self, now: float) -> Transfer | None:
        if len(self.active) >= self.limit:
            return None
        # One that wants what is being fetched waits for that, and then finds it there.
        fetching = {transfer.paths[0] for transfer in self.active if transfer.direction == IN}
        for owner, transfers in self.waiting.items():
            for transfer in transfers:
                if transfer.not_before <= now and transfer.paths[0] not in fetching:
                    self.remove(transfer)
                    if transfers:
                        self.waiting[owner] = self.waiting.pop(owner)
                    self.active[transfer] = now
                    return transfer
        return None

    def add(self, transfer: Transfer) -> None:
        self.waiting.setdefault(transfer.owner, collections.deque()).append(transfer)

    def remove(self, transfer: Transfer) -> None:
        self.waiting[transfer.owner].remove(transfer)
        if not self.waiting[transfer.owner]:
            del self.waiting[transfer.owner]


class TransferQueue:
    def __init__(
        self,
        settings: TransferSettings,
        tallies: MutableMapping[str, TransferTotals],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._tallies, self._clock = settings, tallies, clock
        self._changed = threading.Condition()
        self._owners: dict[str, dict[str, Transfer]] = {}
        self._leases: dict[str, float] = {}
        limits = {OUT: settings.max_stage_out, IN: settings.max_stage_in}
        self._lanes = {(host, way): _Lane(limits[way]) for host in settings.endpoints for way in limits}
        self._moved: dict[str, collections.deque[tuple[float, int]]] = {way: collections.deque() for way in limits}
        self.free_space: int | None = None  # on the shared filesystem

    def want(self, owner: str, stages: Mapping[str, TransferRequest], lease: float = 0.0) -> dict[str, TransferResult]:
        """Replace what this owner wants, for good or for a time. Returns the verdicts so far."""
        with self._changed:
            before = self._owners.pop(owner, {})
            now = {number: before[number] for number in before if before[number].stage == stages.get(number)}
            for number in before.keys() - now.keys():
                self._cancel(before[number])
            now.update({number: self._enter(owner, number, stages[number]) for number in stages if number not in now})
            self._leases.pop(owner, None)
            if now:
                self._owners[owner] = now
                if lease:
                    self._leases[owner] = self._clock() + lease
            return {number: transfer.verdict for number, transfer in now.items() if transfer.verdict}

    def waits(self, owner: str) -> bool:
        with self._changed:
            return any(transfer.verdict is None for transfer in self._owners.get(owner, {}).values())

    def wait(self, owner: str, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.waits(owner), seconds)

    def take(self, seconds: float = 0.0, alone: bool = False) -> Transfer | None:
        """The next transfer to run, if there is one in that time. If `alone`, no two run at once."""
        with self._changed:
            for owner in [owner for owner, end in self._leases.items() if end < self._clock()]:
                self.want(owner, {})
            return self._changed.wait_for(lambda: self._next(alone), seconds)

    def moved(self, transfer: Transfer, size: int) -> None:
        with self._changed:
            self._moved[transfer.direction].append((self._clock(), size))
            transfer.failures, transfer.trouble = 0, ""

    def postpone(self, transfer: Transfer, trouble: str) -> None:
        """Give up the turn, and try again later, however often."""
        with self._changed:
            lane = self._leave(transfer)
            if transfer.wanted:
                if trouble != transfer.trouble:
                    log.warning("transfer %s waits: %s", transfer.name, printable(trouble))
                transfer.failures, transfer.trouble = transfer.failures + 1, trouble
                longest = min(2.0 ** min(transfer.failures - 1, 10), _LONGEST_PAUSE)
                transfer.not_before = self._clock() + random.uniform(longest / 2, longest)
                lane.add(transfer)

    def finish(self, transfer: Transfer, verdict: TransferResult) -> None:
        with self._changed:
            self._leave(transfer)
            self._judge(transfer, verdict)

    def in_use(self) -> list[Transfer]:
        """Those that are wanted, and those that have yet to stop."""
        with self._changed:
            wanted = [transfer for transfers in self._owners.values() for transfer in transfers.values()]
            return wanted + [one for lane in self._lanes.values() for one in lane.active if not one.wanted]

    @property
    def problem(self) -> str:
        """Why no new job should match."""
        with self._changed:
            owners = {owner for lane in self._lanes.values() for owner in lane.waiting}
        if len(owners) >= self._settings.max_backlog:
            return f"at least {self._settings.max_backlog} jobs wait in the transfer queue"
        if self.free_space is not None and self.free_space < self._settings.min_free_space:
            return f"the shared filesystem has less than {self._settings.min_free_space >> 20} MiB free"
        return ""

    def statistics(self) -> dict[str, object]:
        with self._changed:
            return {
                "problem": self.problem,
                "free_bytes": self.free_space,
                **{way: self._figures(way, self._clock()) for way in self._moved},
            }

    def _figures(self, direction: str, now: float) -> dict[str, object]:
        lanes = [lane for (_, way), lane in self._lanes.items() if way == direction]
        pending = [transfer for lane in lanes for transfers in lane.waiting.values() for transfer in transfers]
        tally, moved = self._tallies.get(direction, TransferTotals()), self._moved[direction]
        while moved and moved[0][0] < now - _RATE_WINDOW:
            moved.popleft()
        return {
            "pending": len(pending),
            "active": sum(len(lane.active) for lane in lanes),
            "done": tally.done,
            "failed": tally.failed,
            "shared": tally.shared,
            "bytes_per_second": sum(size for _, size in moved) // _RATE_WINDOW,
            "waiting_seconds": round(tally.waited, 1),
            "active_seconds": round(tally.active, 1),
            "longest_wait": round(max((now - transfer.asked for transfer in pending), default=0), 1),
            "trouble": next((printable(transfer.trouble) for transfer in pending if transfer.trouble), ""),
        }

    def _enter(self, owner: str, number: str, stage: TransferRequest) -> Transfer:
        transfer = Transfer(owner, number, stage, self._clock())
        try:
            transfer.endpoint, transfer.paths = self._admit(number, stage)
        except (Error, Refused, UnicodeError) as error:
            self._judge(transfer, TransferResult(str(error)))
        else:
            self._lanes[transfer.endpoint, transfer.direction].add(transfer)
            self._changed.notify_all()
        return transfer

    def _admit(self, number: str, stage: TransferRequest) -> tuple[str, list[str]]:
        """A job may have written any of this."""
        wanted = [stage.url] if stage.url else [parcel.url for parcel in stage.parcels]
        found = [urls.admit(url, self._settings.storage) for url in wanted]
        bytes_of("".join(wanted))  # which fails for text that stands for no bytes
        for parcel, url in zip(stage.parcels, found):
            check_name(parcel.name)
            if parcel.checksum:  # its temporary name lies beside it
                urls.admit(f"scp://{url.host}{posixpath.dirname(url.path)}", self._settings.storage)
        plain = re.fullmatch(r"[0-9]{1,9}", number) and (stage.url or stage.algorithm in CHECKSUMS)
        if not plain or len({url.host for url in found}) != 1:
            raise Error("the request for a transfer is malformed")
        return found[0].host, [url.path for url in found]

    def _next(self, alone: bool) -> Transfer | None:
        if alone and any(lane.active for lane in self._lanes.values()):
            return None
        for name, lane in self._lanes.items():
            if transfer := lane.take(self._clock()):
                self._lanes[name] = self._lanes.pop(name)
                return transfer
        return None

    def _cancel(self, transfer: Transfer) -> None:
        transfer.wanted = False
        if transfer.verdict is None:
            lane = self._lanes[transfer.endpoint, transfer.direction]
            if transfer not in lane.active:
                lane.remove(transfer)

    def _leave(self, transfer: Transfer) -> _Lane:
        lane = self._lanes[transfer.endpoint, transfer.direction]
        transfer.active += self._clock() - lane.active.pop(transfer)
        self._changed.notify_all()
        return lane

    def _judge(self, transfer: Transfer, verdict: TransferResult) -> None:
        waited = max(0.0, self._clock() - transfer.asked - transfer.active)
        shared = transfer.direction == IN and not verdict.error and transfer.copy is None
        transfer.verdict = verdict._replace(error=verdict.error[-2000:], waited=waited, active=transfer.active)
        transfer.copy = None
        change = TransferTotals(not verdict.error, bool(verdict.error), shared, waited, transfer.active)
        before = self._tallies.get(transfer.direction, TransferTotals())
        self._tallies[transfer.direction] = TransferTotals._make(map(sum, zip(before, change)))
        if verdict.error:
            log.warning("transfer %s failed: %s", transfer.name, printable(verdict.error))
