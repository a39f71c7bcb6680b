"""Allocated, claimed and used core-hours. This module does no I/O."""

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


class UsageQuery(NamedTuple):
    period: str
    by: Collection[str]  # the fields of RowKey by which rows are grouped
    since: float
    until: float


class RowKey(NamedTuple):
    """A field that the query is not grouped by is empty."""

    period: str  # its first day
    site: str
    node_type: str
    vo: str


@dataclass
class CoreHours:
    allocated: float = 0.0
    claimed: float = 0.0
    used: float = 0.0
    wasted: float = 0.0  # claimed by attempts that did not finish
    attempts: int = 0  # Each counts in the period in which it began.


def tabulate(
    entries: Iterable[Entry], charges: Charges, vo_of: Callable[[Entry], str], query: UsageQuery
) -> dict[RowKey, CoreHours]:
    """An allocation belongs to no VO, so in each period its hours are divided in proportion to the VOs' claims."""
    table: dict[RowKey, CoreHours] = collections.defaultdict(CoreHours)
    claims: dict[tuple[str, ...], dict[str, float]] = collections.defaultdict(dict)

    def row(day: str, **names: str) -> CoreHours:
        return table[RowKey(day, **{field: name * (field in query.by) for field, name in names.items()})]

    for entry in entries:
        vo = vo_of(entry) or UNKNOWN
        for index, (day, seconds) in enumerate(_parts(entry.began, entry.ended, query)):
            hours, claimed = row(day, site=entry.site, node_type=entry.node_type, vo=vo), entry.cpus * seconds / 3600
            hours.claimed += claimed
            hours.used += claimed and claimed * entry.cpu_seconds / entry.claimed
            hours.wasted += claimed * (entry.outcome not in ("", *FINISHED))
            hours.attempts += index == 0 and entry.began >= query.since
            if claimed:
                shares = claims[day, entry.site, entry.allocation]
                shares[vo] = shares.get(vo, 0.0) + claimed
    for (site, allocation), charge in charges.items():
        for day, seconds in _parts(charge.started, charge.ended, query):
            shares = claims.get((day, site, allocation)) or {IDLE: 1.0}
            for vo, share in shares.items():
                hours = row(day, site=site, node_type=charge.node_type, vo=vo)
                hours.allocated += charge.cores * seconds / 3600 * share / sum(shares.values())
    return dict(sorted(table.items()))


def _parts(began: float, ended: float, query: UsageQuery) -> Iterator[tuple[str, float]]:
    """Each period that this span touches, with the seconds that lie in it."""
    span = max(began, query.since), min(ended, query.until)
    at = span[0]
    while at < span[1] or (at == began == ended < query.until):
        bounds = period(query.period, at)
        yield datetime.fromtimestamp(bounds[0], timezone.utc).date().isoformat(), overlap(bounds, span)
        at = bounds[1]
