"""The jobs of a connected node, from what claim.py notes at the start and the end of each."""

import array
import contextlib
import os
import re
import time
from typing import Callable, Dict, Iterable, List

from condor_hooks.agent import processes
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.common.files import read_end, remove_tree
from condor_hooks.common.text import bytes_of
from condor_hooks.protocol.messages import MAX_CONNECTED_JOBS, STOPPED, ConnectedJob, Ending, Outcome

_NOTE = re.compile(r"([0-9]{8,24})\.(began|ended|failed)\Z")
_PID_DIGITS = 7


class JobTracker:
    def __init__(self, folder: str, age: Callable[[float], float]) -> None:
        """`age` turns a monotonic time into the allocation's age."""
        self._folder, self._age = folder, age
        self._jobs: Dict[str, ConnectedJob] = {}

    def read_notes(self) -> List[Ending]:
        """Returns the jobs that have ended since the last call, other than by an eviction."""
        endings = []
        for found in filter(None, map(_NOTE.match, sorted(os.listdir(self._folder)))):
            (number, kind), path = found.groups(), os.path.join(self._folder, found.group())
            text = read_end(path)
            remove_tree(path)
            try:
                job = codec.unseal(ConnectedJob, bytes_of(text))
            except Refused:  # On a node without confinement, a job can write here.
                continue
            if kind != "failed":
                usage = processes.peak_usage(self._jobs.get(number, job).usage, job.usage)
                self._jobs[number] = job._replace(began=self._age(job.began), usage=usage)
            if job.outcome is not None and job.outcome.kind != STOPPED:
                endings.append(Ending(job.job, job.outcome))
        return endings

    def measure(self) -> List[Ending]:
        """Read the notes, and measure the running jobs. A job whose wrapper was killed keeps its last figures."""
        running = self._running()
        if not running:
            return self.read_notes()
        table, age = processes.ProcessTable(), self._age(time.monotonic())
        endings = self.read_notes()  # A wrapper that is absent from the table has left its note by now.
        for number in (number for number in running if self._jobs[number].outcome is None):
            job, wrapper = self._jobs[number], int(number[-_PID_DIGITS:])
            if wrapper in table.by_pid:
                usage = processes.peak_usage(job.usage, table.usage(wrapper))
                self._jobs[number] = job._replace(seconds=round(max(0.0, age - job.began), 3), usage=usage)
                self._send(number, [process.pid for process in table.job(wrapper)])
            else:
                self._jobs[number] = job._replace(outcome=Outcome(STOPPED, reason="it was killed"))
                for left in (".room", ".samples"):
                    remove_tree(os.path.join(self._folder, number + left))
        return endings

    def wake_wrappers(self) -> None:
        for number in self._running():
            self._send(number, [0])

    def to_report(self) -> Dict[str, ConnectedJob]:
        """As many jobs as a report may have, those that have ended first."""
        order = sorted(self._jobs, key=lambda number: (self._jobs[number].outcome is None, number))
        return {number: self._jobs[number] for number in order[:MAX_CONNECTED_JOBS]}

    def forget(self, numbers: Iterable[str]) -> None:
        for number in numbers:
            self._jobs.pop(number, None)

    def _running(self) -> List[str]:
        return [number for number, job in self._jobs.items() if job.outcome is None]

    def _send(self, number: str, pids: List[int]) -> None:
        """One pass over /proc serves all wrappers."""
        with contextlib.suppress(OSError):  # The wrapper is busy or gone.
            pipe = os.open(os.path.join(self._folder, number + ".samples"), os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(pipe, array.array("i", pids).tobytes())
            finally:
                os.close(pipe)
