"""How busy the GPUs are, for jobs that have no startd beside them to measure it."""

import contextlib
import mmap
import os
import time
from typing import Dict, Iterable, List, Optional, Tuple

from condor_hooks.agent.gpus import child
from condor_hooks.common.errors import Error

Mark = Dict[str, Tuple[int, int]]
_PERIOD = 0.5


class Meter:
    """A child samples the devices into shared memory. A reading never waits, and works in any later fork too."""

    def __init__(self, ids: List[str]) -> None:
        self._ids = ids
        # For each device, the number of samples above the sum of their percentages: one word, so never read torn.
        self._counters = memoryview(mmap.mmap(-1, mmap.PAGESIZE + 8 * len(ids))).cast("Q")
        parent = os.getpid()
        self.pid = child.fork(lambda: self._sample(parent))

    def mark(self, ids: Iterable[str]) -> Mark:
        """Where these devices stand, as a job begins."""
        return {one: divmod(self._counters[self._ids.index(one)], 1 << 36) for one in ids if one in self._ids}

    def average(self, mark: Mark) -> Optional[float]:
        """GPUsAverageUsage since then, in which each fully busy device counts 1. None unless all were measured."""
        spans = [(now[0] - mark[one][0], now[1] - mark[one][1]) for one, now in self.mark(mark).items()]
        if not spans or not all(samples for samples, _ in spans):
            return None
        return sum(percent / samples for samples, percent in spans) / 100

    def close(self) -> None:
        child.end(self.pid)

    def _sample(self, parent: int) -> None:
        from condor_hooks.agent.gpus.nvml import Nvml

        nvml, handles = Nvml(), {}
        for index, one in enumerate(self._ids):
            with contextlib.suppress(Error):
                handles[index] = nvml.handle(one)
        while handles and os.getppid() == parent:
            for index, handle in handles.items():
                with contextlib.suppress(Error):
                    self._counters[index] += (1 << 36) + nvml.percent_busy(handle)
            time.sleep(_PERIOD)
