"""Holds a job that takes more disk than its share, and reruns one whose writes another's excess may have cut short."""

import contextlib
import os
import stat
import time
from typing import Callable, Iterable, Iterator, Optional, Sequence

from condor_hooks.agent.errors import JobError, NodeError
from condor_hooks.agent.limits.scratch import ScratchGauge
from condor_hooks.agent.processes import Process
from condor_hooks.protocol.life_cycle import OUT_OF_RESOURCES, OVER_DISK

_LEAST_MARGIN_KB = 16 << 10
_LEAST_FILE = 4096  # So that a job which uses up the inodes is over its share too.
LARGEST_SIZE = 1 << 60  # A sparse file can be larger than a message can say.


class DiskLimit:
    def __init__(
        self,
        folders: Sequence[str],
        watcher: ScratchGauge,
        share_kb: int,
        limit_kb: Optional[int],
        job: Callable[[], Iterable[Process]],
    ) -> None:
        """A job may use more than `share_kb` until the room runs short, but never much more than `limit_kb`."""
        self._folders, self._watcher, self._share_kb, self._limit_kb = folders, watcher, share_kb, limit_kb
        self._job, self._next_look = job, 0.0
        self._at_start = self._seen = watcher.read()
        self._taken_kb = self._written_kb = self._most_kb = 0
        self.peak_kb = 0  # The sum of the files' sizes, as HTCondor reports it.

    def measure(self) -> None:
        began, sizes, taken, written = time.monotonic(), 0, 0, 0
        for status in self._files():
            sizes += status.st_size if not stat.S_ISDIR(status.st_mode) else 0
            names = max(1, status.st_nlink * stat.S_ISREG(status.st_mode))
            taken += max(status.st_blocks * 512, _LEAST_FILE) // names
            written += min(status.st_blocks * 512, status.st_size) // names  # XFS reserves room ahead of a writer.
        self._written_kb = written // 1024
        self.peak_kb, self._taken_kb = max(self.peak_kb, min(sizes + 1023, LARGEST_SIZE) // 1024), taken // 1024
        self._next_look = time.monotonic() + 4 * (time.monotonic() - began)

    def check_limit(self) -> None:
        """Raises JobError, going by the last measurement."""
        if self._limit_kb is not None and self._written_kb > _with_margin(self._limit_kb):
            raise self._excess(self._limit_kb, self._written_kb, "")

    def check_room(self, has_ended: bool = False) -> None:
        """Raises an AttemptError if the room has run short, and the job must stop or its result is void for that."""
        shortages = self._watcher.read()
        was_full = shortages.full != self._at_start.full or (has_ended and self._watcher.is_full())
        if not was_full and (has_ended or shortages == self._seen or time.monotonic() < self._next_look):
            return
        self._seen = shortages
        self.measure()
        taken_kb = self._taken_kb + self._removed_kb()
        self._most_kb = max(self._most_kb, taken_kb)
        if was_full:  # A job that has filled it may have tidied up since.
            taken_kb = self._most_kb
        share_kb = self._share_kb if self._limit_kb is None else self._limit_kb
        if taken_kb > share_kb + share_kb // 10 and taken_kb > min(_with_margin(share_kb), self._watcher.low >> 10):
            raise self._excess(share_kb, taken_kb, ", and the node's scratch space ran short")
        if was_full:
            raise NodeError("The node's scratch space filled up while the job ran")

    def _files(self) -> Iterator[os.stat_result]:
        with contextlib.suppress(RecursionError):
            for parent, folders, names in (entry for folder in self._folders for entry in os.walk(folder)):
                for name in (*folders, *names):
                    with contextlib.suppress(OSError):
                        yield os.lstat(os.path.join(parent, name))

    def _removed_kb(self) -> int:
        """The room of the files that the job has removed and still holds open."""
        blocks, device = {}, os.stat(self._folders[0]).st_dev
        for folder in ("/proc/%d/fd/" % process.pid for process in self._job()):
            with contextlib.suppress(OSError):
                for status in (os.stat(folder + name) for name in os.listdir(folder)):
                    if status.st_dev == device and not status.st_nlink:
                        blocks[status.st_ino] = status.st_blocks
        return sum(blocks.values()) // 2

    @staticmethod
    def _excess(share_kb: int, taken_kb: int, consequence: str) -> JobError:
        return JobError(
            "Job has gone over its disk limit of %d megabytes%s. Peak usage: %d megabytes. Raise request_disk."
            % (-(-share_kb // 1024), consequence, -(-taken_kb // 1024)),
            OUT_OF_RESOURCES,
            OVER_DISK,
        )


def _with_margin(limit_kb: int) -> int:
    return limit_kb + max(limit_kb // 10, _LEAST_MARGIN_KB)
