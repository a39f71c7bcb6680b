"""Process trees, read from /proc: an unprivileged account cannot count on cgroups."""

import contextlib
import os
import signal
import time
from typing import Dict, Iterable, Iterator, List, NamedTuple

from condor_hooks.protocol.messages import Usage

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE_KB = os.sysconf("SC_PAGE_SIZE") // 1024
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Process(NamedTuple):
    pid: int
    parent: int
    user_cpu: float
    system_cpu: float
    reaped_user_cpu: float
    reaped_system_cpu: float
    rss_kb: int


class Table:
    """The node's processes at one moment."""

    def __init__(self) -> None:
        self.by_pid: Dict[int, Process] = {}
        self._children: Dict[int, List[Process]] = {}
        for name in os.listdir("/proc"):
            if name.isdigit():
                with contextlib.suppress(OSError, IndexError):  # it has just ended
                    process = _read(int(name))
                    self.by_pid[process.pid] = process
                    self._children.setdefault(process.parent, []).append(process)

    def descendants(self, pid: int) -> Iterator[Process]:
        seen, waiting = {pid}, [pid]
        while waiting:
            for child in self._children.get(waiting.pop(), ()):
                if child.pid not in seen:  # a reused pid can make a loop
                    seen.add(child.pid)
                    waiting.append(child.pid)
                    yield child

    def usage(self, pid: int) -> Usage:
        """Of all that this process has started, living or reaped."""
        top, tree = self.by_pid[pid], list(self.descendants(pid))
        return Usage(
            user_cpu=top.reaped_user_cpu + sum(p.user_cpu + p.reaped_user_cpu for p in tree),
            system_cpu=top.reaped_system_cpu + sum(p.system_cpu + p.reaped_system_cpu for p in tree),
            memory_kb=sum(p.rss_kb for p in tree),
        )


def _read(pid: int) -> Process:
    with open("/proc/%d/stat" % pid, "rb", buffering=0) as source:
        fields = source.read(4096).rpartition(b")")[2].split()
    user, system, reaped_user, reaped_system = (int(fields[index]) / _TICKS for index in range(11, 15))
    return Process(pid, int(fields[1]), user, system, reaped_user, reaped_system, int(fields[21]) * _PAGE_KB)


def proportional_kb(process: Process) -> int:
    """Its memory, with each shared page divided among the processes that share it. Slow."""
    for name in ("smaps_rollup", "smaps"):
        with contextlib.suppress(OSError), open("/proc/%d/%s" % (process.pid, name), "rb") as source:
            return sum(int(line.split()[1]) for line in source if line.startswith(b"Pss:"))
    return process.rss_kb if os.path.exists("/proc/%d" % process.pid) else 0


def adopt_orphans() -> None:
    """Keep every descendant below this process, even one that detaches itself."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def quit_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGQUIT))


def _prctl(option: int, value: int) -> None:
    with contextlib.suppress(ImportError):  # some sites build Python without it
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def kill(processes: Iterable[Process]) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            os.kill(process.pid, signal.SIGKILL)


def kill_descendants(patience: float = 30) -> None:
    """Kill and reap all below this process. One that hangs in the kernel is left after a while."""
    deadline = time.monotonic() + patience
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                kill(Table().descendants(os.getpid()))
                time.sleep(0.01)
