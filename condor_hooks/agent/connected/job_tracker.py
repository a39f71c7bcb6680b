"""The jobs of a connected node, from what job_wrapper.py notes at the start and the end of each."""

import os
import re
import time
from typing import Callable, Dict, Iterable, List, Optional

from condor_hooks.agent import processes
from condor_hooks.common.files import read_end, remove_tree
from condor_hooks.protocol.messages import (
    EXITED,
    IDENTITY,
    MAX_CONNECTED_JOBS,
    SIGNALLED,
    STOPPED,
    ConnectedJob,
    Ending,
    Outcome,
    Usage,
)

_NOTE = re.compile(r"([0-9]{8,24})\.(began|ended)\Z")
_NUMBER = r"([0-9]{1,12}(?:\.[0-9]+)?)"
_PID_DIGITS = 7


class JobTracker:
    def __init__(self, folder: str, age: Callable[[float], float]) -> None:
        """`age` turns a monotonic time into the allocation's age."""
        self._folder, self._age = folder, age
        self._jobs: Dict[str, ConnectedJob] = {}

    def read_notes(self) -> List[Ending]:
        """Returns the jobs that have ended by themselves since the last call."""
        endings = []
        for found in filter(None, map(_NOTE.match, sorted(os.listdir(self._folder)))):
            (number, kind), path = found.groups(), os.path.join(self._folder, found.group())
            text = read_end(path)
            remove_tree(path)
            job = self._jobs.get(number)
            if kind == "began" and job is None:
                job = self._parse_start(text)
            elif kind == "ended" and job is not None and job.outcome is None:
                job = self._parse_end(job, text)
                if job.outcome is not None and job.outcome.kind != STOPPED:
                    endings.append(Ending(job.job, job.outcome))
            if job is not None:
                self._jobs[number] = job
        return endings

    def measure(self) -> List[Ending]:
        """Read the notes, and measure the running jobs. A job whose wrapper was killed keeps its last figures."""
        running = [number for number, job in self._jobs.items() if job.outcome is None]
        if not running:
            return self.read_notes()
        table, age = processes.ProcessTable(), self._age(time.monotonic())
        endings = self.read_notes()  # A wrapper that is absent from the table has left its note by now.
        for number in (number for number in running if self._jobs[number].outcome is None):
            job, wrapper = self._jobs[number], int(number[-_PID_DIGITS:])
            if wrapper in table.by_pid:
                usage = processes.peak_usage(job.usage, table.usage(wrapper))
                self._jobs[number] = job._replace(seconds=round(max(0.0, age - job.began), 3), usage=usage)
            else:
                self._jobs[number] = job._replace(outcome=Outcome(STOPPED, reason="it was killed"))
        return endings

    def to_report(self) -> Dict[str, ConnectedJob]:
        """As many jobs as a report may have, those that have ended first."""
        order = sorted(self._jobs, key=lambda number: (self._jobs[number].outcome is None, number))
        return {number: self._jobs[number] for number in order[:MAX_CONNECTED_JOBS]}

    def forget(self, numbers: Iterable[str]) -> None:
        for number in numbers:
            self._jobs.pop(number, None)

    def _parse_start(self, note: str) -> Optional[ConnectedJob]:
        """The note has a line with the time and the slot's cores, then the job ad."""
        head = re.match(_NUMBER + r" ([0-9]{1,9})\n", note)
        if head is None:
            return None
        texts = {name.lower(): text for name, text in re.findall(r'(?m)^(\w+) = "(.{0,255}).*"$', note)}
        identity = {name: texts[name.lower()] for name in IDENTITY if name.lower() in texts}
        return ConnectedJob(texts.get("globaljobid", ""), identity, int(head.group(2)), self._age(float(head.group(1))))

    @staticmethod
    def _parse_end(job: ConnectedJob, note: str) -> ConnectedJob:
        found = re.match(r"(evicted|-?[0-9]{1,3})" + (" " + _NUMBER) * 4, note)
        if found is None:
            return job
        seconds, user, system, memory_kb = map(float, found.groups()[1:])
        if found.group(1) == "evicted":
            outcome = Outcome(STOPPED, reason="its starter has evicted it")
        else:
            code = int(found.group(1))
            outcome = Outcome(SIGNALLED if code < 0 else EXITED, abs(code), "", seconds)
        usage = processes.peak_usage(job.usage, Usage(user, system, int(memory_kb)))
        return job._replace(seconds=seconds, usage=usage, outcome=outcome)
