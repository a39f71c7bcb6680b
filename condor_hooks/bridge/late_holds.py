"""Finds the jobs that are held after their hook has ended, as when the access point cannot store the output."""

from __future__ import annotations

import contextlib
from pathlib import Path

from condor_hooks.bridge.nodes import Node
from condor_hooks.bridge.usage import UsageRecorder
from condor_hooks.common.errors import Error
from condor_hooks.common.files import read_end
from condor_hooks.condor import processes
from condor_hooks.protocol import starter_log

_READ = 1 << 16


class LateHolds:
    def __init__(self, logs: Path, usage: UsageRecorder) -> None:
        self._logs, self._usage = logs, usage
        self._watched: dict[str, tuple[int, Path]] = {}  # each attempt's starter, and its log

    def watch(self, attempt: str, node: Node, uid: int) -> None:
        """Call this while the attempt's entry is still open."""
        entry = self._usage.running.get(attempt)
        if entry is not None and entry.starter:
            slot = f"slot1_{uid - node.record.first_uid + 1}"
            self._watched[attempt] = entry.starter, self._logs / node.name / f"StarterLog.{slot}"

    def forget(self, attempt: str) -> None:
        """Its output has been stored since, and a starter that has lost its shadow can outlast that."""
        self._watched.pop(attempt, None)

    def check(self) -> None:
        """Read what the starters that have ended have logged."""
        for attempt, (pid, path) in [*self._watched.items()]:
            if processes.find(pid) is None:
                with contextlib.suppress(Error):  # the ledger is busy, so this is tried again
                    if reason := starter_log.hold_reason(_lines_of(pid, path)):
                        self._usage.note_hold(attempt, reason)
                    del self._watched[attempt]


def _lines_of(pid: int, path: Path) -> str:
    text = read_end(str(path), _READ)
    if len(text) < _READ:  # It may just have been rotated.
        text = read_end(f"{path}.old", _READ) + text
    # A transfer runs in a child, which logs under its own id between the starter's lines.
    return text.partition(f"(pid:{pid}) ")[2].rpartition(f"(pid:{pid}) ")[0]
