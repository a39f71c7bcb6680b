"""Which allocations the batch system has suspended, so that the silence of their nodes is not taken for death."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator


class Suspensions:
    """The provisioner's thread writes this, and the site's state thread reads it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._asked = self._wanted = -math.inf
        self.names: frozenset[str] = frozenset()

    @property
    def is_wanted(self) -> bool:
        """Whether a node's fate waits for the next cycle."""
        return self._wanted > self._asked

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Around a cycle. One that fails counts too, or no node would be given up while the batch system is down."""
        began = self._clock()
        try:
            yield
        finally:
            self._asked = began

    def are_newer_than(self, seconds: float) -> bool:
        """If not, the next cycle is brought forward."""
        since = self._clock() - seconds
        if self._asked < since:
            self._wanted = max(self._wanted, since)
        return self._asked >= since
