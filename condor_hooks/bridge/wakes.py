"""Wakes the hooks whose jobs have ended, a few at a time. All of this runs on the state thread.

Each wake starts Python. Hundreds at once would take gigabytes, and starve the starters until their shadows give up.
"""

from __future__ import annotations

import os
from collections.abc import Callable

PLACES = max(8, 4 * (os.cpu_count() or 1))
LONGEST_TURN = 5.0  # A hook that takes longer waits for the link, and no longer needs the CPU.


class Wakes:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._waiting: dict[str, Callable[[], None]] = {}
        self._awake: dict[str, float] = {}  # each with the end of its turn

    def __contains__(self, attempt: object) -> bool:
        return attempt in self._waiting or attempt in self._awake

    def add(self, attempt: str, wake: Callable[[], None]) -> None:
        if attempt in self._awake:  # It may be just going to sleep.
            wake()
        else:
            self._waiting[attempt] = wake
            self.tend()

    def end_turn(self, attempt: str) -> None:
        self._awake.pop(attempt, None)
        self.tend()

    def forget(self, attempt: str) -> None:
        self._waiting.pop(attempt, None)
        self.end_turn(attempt)

    def tend(self) -> None:
        now = self._clock()
        self._awake = {attempt: end for attempt, end in self._awake.items() if end > now}
        while self._waiting and len(self._awake) < PLACES:
            attempt = next(iter(self._waiting))
            self._awake[attempt] = now + LONGEST_TURN
            self._waiting.pop(attempt)()
