"""How busy the GPUs are, for jobs that have no startd beside them to measure it."""

import contextlib
import mmap
import os
import time
from typing import Dict, Iterable, List, Optional, Tuple

from condor_hooks.agent.gpus import child
from condor_hooks.common.errors import Error

Reading = Dict[str, Tuple[int, int]]
_PERIOD = 0.5


class UsageMeter:
    """A child samples the devices into shared memory. A reading never waits, and works in any later fork too."""

    def __init__(self, ids: List[str]) -> None:
        self._ids = ids
        # A device's two counters share one word, so that no reader sees one of them changed without the other.
        self._counters = memoryview(mmap.mmap(-1, mmap.PAGESIZE + 8 * len(ids))).cast("Q")
        parent = os.getpid()
        self.pid = child.fork(lambda: self._sample(parent))

    def read(self, ids: Iterable[str]) -> Reading:
        """The number of samples so far and the sum of their percentages, for each of these devices."""
        return {gpu: divmod(self._counters[self._ids.index(gpu)], 1 << 36) for gpu in ids if gpu in self._ids}

    def average_since(self, start: Reading) -> Optional[float]:
        """GPUsAverageUsage, in which each fully busy device counts 1. It is None unless all were measured."""
        spans = [(now[0] - start[gpu][0], now[1] - start[gpu][1]) for gpu, now in self.read(start).items()]
        if not spans or not all(samples for samples, _ in spans):
            return None
        return sum(percent / samples for samples, percent in spans) / 100

    def _sample(self, parent: int) -> None:
        from condor_hooks.agent.gpus.nvml import Nvml

        nvml, handles = Nvml(), {}
        for index, gpu in enumerate(self._ids):
            with contextlib.suppress(Error):
                handles[index] = nvml.handle(gpu)
        while handles and os.getppid() == parent:
            for index, handle in handles.items():
                with contextlib.suppress(Error):
                    self._counters[index] += (1 << 36) + nvml.percent_busy(handle)
            time.sleep(_PERIOD)
