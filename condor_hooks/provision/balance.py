"""Where a budget stands: what is spent, what is promised to allocations, and how long the rest will last."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from condor_hooks.common.text import amount
from condor_hooks.common.times import format_time
from condor_hooks.provision.budget import Span, overlap, rate, window
from condor_hooks.provision.records import CORE_HOURS, GRANT, RECENT, Allocation, Reading, Situation, Tally, Terms
from condor_hooks.provision.settings import NodeType

_NEVER = 100 * 365 * 86400


def in_words(terms: Terms) -> str:
    when = f"until {format_time(terms.end)}" if terms.period == GRANT else f"a {terms.period}"
    return f"the BUDGET of {amount(terms.hours)} {terms.unit} {when}"


class Balance:
    """Amounts are in the budget's unit, but in seconds in place of hours. Nothing here does I/O or reads a clock."""

    def __init__(self, terms: Terms, node_types: Mapping[str, NodeType], situation: Situation) -> None:
        self.terms, self._node_types, self._now = terms, node_types, situation.now
        self.window, self.amount = window(terms, situation.now), 3600 * terms.hours
        self._held = [live.allocation for live in situation.held]
        self.tally = _tally_for(terms, situation)

    @functools.cached_property
    def spent(self) -> float:
        reading, split = self.tally.reading, self.tally.reading.split(self.window)
        own = self.tally.before + self._cost((self.window[0], min(split, self._now)))
        # A figure without a date may be stale, or only what others have used. It never hides the bridge's own use.
        is_of_window = self.terms.period == GRANT or self.window[0] <= reading.time < self.window[1]
        before = own if not is_of_window else 3600 * reading.hours if reading.date else max(own, 3600 * reading.hours)
        return before + self.tally.after + self._cost((split, min(self.window[1], self._now)))

    @property
    def left(self) -> float:
        return max(0.0, self.amount - self.spent) if self.amount else 0.0

    @property
    def closed(self) -> str:
        """Why no allocation may run at this time."""
        if self._now < self.window[0]:
            return f"the grant begins on {format_time(self.window[0])}, its BUDGET_START"
        if self._now >= self.window[1]:
            return f"the grant has ended on {format_time(self.window[1])}, its BUDGET_END"
        return ""

    def rate(self, allocation: Allocation) -> float:
        return rate(allocation, self.terms.unit, self._node_types)

    def promised(self, allocations: Iterable[Allocation], span: Span) -> float:
        """What they can yet cost in this span if they run to their time limits, whenever they start."""
        ahead = max(span[0], self._now), span[1]
        return sum(
            self.rate(allocation)
            * (
                overlap(allocation.span, ahead)
                if allocation.started
                else min(allocation.lifetime, max(0.0, ahead[1] - ahead[0]))
            )
            for allocation in allocations
        )

    @property
    def recent_rate(self) -> float:
        """The mean of the last week, or of the time since the first allocation if that is shorter."""
        starts = [allocation.started for allocation in self._held if allocation.started and self.rate(allocation)]
        since = max(self.tally.counted - RECENT, min([self.tally.first, *starts]))
        spent = self.tally.recent + self._cost((since, self._now))
        return spent / (self._now - since) if self._now > since else 0.0

    @property
    def runs_out(self) -> float | None:
        """When nothing would be left at the recent rate. That can be after the budget's end."""
        if not self.left:
            return self._now
        if self.left >= self.recent_rate * _NEVER:
            return None
        moment = max(self._now, self.window[0]) + self.left / self.recent_rate
        return max(moment, self.window[1]) if self.terms.spread else moment

    def latest_paid(self, pace: float) -> float:
        """When the last allocation's cost will have been made up for at this pace."""
        started = [allocation for allocation in self._held if allocation.started and self.rate(allocation)]
        costs = [(held.started, self.rate(held) * overlap(held.span, (0, self._now))) for held in started]
        start, cost = max([(self.tally.latest, self.tally.latest_cost), *costs])
        return start + cost / pace if pace else float("inf")

    def _cost(self, span: Span) -> float:
        running = (allocation for allocation in self._held if allocation.started)
        return sum(self.rate(allocation) * overlap(allocation.span, span) for allocation in running)


def _tally_for(terms: Terms, situation: Situation) -> Tally:
    """A preview has the knobs on disk and the daemon's sums, and the status of version 0.1.0 has only core-seconds."""
    now, tally = situation.now, situation.tally
    reading = Reading(terms.spent, terms.unit, terms.spent_at, now)
    if tally is None or tally.terms.unit != terms.unit:
        spent = situation.spent if terms.unit == CORE_HOURS else 0.0
    elif tally.reading._replace(seen=now) == reading:
        return tally
    else:
        spent = tally.before + tally.after
    return Tally(terms, reading, now, now, **{"after" if terms.spent_at else "before": spent})
