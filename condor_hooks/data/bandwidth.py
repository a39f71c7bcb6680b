"""Divides a site's BANDWIDTH between its input and its output."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping

_CREDIT = 0.5  # seconds of a direction's pause that it may make up for
_CLAIM = 1.0  # seconds after its last bytes for which a direction keeps its share


class Bandwidth:
    """A direction may use the other's share for as long as the other moves nothing."""

    def __init__(self, limit: int, shares: Mapping[str, float], clock: Callable[[], float] = time.monotonic) -> None:
        """`limit` is in bytes a second, and 0 stands for none."""
        self._limit, self._shares, self._clock = limit, shares, clock
        self._paid_until = dict.fromkeys(shares, float("-inf"))
        self._lock = threading.Lock()

    def delay(self, direction: str, size: int) -> float:
        """The seconds to wait after moving these bytes."""
        if not self._limit:
            return 0.0
        with self._lock:
            now, paid = self._clock(), self._paid_until
            claims = sum(share for way, share in self._shares.items() if way == direction or paid[way] > now - _CLAIM)
            rate = self._limit * self._shares[direction] / claims
            paid[direction] = max(paid[direction], now - _CREDIT) + size / rate
            return max(0.0, paid[direction] - now)
