"""Each node's jobs run on the bridge under a block of uids that is that node's alone."""

from __future__ import annotations

import itertools
import threading

from condor_hooks.common.errors import Error

Owner = tuple[str, str]  # a site and a node


class UidPool:
    def __init__(self, available: range) -> None:
        self._available = available
        self._owners: dict[int, Owner] = {}
        self._next = available.start
        self._lock = threading.Lock()

    def owner(self, uid: int) -> Owner | None:
        return self._owners.get(uid)

    def take(self, count: int, owner: Owner) -> int:
        """The first uid of a new block. Blocks go round the range, so a freed one rests for long."""
        with self._lock:
            start, stop = self._available.start, self._available.stop
            for first in itertools.chain(range(self._next, stop - count + 1), range(start, stop - count + 1)):
                if not any(uid in self._owners for uid in range(first, first + count)):
                    self.restore(first, count, owner)
                    return first
        raise Error(f"CONDOR_HOOKS_JOB_UIDS has no room for {count} more cores: widen it")

    def restore(self, first: int, count: int, owner: Owner) -> None:
        self._owners.update(dict.fromkeys(range(first, first + count), owner))
        if first in self._available:
            self._next = first + count

    def give_back(self, first: int, count: int) -> None:
        with self._lock:
            for uid in range(first, first + count):
                del self._owners[uid]
