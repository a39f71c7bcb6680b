"""Benchmarks on a rig of their own. Each figure stands beside its baseline from the same run."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from condor_hooks.testbed.host import Host, wait_for

ROUND_TRIP_MS = 20
DAEMON = "condor_hooks daemon bridge"


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_most is None or self.value <= self.at_most) and (
            self.at_least is None or self.value >= self.at_least
        )


@contextlib.contextmanager
def delayed(host: Host) -> Iterator[int]:
    """Yields a port on which this host's sshd is a round trip further away."""
    host.shell(f"setsid python3 /opt/testbed/delay.py 2222 {ROUND_TRIP_MS / 2} &>/dev/null &")
    wait_for("the relay", lambda: host.run("ss", "-Hltn", "sport = 2222"))
    try:
        yield 2222
    finally:
        host.kill("TERM", host.pids("delay.py"))


@contextlib.contextmanager
def warm_memory(host: Host, mib: int = 1500) -> Iterator[None]:
    """Frees used memory at its end. In a virtual machine, a first touch of memory costs more than any copy."""
    host.shell(f"head -c {mib}M /dev/zero >/tmp/ballast")
    yield
    host.run("rm", "/tmp/ballast")


def cpu_seconds(host: Host, pattern: str) -> float:
    """Of the processes whose command line matches, and of the children that they have reaped."""
    ticks = 0
    for pid in host.pids(pattern):
        with contextlib.suppress(OSError):  # it has ended
            ticks += sum(map(int, host.path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def memory_kb(host: Host, pid: int, file: str, field: str) -> int:
    try:
        return sum(map(int, re.findall(rf"^{field}:\s+(\d+)", host.path(f"/proc/{pid}/{file}").read_text(), re.M)))
    except OSError:  # it has ended
        return 0


def hardware() -> str:
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    model = models[0].partition(": ")[2] if models else os.uname().machine
    return f"{os.cpu_count()} cores of {model}, {memory:.0f} GiB"
