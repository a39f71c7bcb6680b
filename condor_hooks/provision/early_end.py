"""Ends an old allocation at a moment when its jobs lose little. Nothing here does I/O or reads a clock.

A drain idles each core from the end of its last job until the end of the allocation's last. Just after several jobs
have started, evicting them all costs less than that.
"""

from __future__ import annotations

from collections.abc import Collection

from condor_hooks.provision.records import RUNNING, JobAges, LiveAllocation, Situation
from condor_hooks.provision.settings import NodeType


def job_ages(jobs: Collection[tuple[int, float]], now: float) -> JobAges | None:
    """Each job is given as its cores and its start."""
    if not jobs:
        return None
    ages = [(cores, max(0.0, now - began)) for cores, began in jobs]
    mean = sum(cores * age for cores, age in ages) / max(1, sum(cores for cores, _ in ages))
    return JobAges(mean, max(age for _, age in ages))


def reason(live: LiveAllocation, node_type: NodeType, situation: Situation) -> str:
    """Why an allocation that has not begun to drain ends now, if it does."""
    nodes, ages, limit = live.nodes, live.nodes.job_ages, node_type.max_lost_time
    if not limit or ages is None or live.allocation.workload.exports or not _is_replaceable(live, situation):
        return ""
    half = (nodes.dies - live.allocation.drain - nodes.began) / 2
    if half <= 0 or ages.oldest > max(live.allocation.drain, limit):
        return ""
    # An early end gives up the rest of the lifetime, and the chance of a better moment, so it has to be cheaper.
    if ages.mean >= limit * (situation.now - nodes.began - half) / half:
        return ""
    return f"its DRAIN_PERIOD is ahead, and its jobs lose only {ages.mean:.0f} s on average, within MAX_LOST_TIME"


def _is_replaceable(live: LiveAllocation, situation: Situation) -> bool:
    node_type = live.allocation.node_type
    is_hindered = node_type in situation.hindrances or node_type in (situation.gaps or {})
    return situation.order == RUNNING and live.deadline is None and not is_hindered
