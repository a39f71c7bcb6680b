"""The room that comes free within MAX_JOB_WAIT, as jobs end. Nothing here does I/O or reads a clock.

An allocation wastes most while its last jobs end. Few allocations that each run several rounds of jobs therefore
waste less than many that each run one.
"""

from __future__ import annotations

import collections
import statistics
from collections.abc import Mapping, Sequence

from condor_hooks.provision.demand import JobShape, SlotKind, kind_of, longest_job
from condor_hooks.provision.records import LiveAllocation, RunTimes, Situation
from condor_hooks.provision.settings import NodeType

_ENOUGH_JOBS = 20


def expected_run_time(node_type: NodeType, seen: RunTimes | None) -> float:
    """Of a job that declares none. DRAIN_PERIOD is meant to be as long as the longest of them."""
    stated = node_type.drain_period or node_type.lifetime
    if seen is None or seen.finished < _ENOUGH_JOBS:
        return stated
    # The short jobs finish first, so the time of those that have not finished counts too.
    return max(1.0, min(seen.seconds / seen.finished, max(stated, seen.finished_seconds / seen.finished)))


class Turnover:
    """Each kind of slot has one sum of core-, memory- and GPU-seconds, since it is not known which job ends when."""

    def __init__(
        self, wait: float, node_types: Mapping[str, NodeType], situation: Situation, active: Sequence[LiveAllocation]
    ) -> None:
        self._wait, self._slots = wait, situation.slots
        seen = situation.run_times or {}
        self._run_times = {name: expected_run_time(node_type, seen.get(name)) for name, node_type in node_types.items()}
        self._room: dict[SlotKind, list[float]] = collections.defaultdict(lambda: [0.0, 0.0, 0.0])
        self._longest: dict[SlotKind, float] = {}  # the longest job that could start there
        started = [live.allocation for live in situation.held if live.allocation.started]
        self._queue_wait = statistics.fmean([one.started - one.submitted for one in started] or [0])
        self.taken: collections.Counter[str] = collections.Counter()  # jobs, by node type
        for live in active if wait else ():
            allocation, nodes = live.allocation, live.nodes
            if not nodes.seen:
                self._add_awaited(kind_of(live), allocation.size, allocation.lifetime, allocation.drain)
            elif nodes.busy and not nodes.has_only_user and live.deadline is None:
                left = nodes.dies - situation.now
                self._add(kind_of(live), len(nodes.rooms), min(wait, left - allocation.drain), left)

    def add_new(self, node_type: NodeType, lifetime: float) -> None:
        kind = SlotKind(node_type.id, node_type.site_name)
        self._add_awaited(kind, node_type.nodes, lifetime, node_type.drain_period)

    def take(self, shape: JobShape, jobs: int) -> int:
        """Place as many as would start in time, and return that number."""
        left = jobs
        kinds = sorted(shape.kinds & self._room.keys()) if shape.may_wait else []
        for kind in (kind for kind in kinds if shape.run_time <= self._longest[kind]):
            needs = [need * (shape.run_time or self._run_times[kind.node_type]) for need in shape.size]
            placed = max(0, min(left, *(int(have // need) for have, need in zip(self._room[kind], needs) if need)))
            self._room[kind] = [have - placed * need for have, need in zip(self._room[kind], needs)]
            self.taken[kind.node_type] += placed
            left -= placed
        return jobs - left

    def _add_awaited(self, kind: SlotKind, nodes: int, lifetime: float, drain: float) -> None:
        """Its first jobs all start at once, whereas those of a running node are half done on average."""
        left = longest_job(lifetime)
        seconds = min(self._wait - self._queue_wait, left - drain) - self._run_times[kind.node_type] / 2
        self._add(kind, nodes, seconds, left)

    def _add(self, kind: SlotKind, nodes: int, seconds: float, left: float) -> None:
        slot = self._slots[kind.node_type]
        self._longest[kind] = max(left - seconds, self._longest.get(kind, 0))
        self._room[kind] = [have + nodes * max(0.0, seconds) * size for have, size in zip(self._room[kind], slot)]
