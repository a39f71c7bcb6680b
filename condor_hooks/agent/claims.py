"""The jobs of a connected node, from what guard.py notes at the start and the end of each."""

import os
import re
import time
from typing import Callable, Dict, Iterable, List, Optional

from condor_hooks.agent import processes
from condor_hooks.common.files import remove_tree
from condor_hooks.common.text import text_of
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


class Claims:
    def __init__(self, folder: str, age: Callable[[float], float]) -> None:
        """`age` turns a monotonic time into the allocation's age."""
        self._folder, self._age = folder, age
        self._claims: Dict[str, ConnectedJob] = {}

    def take_notes(self) -> List[Ending]:
        """Returns the jobs that have ended by themselves since the last call."""
        endings = []
        for found in filter(None, map(_NOTE.match, sorted(os.listdir(self._folder)))):
            (number, kind), path = found.groups(), os.path.join(self._folder, found.group())
            text = read(path)
            remove_tree(path)
            claim = self._claims.get(number)
            if kind == "began" and claim is None:
                claim = self._begun(text)
            elif kind == "ended" and claim is not None and claim.outcome is None:
                claim = self._ended(claim, text)
                if claim.outcome is not None and claim.outcome.kind != STOPPED:
                    endings.append(Ending(claim.job, claim.outcome))
            if claim is not None:
                self._claims[number] = claim
        return endings

    def measure(self) -> List[Ending]:
        """The same, and bring the running jobs up to date. One whose guard was killed keeps its last figures."""
        running = [number for number, claim in self._claims.items() if claim.outcome is None]
        if not running:
            return self.take_notes()
        table, age = processes.Table(), self._age(time.monotonic())
        endings = self.take_notes()  # after the table, so that a guard which is not in it has left its note
        for number in (number for number in running if self._claims[number].outcome is None):
            claim, guard = self._claims[number], int(number[-_PID_DIGITS:])
            if guard in table.by_pid:
                usage = _highest(claim.usage, table.usage(guard))
                self._claims[number] = claim._replace(seconds=round(max(0.0, age - claim.began), 3), usage=usage)
            else:
                self._claims[number] = claim._replace(outcome=Outcome(STOPPED, reason="it was killed"))
        return endings

    def untold(self) -> Dict[str, ConnectedJob]:
        """As many as a report may have, those that have ended first."""
        order = sorted(self._claims, key=lambda number: (self._claims[number].outcome is None, number))
        return {number: self._claims[number] for number in order[:MAX_CONNECTED_JOBS]}

    def forget(self, numbers: Iterable[str]) -> None:
        for number in numbers:
            self._claims.pop(number, None)

    def _begun(self, note: str) -> Optional[ConnectedJob]:
        """A line with the time and the slot's cores, then the job ad."""
        head = re.match(_NUMBER + r" ([0-9]{1,9})\n", note)
        if head is None:
            return None
        texts = {name.lower(): text for name, text in re.findall(r'(?m)^(\w+) = "(.{0,255}).*"$', note)}
        identity = {name: texts[name.lower()] for name in IDENTITY if name.lower() in texts}
        return ConnectedJob(texts.get("globaljobid", ""), identity, int(head.group(2)), self._age(float(head.group(1))))

    @staticmethod
    def _ended(claim: ConnectedJob, note: str) -> ConnectedJob:
        found = re.match(r"(evicted|-?[0-9]{1,3})" + (" " + _NUMBER) * 4, note)
        if found is None:
            return claim
        seconds, user, system, memory_kb = map(float, found.groups()[1:])
        if found.group(1) == "evicted":
            outcome = Outcome(STOPPED, reason="its starter has evicted it")
        else:
            code = int(found.group(1))
            outcome = Outcome(SIGNALLED if code < 0 else EXITED, abs(code), "", seconds)
        usage = _highest(claim.usage, Usage(user, system, int(memory_kb)))
        return claim._replace(seconds=seconds, usage=usage, outcome=outcome)


def read(path: str, limit: int = 1 << 20) -> str:
    """The end of a file that a job may have removed, or replaced with a pipe."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as source:
            source.seek(max(0, os.fstat(source.fileno()).st_size - limit))
            return text_of(source.read(limit))
    except OSError:
        return ""


def _highest(one: Usage, other: Usage) -> Usage:
    return Usage._make([*map(max, one[:-1], other[:-1]), None])
