"""This host's processes, as /proc shows them, and our daemons among them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The names in DAEMON_LIST, by the arguments that the drop-ins give them.
BRIDGE, SLOTS = "CONDOR_HOOKS_BRIDGE", "CONDOR_HOOKS_SLOTS"
_DAEMONS = {
    "daemon bridge": BRIDGE,
    "daemon slots": SLOTS,
    "monitor daemon": "CONDOR_HOOKS_MONITOR",
    "xrootd daemon": "CONDOR_HOOKS_XROOTD_DAEMON",
}


class Process(NamedTuple):
    pid: int
    name: str
    parent: int
    started: int  # in clock ticks since the boot, which tells it from a later process with the same pid

    def words(self, file: str) -> list[str]:
        """Its `cmdline` or `environ`. They are empty if it has ended, or may not be looked into."""
        with contextlib.suppress(OSError):
            return os.fsdecode(Path(f"/proc/{self.pid}/{file}").read_bytes()).split("\0")
        return []


def find(pid: int) -> Process | None:
    """The process with this pid, unless it has ended."""
    try:
        name, _, rest = os.fsdecode(Path(f"/proc/{pid}/stat").read_bytes()).partition("(")[2].rpartition(")")
    except (FileNotFoundError, ProcessLookupError):
        return None
    fields = rest.split()
    return None if fields[0] == "Z" else Process(pid, name, int(fields[1]), int(fields[19]))


def running() -> Iterator[Process]:
    return filter(None, (find(int(name)) for name in os.listdir("/proc") if name.isdigit()))


def daemons() -> Iterator[tuple[str, Process]]:
    """Each of our daemons that a condor_master runs, with its name in DAEMON_LIST."""
    processes = list(running())
    masters = {process.pid for process in processes if process.name == "condor_master"}
    for process in (process for process in processes if process.parent in masters):
        arguments = re.search(r"condor[-_]hooks (\w+ \w+) $", " ".join(process.words("cmdline")))
        if arguments and arguments[1] in _DAEMONS:
            yield _DAEMONS[arguments[1]], process
