"""Starting, measuring and killing process trees. They are read from /proc, as the account may have no cgroups."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from typing import Callable, Dict, Iterable, Iterator, List, NamedTuple

from condor_hooks.protocol.messages import Usage

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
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


class ProcessTable:
    """The node's processes at one moment."""

    def __init__(self) -> None:
        self.by_pid: Dict[int, Process] = {}
        self._children: Dict[int, List[Process]] = {}
        for name in os.listdir("/proc"):
            if name.isdigit():
                with contextlib.suppress(OSError, IndexError):  # It has just ended.
                    process = _read(int(name))
                    self.by_pid[process.pid] = process
                    self._children.setdefault(process.parent, []).append(process)

    def descendants(self, pid: int) -> Iterator[Process]:
        seen, waiting = {pid}, [pid]
        while waiting:
            for child in self._children.get(waiting.pop(), ()):
                if child.pid not in seen:  # A reused pid can make a loop.
                    seen.add(child.pid)
                    waiting.append(child.pid)
                    yield child

    def usage(self, pid: int) -> Usage:
        """The usage of all that this process has started, living or reaped."""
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


def peak_usage(earlier: Usage, later: Usage) -> Usage:
    """No figure ever falls, except the GPUs' average."""
    return Usage._make([*map(max, earlier[:-1], later[:-1]), later.gpus])


def fork(work: Callable[[], object], keep: int = -1) -> int:
    """Start a child that has only our streams and `keep`, since someone may wait for our other files to close."""
    pid = os.fork()
    if pid:
        return pid
    try:
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, keep}:
            with contextlib.suppress(OSError):  # The listing's own descriptor is closed already.
                os.close(descriptor)
        work()
    except BaseException:
        logging.exception("a child process has failed")
    finally:
        os._exit(0)


def wait_for_file(path: str, maker: "subprocess.Popen[bytes]", timeout: float) -> bool:
    """Whether the file has appeared before the timeout, and before the process that should make it has ended."""
    deadline = time.monotonic() + timeout
    while not os.path.exists(path):
        if maker.poll() is not None or time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def adopt_orphans() -> None:
    """Keep every descendant below this process, even one that detaches itself."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def quit_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGQUIT))


def _prctl(option: int, value: int) -> None:
    with contextlib.suppress(ImportError, OSError):
        call_libc("prctl", option, value, 0, 0, 0)


def call_libc(name: str, *arguments: object) -> None:
    import ctypes  # Some sites build Python without it.

    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), "%s: %s" % (name, os.strerror(ctypes.get_errno())))


def kill(processes: Iterable[Process]) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            os.kill(process.pid, signal.SIGKILL)


def kill_descendants(timeout: float = 30) -> None:
    """Kill and reap all below this process. One that hangs in the kernel is left after a while."""
    deadline = time.monotonic() + timeout
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                kill(ProcessTable().descendants(os.getpid()))
                time.sleep(0.01)
