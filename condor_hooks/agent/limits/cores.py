"""Which of the node's CPUs each job runs on."""

import collections
import contextlib
import os
from typing import Dict, Iterable, Iterator, Set

from condor_hooks.agent.processes import Process


class CoreAssignment:
    """Jobs share a CPU only where the slot has more cores than the allocation, and only while all are taken."""

    def __init__(self, cpus: Iterable[int]) -> None:
        self._load = collections.Counter(dict.fromkeys(sorted(cpus), 0))
        self.by_job: Dict[str, Set[int]] = {}

    def take(self, job: str, count: int) -> Set[int]:
        self.by_job[job] = set(sorted(self._load, key=self._load.__getitem__)[: max(count, 1)])
        self._load.update(self.by_job[job])
        return self.by_job[job]

    def give_back(self, job: str) -> None:
        self._load.subtract(self.by_job.pop(job, ()))
        idle = [cpu for cpu, jobs in self._load.items() if not jobs]
        for cpus in self.by_job.values():
            for crowded in [cpu for cpu in cpus if self._load[cpu] > 1][: len(idle)]:
                cpus.symmetric_difference_update((crowded, idle[-1]))
                self._load[crowded] -= 1
                self._load[idle.pop()] += 1


@contextlib.contextmanager
def running_on(cpus: Set[int]) -> Iterator[None]:
    """A process that is started meanwhile stays on these CPUs."""
    before = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):  # The batch system has taken them away.
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def keep_on(cpus: Set[int], processes: Iterable[Process]) -> None:
    """A job may place its threads on its own CPUs as it likes. One that has gone to others is brought back."""
    for process in processes:
        with contextlib.suppress(OSError):  # It has just ended.
            for thread in map(int, os.listdir("/proc/%d/task" % process.pid)):
                if not os.sched_getaffinity(thread) <= cpus:
                    os.sched_setaffinity(thread, cpus)
