"""Allocated, claimed and used core-hours. This module does no I/O."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

from condor_hooks.accounting import identity
from condor_hooks.bridge.ledger import FINISHED, Entry
from condor_hooks.provision.budget import allocation_of, overlap, period
from condor_hooks.provision.records import Charge

Charges = Mapping[tuple[str, str], Charge]  # by site and allocation
UNKNOWN, IDLE = "(unknown)", "(idle)"  # in place of a value that an attempt would give
RowKey = tuple[str, ...]  # the period's first day, and the value of each key


class UsageQuery(NamedTuple):
    period: str
    by: Sequence[str]  # the keys by which rows are grouped
    since: float
    until: float


@dataclass
class CoreHours:
    allocated: float = 0.0
    claimed: float = 0.0
    used: float = 0.0
    wasted: float = 0.0  # claimed by attempts that did not finish
    attempts: int = 0  # Each counts in the period in which it began.
    charged: float = 0.0  # the allocated hours at their price, in the unit of the budget
    data_wait: float = 0.0  # in which jobs held their cores and waited for input, before an attempt or in it


def tabulate(
    entries: Iterable[Entry], charges: Charges, vo_of: Callable[[Entry], str], query: UsageQuery
) -> dict[RowKey, CoreHours]:
    """An allocation belongs to no VO or owner, so in each period its hours are divided in proportion to the claims."""
    table: dict[RowKey, CoreHours] = collections.defaultdict(CoreHours)
    claims: dict[tuple[str, ...], dict[RowKey, float]] = collections.defaultdict(dict)
    for entry in entries:
        values = [_value(entry, key, vo_of) or UNKNOWN for key in query.by]
        for index, (day, seconds) in enumerate(_parts(entry.began, entry.ended, query)):
            row, claimed = (day, *values), entry.cpus * seconds / 3600
            hours = table[row]
            hours.claimed += claimed
            hours.used += claimed and claimed * entry.cpu_seconds / entry.claimed
            hours.wasted += claimed * (entry.outcome not in ("", *FINISHED))
            hours.data_wait += entry.cpus * entry.data_wait / 3600 * (index == 0 and entry.began >= query.since)
            hours.attempts += index == 0 and entry.began >= query.since
            if claimed:
                shares = claims[day, entry.site, entry.allocation]
                shares[row] = shares.get(row, 0.0) + claimed
    for (site, name), charge in charges.items():
        allocation = allocation_of(name)
        own = {"site": site, "node_type": charge.node_type, "allocation": allocation}
        for day, seconds in _parts(charge.started, charge.ended, query):
            shares = claims.get((day, site, allocation)) or {(day, *(own.get(key, IDLE) for key in query.by)): 1.0}
            for row, share in shares.items():
                hours, part = table[row], seconds / 3600 * share / sum(shares.values())
                hours.allocated += charge.cores * part
                hours.charged += part * charge.price.rate if charge.price else 0.0
    return dict(sorted(table.items()))


def _value(entry: Entry, key: str, vo_of: Callable[[Entry], str]) -> str:
    if key == "vo":
        return vo_of(entry)
    if key == "outcome":
        return entry.outcome or "running"
    if key == "subject":
        return identity.subject(entry)
    if key in ("owner", "group"):
        return identity.attributes(entry).get("Owner" if key == "owner" else "AcctGroup", "")
    return str(getattr(entry, key))


def _parts(began: float, ended: float, query: UsageQuery) -> Iterator[tuple[str, float]]:
    """Each period that this span touches, with the seconds that lie in it."""
    span = max(began, query.since), min(ended, query.until)
    at = span[0]
    while at < span[1] or (at == began == ended < query.until):
        bounds = period(query.period, at)
        yield datetime.fromtimestamp(bounds[0], timezone.utc).date().isoformat(), overlap(bounds, span)
        at = bounds[1]
