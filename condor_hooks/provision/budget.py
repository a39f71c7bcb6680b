"""The core-hours of allocations that have ended, and the calendar by which a budget counts them."""

from __future__ import annotations

from collections.abc import MutableMapping
from datetime import datetime, timedelta, timezone

from condor_hooks.provision.records import Charge

_MONTHS = {"month": 1, "quarter": 3, "year": 12}
KEEP = 400 * 86400


def period(name: str, now: float) -> tuple[float, float]:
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


def overlap(span: tuple[float, float], other: tuple[float, float]) -> float:
    return max(0.0, min(span[1], other[1]) - max(span[0], other[0]))


class Budget:
    """What the allocations that have ended were charged."""

    def __init__(self, charges: MutableMapping[str, Charge], period_name: str) -> None:
        self._charges, self._period_name = charges, period_name
        self._period, self._spent = (0.0, 0.0), 0.0

    def add(self, allocation: str, charge: Charge) -> None:
        if allocation not in self._charges:
            self._charges[allocation] = charge
            self._spent += self._cost(charge)

    def spent(self, now: float) -> float:
        """The core-seconds in the present period."""
        if not self._period[0] <= now < self._period[1]:
            self._period = period(self._period_name, now)
            self._spent = sum(map(self._cost, self._charges.values()), 0.0)
            for name in [name for name, charge in self._charges.items() if charge.ended < now - KEEP]:
                del self._charges[name]
        return self._spent

    def _cost(self, charge: Charge) -> float:
        return charge.cores * overlap((charge.started, charge.ended), self._period)
