"""Counts the starters that have died under a startd, on the bridge and on a connected node alike.

HTCondor only logs such a death, and the job is matched again at once, often to the same slot.
"""

import contextlib
import glob
import os
import re
from typing import Iterator, Optional, Set, Tuple

from condor_hooks.common.files import read_end
from condor_hooks.common.text import printable, text_of

_EVENT = re.compile(
    r"Starter pid \d+ (?P<exit>died on signal \d+|exited with status \d+)"
    r"|(?P<slot>slot\w+)(?:\[[\d.]+\])?: (?:(?P<start>Changing activity: Idle -> Busy)"
    r"|(?P<stop>Called deactivate_claim|Changing .* -> Preempting)|(?P<end>State change: starter exited))"
)
_MOST_BYTES = 1 << 20
_REPEATED = 3
# Deaths are forgotten after this long without another, or after ten times their usual distance if that is sooner.
_MEMORY, _LEAST_MEMORY = 3600.0, 60.0


class StarterDeaths:
    def __init__(self, logs: str) -> None:
        """`logs` is the startd's LOG. What it has logged so far does not count."""
        self._logs, self._path = logs, os.path.join(logs, "StartLog")
        self._position: Optional[Tuple[int, int]] = None  # the log's inode, and how far it has been read
        self._count, self._first, self._last, self._cause = 0, 0.0, 0.0, ""
        self._stopping: Set[str] = set()  # the slots whose starters were told to stop
        self._exit = ""  # of a starter whose slot the log has yet to name

    def problem(self, now: float) -> str:
        """Says how starters die, if they do so again and again. `now` is by a monotonic clock."""
        memory = _MEMORY
        if self._count >= _REPEATED:
            memory = min(memory, max(_LEAST_MEMORY, 10 * (self._last - self._first) / (self._count - 1)))
        if now - self._last > memory:
            self._count = 0
        deaths = [*self._deaths(self._news())]
        if deaths:
            self._first = self._first if self._count else now
            self._count, self._last = self._count + len(deaths), now
            self._cause = printable("the last one " + deaths[-1] + self._last_words())[:400]
        return "%d starters have died, and %s" % (self._count, self._cause) if self._count >= _REPEATED else ""

    def _deaths(self, log: str) -> Iterator[str]:
        """A starter that was told to stop, as for condor_rm, often ends with an error too, and that is no death."""
        for event in _EVENT.finditer(log):
            slot = event.group("slot")
            if event.group("exit"):
                self._exit = event.group("exit")
            elif event.group("start"):
                self._stopping.discard(slot)
            elif event.group("stop"):
                self._stopping.add(slot)
            else:
                if self._exit not in ("", "exited with status 0") and slot not in self._stopping:
                    yield self._exit
                self._exit = ""

    def _news(self) -> str:
        try:
            with open(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
                status = os.fstat(log.fileno())
                inode, offset = self._position or (status.st_ino, status.st_size)
                offset = offset if inode == status.st_ino and offset <= status.st_size else 0  # It may have rotated.
                offset = log.seek(max(offset, status.st_size - _MOST_BYTES))
                lines = b"".join(log.read(_MOST_BYTES).rpartition(b"\n")[:2])
        except OSError:
            self._position = self._position or (0, 0)
            return ""
        self._position = status.st_ino, offset + len(lines)
        return text_of(lines)

    def _last_words(self) -> str:
        """A starter that gives up logs why."""
        with contextlib.suppress(OSError):
            paths = glob.glob(os.path.join(glob.escape(self._logs), "StarterLog*"))
            for path in sorted(paths, key=os.path.getmtime, reverse=True)[:_REPEATED]:
                errors = re.findall(r"\bERROR:? (.+)", read_end(path, 8192).rpartition("STARTING UP")[2])
                if errors:
                    return ": " + "; ".join(errors[-2:])
        return ""
