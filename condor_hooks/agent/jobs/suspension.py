"""Stops and continues all of a job's processes, for condor_suspend and condor_continue."""

import contextlib
import os
import signal
import time
from typing import Optional, Set

from condor_hooks.agent import processes

_PASSES = 10
_REPEAT_AFTER = 10.0


class Suspension:
    def __init__(self) -> None:
        self.count: Optional[int] = None  # Of the stopped processes. None means that the job was never suspended.
        self._next_stop = 0.0

    def follow(self, is_wanted: bool) -> None:
        """A suspended job is stopped again and again, as the batch system's own resumption continues it too."""
        if is_wanted and (time.monotonic() >= self._next_stop or not self.count):
            self.count, self._next_stop = max(_signal_all(signal.SIGSTOP), 1), time.monotonic() + _REPEAT_AFTER
        elif self.count and not is_wanted:
            _signal_all(signal.SIGCONT)
            self.count = 0

    def ended(self) -> Optional[int]:
        """The count for a job that has ended."""
        return self.count and 0


def _signal_all(number: int) -> int:
    """A process may fork before its signal arrives, so this looks again until it finds no new one."""
    signalled: Set[int] = set()
    for _ in range(_PASSES):
        # Parents come first. Otherwise a shell would see its child stop, and take that child's terminal away.
        new = [process.pid for process in processes.ProcessTable().job(os.getpid()) if process.pid not in signalled]
        for pid in new if number == signal.SIGSTOP else reversed(new):
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        signalled.update(new)
        if not new:
            break
    return len(signalled)
