"""Allocations that fail one after another: the pause before the next doubles, and in the end a node type stops."""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass

from condor_hooks.common.backoff import backoff
from condor_hooks.provision.records import Throttle

_LONGEST_PAUSE = 3600
_EXCUSES = 2


class Failure(enum.Enum):
    REJECTED = "the batch system does not take them"  # which costs nothing, and may pass by itself
    BROKEN = "they fail at start-up"
    FUTILE = "no job starts in them, though idle jobs seem to match"


@dataclass(frozen=True)
class _Streak:
    failure: Failure
    count: int
    time: float
    pause: float
    detail: str


class FailureStreaks:
    def __init__(self, site: str, most: int) -> None:
        self._site, self._most = site, most
        self._streaks: dict[str, _Streak] = {}
        self._excused: dict[str, list[float]] = {}  # when, since a node last reported

    def excuse(self, node_type: str, submitted: float, now: float) -> bool:
        """Whether to overlook an allocation that an operator may have cancelled. It is a failure if it recurs."""
        times = self._excused.setdefault(node_type, [])
        if not times or submitted >= times[-1]:
            times.append(now)
        del times[: -_EXCUSES - 1]
        return len(times) <= _EXCUSES

    def fail(
        self, node_type: str, failure: Failure, submitted: float, now: float, first_pause: float, detail: str
    ) -> str:
        """Returns what follows. Allocations that were submitted before the last failure add nothing to it."""
        last = self._streaks.get(node_type)
        if last is None or submitted >= last.time:
            count = last.count + 1 if last is not None and last.failure is failure else 1
            pause = backoff(count, first_pause, _LONGEST_PAUSE)
            self._streaks[node_type] = _Streak(failure, count, now, pause, detail)
        return self._reason(self._streaks[node_type])

    def succeed(self, node_type: str, failures: Collection[Failure]) -> None:
        if Failure.BROKEN in failures:
            self._excused.pop(node_type, None)
        if node_type in self._streaks and self._streaks[node_type].failure in failures:
            del self._streaks[node_type]

    def clear(self) -> None:
        self._streaks.clear()
        self._excused.clear()

    def throttles(self, now: float, on_trial: Collection[str]) -> dict[str, Throttle]:
        """One allocation at a time shows whether the next would fare better. The node types `on_trial` have one."""
        return {
            name: Throttle(
                int(not (self._stopped(streak) or name in on_trial or now < streak.time + streak.pause)),
                self._reason(streak),
            )
            for name, streak in self._streaks.items()
        }

    def _stopped(self, streak: _Streak) -> bool:
        return streak.failure is Failure.BROKEN and streak.count >= self._most

    def _reason(self, streak: _Streak) -> str:
        then = f"the next waits {streak.pause:g} s"
        if self._stopped(streak):
            then = f"no more are submitted until `condor-hooks resume {self._site}` or condor_reconfig"
        return f"after {streak.count} tries with allocations, {streak.failure.value}, so {then}. {streak.detail}"
