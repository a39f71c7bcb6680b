"""Holds a job that takes more memory than its slot has, and reruns one that the kernel has hit in its place."""

import os
import re
from typing import Sequence, Set, Tuple

from condor_hooks.agent import processes
from condor_hooks.agent.errors import JobError, NodeError
from condor_hooks.agent.processes import Process
from condor_hooks.common.files import read_end
from condor_hooks.protocol.life_cycle import OUT_OF_RESOURCES, OVER_MEMORY


class MemoryLimit:
    def __init__(self, limit_mb: int, enforced: bool) -> None:
        self._limit_mb, self._enforced = limit_mb, enforced
        self._kills = oom_kills()
        self._traces: Set[Tuple[int, float]] = set()
        self._pending = self._kills  # A count that one sample has found harmless.

    def check(self, job: Sequence[Process]) -> None:
        """Raises an AttemptError, given a new sample of the running job's processes."""
        self.check_kills(job)
        self.check_size(job)

    def check_kills(self, job: Sequence[Process]) -> None:
        # The kernel does not say whom it has killed. So a job is unharmed only if none of its processes has ended.
        kills, earlier = oom_kills(), self._traces
        self._traces = {(process.pid, process.reaped_user_cpu + process.reaped_system_cpu) for process in job}
        if kills != self._kills and not (earlier <= self._traces and all(process.rss_kb for process in job)):
            raise _shortage()
        self._kills, self._pending = self._pending, kills  # A large process takes a while to die.

    def check_size(self, job: Sequence[Process], allowance_mb: int = 0) -> None:
        # The sum of resident sets counts a shared page once for each process.
        if self._enforced and sum(process.rss_kb for process in job) > (self._limit_mb + allowance_mb) * 1024:
            self.check_use(sum(map(processes.proportional_kb, job)), allowance_mb)

    def check_end(self, largest_process_kb: int) -> None:
        """Raises an AttemptError if the job may have ended, or was stopped, because the node ran out of memory."""
        if oom_kills() != self._kills:
            self.check_use(largest_process_kb)
            raise _shortage()

    def check_use(self, used_kb: int, allowance_mb: int = 0) -> None:
        if used_kb // 1024 > self._limit_mb + allowance_mb:
            raise JobError(
                "Job has gone over its memory limit of %d megabytes. Peak usage: %d megabytes. "
                "Raise request_memory." % (self._limit_mb, used_kb // 1024),
                OUT_OF_RESOURCES,
                OVER_MEMORY,
            )


def oom_kills() -> int:
    """How many processes the kernel has killed for want of memory: in our control group, or else on the node."""
    files = [
        os.path.join(folder, name)
        for folder in processes.memory_cgroups()
        for name in ("memory.events", "memory.oom_control")
    ]
    for path in (*files, "/proc/vmstat"):
        found = re.search(r"(?m)^oom_kill ([0-9]+)$", read_end(path))
        if found:
            return int(found.group(1))
    return 0


def _shortage() -> NodeError:
    return NodeError("The node ran out of memory, and the kernel may have killed a process of the job")
