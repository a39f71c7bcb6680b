"""Fits allocations into the time before a maintenance window, or before the deadline of a site's drain.

A batch system starts no job that would reach into a window, so one of the usual length would wait beside idle nodes.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from condor_hooks.backends import AllocationRequest, BatchState, Downtime
from condor_hooks.common.durations import format_duration
from condor_hooks.common.errors import Error
from condor_hooks.common.text import printable
from condor_hooks.common.times import format_time
from condor_hooks.provision import drains
from condor_hooks.provision.records import Control, Gap, LiveAllocation, Situation
from condor_hooks.provision.settings import NodeType
from condor_hooks.ssh import LinkDown

log = logging.getLogger(__name__)
_CYCLES_BETWEEN_QUESTIONS = 3


class _Window(NamedTuple):
    start: float
    end: float
    cause: str
    is_drain: bool  # nothing is submitted to wait behind it, as the drain would cancel that


class Calendar:
    """Knows the coming windows, and how long allocations have waited in vain before them."""

    def __init__(
        self,
        node_types: Mapping[str, NodeType],
        ask: Callable[[AllocationRequest], Sequence[Downtime] | None],
        poll_interval: float,
    ) -> None:
        self._node_types, self._ask, self._interval = node_types, ask, _CYCLES_BETWEEN_QUESTIONS * poll_interval
        self._downtimes: dict[str, Sequence[Downtime]] = {}
        self._asked, self._problem = -math.inf, ""
        self._missed: dict[tuple[str, float], float] = {}  # the longest wait, by node type and the window's start

    def gaps(self, situation: Situation, control: Control) -> dict[str, Gap]:
        """For each node type that a window keeps from having its LIFETIME."""
        now = situation.now
        if not 0 <= now - self._asked < self._interval:
            self._asked = now
            self._refresh()
        stated = [
            _Window(drain.deadline, drain.until or math.inf, "the deadline of the site's drain", True)
            for drain in drains.in_force(control, now)
            if drain.deadline is not None and not drain.allocation
        ]
        self._missed = {key: wait for key, wait in self._missed.items() if key[1] > now}
        gaps = {}
        for name, node_type in self._node_types.items():
            told = [
                _Window(down.start, down.end, f"the downtime `{printable(down.name, 100)}`", False)
                for down in self._downtimes.get(name, ())
            ]
            windows = sorted(window for window in (*stated, *told) if window.end > now)
            self._note_misses(node_type, windows, situation)
            if gap := self._first_gap(node_type, windows, now):
                gaps[name] = gap
        return gaps

    def _refresh(self) -> None:
        """What cannot be found out now is taken to be as before. It must not keep the allocations from being tended."""
        for name, node_type in self._node_types.items():
            try:
                if (found := self._ask(node_type.request(node_type.lifetime))) is not None:
                    self._downtimes[name] = found
            except LinkDown:
                return
            except Error as error:
                if str(error) != self._problem:
                    log.warning("cannot learn of downtimes: %s", error)
                self._problem = str(error)

    def _note_misses(self, node_type: NodeType, windows: Sequence[_Window], situation: Situation) -> None:
        for live in situation.held:
            allocation = live.allocation
            if allocation.node_type == node_type.id and _waits(live) and allocation.lifetime < node_type.lifetime:
                for window in windows:
                    key, last_chance = (node_type.id, window.start), window.start - allocation.lifetime
                    if allocation.submitted <= last_chance < situation.now:
                        self._missed[key] = max(self._missed.get(key, 0.0), last_chance - allocation.submitted)

    def _first_gap(self, node_type: NodeType, windows: Sequence[_Window], now: float) -> Gap | None:
        """The first that is long enough. Some time is left for the wait in the queue, and more after each miss."""
        opens = now
        for window in windows:
            room = window.start - opens
            margin = max(60.0, min(600.0, room / 20), 2 * self._missed.get((node_type.id, window.start), 0.0))
            lifetime = max(0.0, room - margin) // 60 * 60
            if room - margin >= node_type.lifetime:
                break
            if lifetime >= node_type.min_lifetime:
                return Gap(opens, window.start, lifetime, window.cause)
            if window.is_drain:
                return Gap(opens, window.start, 0.0, window.cause)
            opens = max(opens, window.end)
        return None


def _waits(live: LiveAllocation) -> bool:
    return live.state == BatchState.PENDING and not live.allocation.draining


def drain_period(node_type: NodeType, lifetime: float) -> float:
    """An allocation that is cut short takes jobs for half of its life at least."""
    return min(node_type.drain_period, lifetime / 2) if lifetime < node_type.lifetime else node_type.drain_period


def shortened(node_types: Mapping[str, NodeType], gaps: Mapping[str, Gap]) -> dict[str, NodeType]:
    """The node types as they can be had now, so that the budget and the packing of jobs need not know of windows."""

    def fitted(node_type: NodeType, lifetime: float) -> NodeType:
        return dataclasses.replace(node_type, lifetime=lifetime, drain_period=drain_period(node_type, lifetime))

    return {
        name: fitted(node_type, min(gaps[name].lifetime, node_type.lifetime))
        if name in gaps and gaps[name].lifetime
        else node_type
        for name, node_type in node_types.items()
    }


def stuck(situation: Situation) -> Iterator[tuple[LiveAllocation, Gap]]:
    """The allocations that wait behind a window, before which a shorter one could run."""
    for live in filter(_waits, situation.held):
        gap = (situation.gaps or {}).get(live.allocation.node_type)
        if gap and gap.lifetime and max(situation.now, gap.opens) + live.allocation.lifetime > gap.closes:
            yield live, gap


def before(gap: Gap) -> str:
    return f"before {gap.cause} at {format_time(gap.closes)}"


def note(gap: Gap) -> str:
    if not gap.lifetime:
        return f"no allocation of MIN_LIFETIME fits in {before(gap)}"
    return f"allocations are shortened to {format_duration(gap.lifetime)}, to end {before(gap)}"
