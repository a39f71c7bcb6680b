"""Tells a node that fails job after job from jobs that would fail anywhere."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from condor_hooks.protocol.messages import EXITED, RETRY, SIGNALLED, STOPPED, Outcome

PROVEN_AFTER = 60.0  # a job that runs for longer has shown that it can start
_REMEMBERED = 10000


@dataclass
class _Streak:
    # Each failure's cluster, or None where the node is surely at fault.
    clusters: collections.deque[str | None] = field(default_factory=lambda: collections.deque(maxlen=1000))
    last: str = ""
    rest_until: float = 0.0


class NodeHealth:
    def __init__(self, limit: int, rest: float) -> None:
        self._limit, self._rest = limit, rest
        self._streaks: dict[str, _Streak] = {}
        self._worked_on: dict[str, set[str]] = {}  # for each cluster, up to two nodes

    def worked(self, node: str, job: str) -> None:
        nodes = self._worked_on.setdefault(_cluster(job), set())
        if len(nodes) < 2:
            nodes.add(node)
        if len(self._worked_on) > _REMEMBERED:
            del self._worked_on[next(iter(self._worked_on))]

    def record(self, node: str, job: str, outcome: Outcome, now: float) -> None:
        ran = outcome.kind in (EXITED, SIGNALLED)
        if ran and (outcome.code == 0 or outcome.seconds > PROVEN_AFTER):
            self.worked(node, job)
            self.forget(node)
        elif outcome.kind != STOPPED and not outcome.service:
            streak = self._streaks.setdefault(node, _Streak())
            streak.clusters.append(None if outcome.kind == RETRY else _cluster(job))
            streak.last = outcome.reason or f"{outcome.kind} with {outcome.code}, though such jobs work elsewhere"
            blamed = sum(
                cluster is None or bool(self._worked_on.get(cluster, set()) - {node}) for cluster in streak.clusters
            )
            if blamed >= self._limit:
                streak.rest_until = now + self._rest

    def problem(self, node: str, now: float) -> str:
        streak = self._streaks.get(node)
        if streak is None or now >= streak.rest_until:
            return ""
        return f"the node failed {self._limit} or more jobs in a row; the last: {streak.last}"

    def forget(self, node: str) -> None:
        self._streaks.pop(node, None)


def _cluster(job: str) -> str:
    """schedd#12 from the GlobalJobId schedd#12.3#1700000000."""
    return job.rpartition("#")[0].rpartition(".")[0]
