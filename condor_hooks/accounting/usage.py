"""Allocated, claimed and used core-hours. It does no I/O."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

from condor_hooks.bridge.ledger import FINISHED, Entry
from condor_hooks.provision.budget import overlap, period
from condor_hooks.provision.records import Charge

Charges = Mapping[tuple[str, str], Charge]  # by site and allocation
UNKNOWN, IDLE = "(unknown)", "(idle)"  # in place of a VO


class Question(NamedTuple):
    period: str
    by: Collection[str]  # of Key's fields
    since: float
    until: float


class Key(NamedTuple):
    """A field that the question does not ask for is empty."""

    period: str  # its first day
    site: str
    node_type: str
    vo: str


@dataclass
class Hours:
    allocated: float = 0.0
    claimed: float = 0.0
    used: float = 0.0
    wasted: float = 0.0  # claimed by attempts that did not finish
    attempts: int = 0  # each in the period in which it began


def tabulate(
    entries: Iterable[Entry], charges: Charges, vo_of: Callable[[Entry], str], question: Question
) -> dict[Key, Hours]:
    """An allocation is nobody's, so in each period its hours are shared out as its cores were claimed."""
    table: dict[Key, Hours] = collections.defaultdict(Hours)
    claims: dict[tuple[str, ...], dict[str, float]] = collections.defaultdict(dict)

    def row(day: str, **names: str) -> Hours:
        return table[Key(day, **{field: name * (field in question.by) for field, name in names.items()})]

    for entry in entries:
        vo = vo_of(entry) or UNKNOWN
        for index, (day, seconds) in enumerate(_parts(entry.began, entry.ended, question)):
            hours, claimed = row(day, site=entry.site, node_type=entry.node_type, vo=vo), entry.cpus * seconds / 3600
            hours.claimed += claimed
            hours.used += claimed and claimed * entry.cpu_seconds / entry.claimed
            hours.wasted += claimed * (entry.outcome not in ("", *FINISHED))
            hours.attempts += index == 0 and entry.began >= question.since
            if claimed:
                shares = claims[day, entry.site, entry.allocation]
                shares[vo] = shares.get(vo, 0.0) + claimed
    for (site, allocation), charge in charges.items():
        for day, seconds in _parts(charge.started, charge.ended, question):
            shares = claims.get((day, site, allocation)) or {IDLE: 1.0}
            for vo, share in shares.items():
                hours = row(day, site=site, node_type=charge.node_type, vo=vo)
                hours.allocated += charge.cores * seconds / 3600 * share / sum(shares.values())
    return dict(sorted(table.items()))


def _parts(began: float, ended: float, question: Question) -> Iterator[tuple[str, float]]:
    """Each period that this span touches, with the seconds that lie in it."""
    span = max(began, question.since), min(ended, question.until)
    at = span[0]
    while at < span[1] or (at == began == ended < question.until):
        bounds = period(question.period, at)
        yield datetime.fromtimestamp(bounds[0], timezone.utc).date().isoformat(), overlap(bounds, span)
        at = bounds[1]
