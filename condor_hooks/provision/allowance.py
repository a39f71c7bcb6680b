"""What the caps, the budget and past failures still allow in one cycle."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from condor_hooks.provision.budget import overlap, period
from condor_hooks.provision.demand import longest_job
from condor_hooks.provision.records import RUNNING, Allocation, Situation
from condor_hooks.provision.settings import Limits, NodeType

_SITE = ""  # in place of a node type


def used(situation: Situation, period_name: str) -> float:
    """The core-seconds that have gone in the present period."""
    so_far = period(period_name, situation.now)[0], situation.now
    running = [live.allocation for live in situation.held if live.allocation.started]
    return situation.spent + sum(
        allocation.cores * overlap((allocation.started, allocation.started + allocation.lifetime), so_far)
        for allocation in running
    )


class Allowance:
    """Every allocation counts as if it ran to its time limit, so the budget holds even if the bridge is lost."""

    def __init__(self, limits: Limits, situation: Situation, held: Sequence[Allocation]) -> None:
        self._limits, self._situation = limits, situation
        self._count: collections.Counter[str] = collections.Counter()
        self._cores: collections.Counter[str] = collections.Counter()
        self._submitted: collections.Counter[str] = collections.Counter()
        this = period(limits.budget_period, situation.now)
        following = period(limits.budget_period, this[1])
        # Each with the most that an allocation which has yet to start can run in it.
        spans = [(this, this[1] - situation.now), (following, following[1] - following[0])]
        self._periods = spans if limits.budget else []
        self._room = [3600.0 * limits.budget - situation.spent, 3600.0 * limits.budget]  # in those two periods
        self.refusals: dict[str, str] = {}  # by node type
        for allocation in held:
            self._add(allocation.node_type, allocation.cores, allocation.lifetime, allocation.started)

    def take(self, node_type: NodeType, run_time: float = 0.0) -> float:
        """The lifetime of one more allocation, in which a job this long can run. If 0, `refusals` says why not."""
        lifetime = self._affordable(node_type)
        refusal = self._refusal(node_type)
        # One that is cut short must still take jobs for as long as it drains.
        too_short = lifetime < max(2 * node_type.drain_period, 60) or longest_job(lifetime) < run_time
        if not refusal and lifetime < node_type.lifetime and too_short:
            refusal = f"the BUDGET of {self._limits.budget} core-hours a {self._limits.budget_period} is committed"
        if refusal:
            self.refusals[node_type.id] = refusal
            return 0.0
        self._add(node_type.id, node_type.cores, lifetime)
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

    def give_back(self, allocation: Allocation) -> None:
        """Take it out of the caps, though not out of the budget."""
        for key in (_SITE, allocation.node_type):
            self._count[key] -= 1
            self._cores[key] -= allocation.cores

    def _refusal(self, node_type: NodeType) -> str:
        throttle = self._situation.hindrances.get(node_type.id)
        if self._situation.order != RUNNING:
            return f"the site is {self._situation.order}"
        if throttle is not None and self._submitted[node_type.id] >= throttle.submissions:
            return throttle.reason
        if cap := self.exceeded(node_type, 1, node_type.cores):
            return cap
        if self._submitted[_SITE] >= self._limits.max_submissions:
            return f"MAX_SUBMISSIONS is {self._limits.max_submissions} a cycle"
        return ""

    def _affordable(self, node_type: NodeType) -> float:
        lifetime = node_type.lifetime
        for room, (_, span) in zip(self._room, self._periods):
            if node_type.cores * min(lifetime, span) > room:
                lifetime = max(0.0, room) // node_type.cores // 60 * 60
        return lifetime

    def _add(self, node_type: str, cores: int, lifetime: float, started: float = 0.0) -> None:
        for key in (_SITE, node_type):
            self._count[key] += 1
            self._cores[key] += cores
        for index, (bounds, span) in enumerate(self._periods):
            seconds = overlap((started, started + lifetime), bounds) if started else min(lifetime, span)
            self._room[index] -= cores * seconds
