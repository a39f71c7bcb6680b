"""What allocations cost, the calendar by which a budget counts them, and the sums of those that have ended."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping
from datetime import datetime, timedelta, timezone

from condor_hooks.provision.records import (
    CORE_HOURS,
    GPU_HOURS,
    GRANT,
    NODE_HOURS,
    RECENT,
    Allocation,
    Charge,
    Price,
    Reading,
    Size,
    Tally,
    Terms,
)
from condor_hooks.provision.settings import NodeType

Span = tuple[float, float]
KEEP = 400 * 86400
READING = "spent"  # the key of the one Reading
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_RECOUNT_INTERVAL = 3600


def period(name: str, now: float) -> Span:
    """The start and the end of the period that holds this time. A week starts on Monday."""
    day = datetime.fromtimestamp(now, timezone.utc).replace(hour=0, minute=0, second=0, microsecond=0)
    if name in _MONTHS:
        first = (day.month - 1) // _MONTHS[name] * _MONTHS[name]
        years, month = divmod(first + _MONTHS[name], 12)
        start, end = day.replace(month=first + 1, day=1), day.replace(year=day.year + years, month=month + 1, day=1)
    else:
        start = day - timedelta(day.weekday() if name == "week" else 0)
        end = start + timedelta(7 if name == "week" else 1)
    return start.timestamp(), end.timestamp()


def window(terms: Terms, now: float) -> Span:
    """The span to which the budget's amount applies at this time."""
    return (terms.start, terms.end) if terms.period == GRANT else period(terms.period, now)


def overlap(span: Span, other: Span) -> float:
    return max(0.0, min(span[1], other[1]) - max(span[0], other[0]))


def keep_since(budgets: Iterable[Terms], now: float) -> float:
    """What has ended before this time may be forgotten. A grant needs all of its own history."""
    return min([now - KEEP, *(terms.start for terms in budgets if terms.period == GRANT)])


def in_unit(size: Size, unit: str) -> int:
    return {CORE_HOURS: size.cores, NODE_HOURS: size.nodes, GPU_HOURS: size.gpus}[unit]


def rate(record: Allocation | Charge, unit: str, node_types: Mapping[str, NodeType]) -> float:
    """The budget's hours that each hour of an allocation costs.

    An allocation keeps its price. One that has none in this unit is priced by the present knobs, which also stand in
    for the nodes and GPUs that version 0.1.0 did not record.
    """
    if record.price is not None and record.price.unit == unit:
        return record.price.rate
    node_type = node_types.get(record.node_type)
    node_cpus = node_type.node_cpus if node_type else min((kind.node_cpus for kind in node_types.values()), default=1)
    nodes = record.nodes or (record.size if isinstance(record, Allocation) else -(-record.cores // node_cpus))
    gpus = record.gpus if record.gpus is not None else nodes * node_type.node_gpus if node_type else 0
    return in_unit(Size(record.cores, nodes, gpus), unit) * (node_type.charge_factor if node_type else 1.0)


def price(terms: Terms, size: Size, factor: float) -> Price | None:
    """Without a budget nothing has a price yet, so that the factors of a later one apply."""
    return Price(terms.unit, factor, factor * in_unit(size, terms.unit)) if terms.hours else None


def cost(charges: Iterable[Charge], span: Span, unit: str, node_types: Mapping[str, NodeType]) -> float:
    return sum((rate(charge, unit, node_types) * overlap(charge.span, span) for charge in charges), 0.0)


def part_name(allocation: str, nodes: int) -> str:
    """Of the charge for what an allocation gave back when it had so many nodes."""
    return f"{allocation}+{nodes}"


def allocation_of(charge_name: str) -> str:
    return charge_name.partition("+")[0]


def core_seconds(charges: Iterable[Charge], span: Span) -> float:
    return sum((charge.cores * overlap(charge.span, span) for charge in charges), 0.0)


class Budget:
    """What the allocations that have ended were charged."""

    def __init__(
        self,
        terms: Terms,
        node_types: Mapping[str, NodeType],
        charges: MutableMapping[str, Charge],
        readings: MutableMapping[str, Reading],
    ) -> None:
        self._terms, self._node_types, self._charges, self._readings = terms, node_types, charges, readings
        self._counted: tuple[float, Tally] | None = None

    def add(self, allocation: str, charge: Charge) -> None:
        if allocation not in self._charges:
            self._charges[allocation] = charge
            if self._counted is not None:
                self._counted = self._with(*self._counted, [charge])

    def count(self, now: float) -> tuple[float, Tally]:
        """The core-seconds in the budget's present window, and what they have cost."""
        last = self._counted[1].counted if self._counted else 0.0
        is_fresh = 0 <= now - last < _RECOUNT_INTERVAL and window(self._terms, now) == window(self._terms, last)
        if self._counted is None or not is_fresh:
            self._counted = self._with(0.0, Tally(self._terms, self._reading(now), now, now), [*self._charges.values()])
            oldest = keep_since([self._terms], now)
            for name in [name for name, charge in self._charges.items() if charge.ended < oldest]:
                del self._charges[name]
        return self._counted

    def _reading(self, now: float) -> Reading:
        """BUDGET_SPENT includes all that the bridge had used when the figure was new, so that time is stored."""
        terms, known = self._terms, self._readings.get(READING)
        reading = Reading(terms.spent, terms.unit, terms.spent_at, now)
        if known is not None and known._replace(seen=now) == reading:
            return known
        if terms.spent or terms.spent_at:  # A figure that is taken out and put back keeps its time.
            self._readings[READING] = reading
        return reading

    def _with(self, spent: float, tally: Tally, charges: list[Charge]) -> tuple[float, Tally]:
        start, end = span = window(self._terms, tally.counted)
        split, unit, node_types = tally.reading.split(span), self._terms.unit, self._node_types
        costly = [charge for charge in charges if rate(charge, unit, node_types)]
        due = [(charge.started, cost([charge], charge.span, unit, node_types)) for charge in costly]
        latest, latest_cost = max([(tally.latest, tally.latest_cost), *due])
        return spent + core_seconds(charges, span), tally._replace(
            before=tally.before + cost(costly, (start, split), unit, node_types),
            after=tally.after + cost(costly, (split, end), unit, node_types),
            recent=tally.recent + cost(costly, (tally.counted - RECENT, float("inf")), unit, node_types),
            first=min([tally.first, *(charge.started for charge in costly)]),
            latest=latest,
            latest_cost=latest_cost,
        )
