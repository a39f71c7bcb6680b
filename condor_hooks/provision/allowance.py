"""What the caps, the budget and past failures still allow in one cycle."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence

from condor_hooks.backends import BatchState
from condor_hooks.common.text import amount
from condor_hooks.common.times import format_time
from condor_hooks.provision.balance import Balance, in_words
from condor_hooks.provision.budget import in_unit, period
from condor_hooks.provision.demand import longest_job
from condor_hooks.provision.records import GRANT, RUNNING, Allocation, LiveAllocation, Situation
from condor_hooks.provision.settings import Limits, NodeType
from condor_hooks.provision.sizes import expected

_SITE = ""  # in place of a node type
_WAITING_SHARE = 0.1  # of what remains of a grant's time, for which its last allocations may wait in the batch queue


def over_budget(limits: Limits, node_types: Mapping[str, NodeType], situation: Situation) -> dict[str, str]:
    """The allocations that the budget no longer covers, as when they are larger than expected, each with why."""
    balance, now = Balance(limits.terms, node_types, situation), situation.now
    held = {
        live.name: live.allocation for live in situation.held if not (live.state == BatchState.ENDED or live.missing)
    }
    if balance.closed:
        return dict.fromkeys(held, balance.closed)
    reasons, end = {}, balance.terms.end or math.inf
    for name, allocation in held.items():
        if not allocation.started and now + allocation.lifetime > end:
            reasons[name] = "it has waited so long that it would run beyond the BUDGET_END"
        elif allocation.started + allocation.lifetime > end and now >= end - allocation.drain:
            reasons[name] = "the BUDGET_END is nearer than its DRAIN_PERIOD"
    costly = {name: allocation for name, allocation in held.items() if balance.amount and balance.rate(allocation)}
    if not balance.left:
        return {**reasons, **dict.fromkeys(costly, "the BUDGET is spent")}
    running = {name: allocation for name, allocation in costly.items() if allocation.started}
    # Lifetimes are whole minutes, and starts are known only roughly.
    room = (
        balance.left + 60 * sum(map(balance.rate, costly.values())) - balance.promised(running.values(), balance.window)
    )
    if room < 0:
        draining = [allocation._replace(started=now, lifetime=allocation.drain) for allocation in running.values()]
        if balance.promised(draining, balance.window) >= balance.left:
            reasons.update(dict.fromkeys(running, "the BUDGET lasts only for its DRAIN_PERIOD"))
    for name, allocation in costly.items():
        if not (allocation.started or allocation.draining or name in reasons):
            if (promise := balance.promised([allocation], balance.window)) > room:
                reasons[name] = "the BUDGET no longer covers it"
            else:
                room -= promise
    return reasons


def outlasts_grant(limits: Limits, live: LiveAllocation, now: float) -> bool:
    """One that was submitted after the end only drains: that end was set afterwards, and may be a slip of the pen."""
    return live.state == BatchState.RUNNING and live.allocation.submitted < limits.budget_end <= now


def shortest_lifetime(node_type: NodeType) -> float:
    """One that is cut short must still take jobs for as long as it drains."""
    return min(max(2 * node_type.drain_period, 60), node_type.lifetime)


class Allowance:
    """Every allocation counts as if it ran to its time limit, so the budget holds even if the bridge is lost."""

    def __init__(
        self, limits: Limits, node_types: Mapping[str, NodeType], situation: Situation, held: Sequence[Allocation]
    ) -> None:
        """`held` are those of the situation's allocations that go on."""
        self._limits, self._situation, self.max_job_wait = limits, situation, limits.max_job_wait
        self._count: collections.Counter[str] = collections.Counter()
        self._cores: collections.Counter[str] = collections.Counter()
        self._submitted: collections.Counter[str] = collections.Counter()
        balance = self._balance = Balance(limits.terms, node_types, situation)
        self._terms, this = balance.terms, balance.window
        costly = held if self._terms.hours else ()
        # What is not yet promised, in this period and the next, each with the most that a new allocation can run in it.
        self._room = [(balance.left - balance.promised(costly, this), this[1] - situation.now)]
        if self._terms.period != GRANT:
            following = period(self._terms.period, this[1])
            self._room += [(balance.amount - balance.promised(costly, following), following[1] - following[0])]
        self._rate = sum(map(balance.rate, costly), 0.0)
        self.refusals: dict[str, str] = {}  # by node type
        for allocation in held:
            self._add(allocation.node_type, allocation.cores)

    def take(self, node_type: NodeType, run_time: float = 0.0) -> float:
        """The lifetime of one more allocation, in which a job this long can run. If 0, `refusals` says why not."""
        size = expected(node_type, self._situation.sizes)
        rate = in_unit(size, self._terms.unit) * node_type.charge_factor if self._terms.hours else 0.0
        in_time = min(node_type.lifetime, self._before_the_end())
        lifetime = self._affordable(rate, in_time)

        def too_short(seconds: float) -> bool:
            unfit = seconds < shortest_lifetime(node_type) or longest_job(seconds) < run_time
            return unfit and seconds < node_type.lifetime

        refusal = self._refusal(node_type, size.cores)
        if not refusal and too_short(in_time):
            refusal = f"the grant ends on {format_time(self._terms.end)}, its BUDGET_END, which leaves too little time"
        elif not refusal and too_short(lifetime):
            refusal = f"{in_words(self._terms)} is committed"
        if refusal := refusal or self._too_fast(rate, lifetime):
            self.refusals[node_type.id] = refusal
            return 0.0
        self._add(node_type.id, size.cores)
        self._room = [(room - rate * min(lifetime, span), span) for room, span in self._room]
        self._rate += rate
        self._submitted.update((_SITE, node_type.id))
        return lifetime

    def exceeded(self, node_type: NodeType, count: int = 0, cores: int = 0) -> str:
        """The cap that is broken, or would be by so much more."""
        for key, caps, whose in ((_SITE, self._limits, "the site's"), (node_type.id, node_type, "the node type's")):
            if self._count[key] + count > caps.max_allocations:
                return f"{whose} MAX_ALLOCATIONS is {caps.max_allocations}"
            if 0 < caps.max_cores < self._cores[key] + cores:
                return f"{whose} MAX_CORES is {caps.max_cores}"
        return ""

    def is_only_paced(self, node_type: NodeType) -> bool:
        """Whether the next cycle may allow what this one has refused."""
        return self.refusals.get(node_type.id) == self._pace

    @property
    def _pace(self) -> str:
        return f"MAX_SUBMISSIONS is {self._limits.max_submissions} a cycle"

    def give_back(self, allocation: Allocation) -> None:
        """Take it out of the caps, though not out of the budget."""
        for key in (_SITE, allocation.node_type):
            self._count[key] -= 1
            self._cores[key] -= allocation.cores

    def _refusal(self, node_type: NodeType, cores: int) -> str:
        throttle = self._situation.hindrances.get(node_type.id)
        if self._situation.order != RUNNING:
            return f"the site is {self._situation.order}"
        if self._balance.closed:
            return self._balance.closed
        if throttle is not None and self._submitted[node_type.id] >= throttle.submissions:
            return throttle.reason
        if cap := self.exceeded(node_type, 1, cores):
            return cap + f", and an allocation really has {cores} cores" * ("CORES" in cap and cores > node_type.cores)
        if self._submitted[_SITE] >= self._limits.max_submissions:
            return self._pace
        return ""

    def _before_the_end(self) -> float:
        """The longest lifetime that leaves some time to wait in the batch queue."""
        if self._terms.period != GRANT:
            return math.inf
        left = self._terms.end - self._situation.now
        return max(0.0, left - max(30, _WAITING_SHARE * left)) // 60 * 60

    def _affordable(self, rate: float, lifetime: float) -> float:
        for room, span in self._room:
            if rate and rate * min(lifetime, span) > room:
                lifetime = max(0.0, room) // rate // 60 * 60
        return lifetime

    def _too_fast(self, rate: float, lifetime: float) -> str:
        """Why one more allocation would spend faster than what is left, divided by the time that is left."""
        if not (self._terms.spread and rate):
            return ""
        balance, now = self._balance, self._situation.now
        start, end = balance.window
        beyond = max(0.0, now + lifetime - end)  # which the next period pays for
        pace = (balance.left + balance.amount * beyond / (end - start)) / (end - now + beyond)
        if self._rate + rate <= pace * (1 + 1e-9):
            return ""
        refusal = f"{in_words(self._terms)} is spread evenly, at {amount(24 * pace)} a day"
        if self._rate:
            return refusal
        # The pace is less than that of one allocation, so they take turns with pauses.
        due = min(balance.latest_paid(pace), end)
        return f"{refusal}, so the next allocation is due on {format_time(due)}" if now < due else ""

    def _add(self, node_type: str, cores: int) -> None:
        for key in (_SITE, node_type):
            self._count[key] += 1
            self._cores[key] += cores
