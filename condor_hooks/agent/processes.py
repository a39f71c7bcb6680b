"""Starting, measuring and killing process trees. They are read from /proc, as the account may have no cgroups."""

import contextlib
import functools
import logging
import os
import select
import signal
import subprocess
import time
from typing import Any, Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional

from condor_hooks.common.files import read_end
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
    program: bytes  # Where its code and its stack begin, which only an exec changes.


class ProcessTable:
    """The node's processes at one moment."""

    def __init__(self) -> None:
        self.by_pid: Dict[int, Process] = {}
        self._children: Dict[int, List[Process]] = {}
        for process in read_all(int(name) for name in os.listdir("/proc") if name.isdigit()):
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

    def job(self, pid: int) -> List[Process]:
        """The descendants, but not the mere copies of this process that help it to confine them."""
        own = self.by_pid[pid].program if pid in self.by_pid else None
        return [process for process in self.descendants(pid) if process.program != own]

    def usage(self, pid: int) -> Usage:
        """The usage of all that this process has started, living or reaped."""
        top, tree = self.by_pid[pid], list(self.descendants(pid))
        return Usage(
            user_cpu=top.reaped_user_cpu + sum(p.user_cpu + p.reaped_user_cpu for p in tree),
            system_cpu=top.reaped_system_cpu + sum(p.system_cpu + p.reaped_system_cpu for p in tree),
            memory_kb=sum(p.rss_kb for p in tree if p.program != top.program),
        )


def read_all(pids: Iterable[int]) -> List[Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            found.append(_read(pid))
    return found


def _read(pid: int) -> Process:
    with open("/proc/%d/stat" % pid, "rb", buffering=0) as source:
        fields = source.read(4096).rpartition(b")")[2].split()
    user, system, reaped_user, reaped_system = (int(fields[index]) / _TICKS for index in range(11, 15))
    rss_kb, program = int(fields[21]) * _PAGE_KB, b" ".join(fields[23:26])
    return Process(pid, int(fields[1]), user, system, reaped_user, reaped_system, rss_kb, program)


def memory_cgroups() -> Iterator[str]:
    """The folders of this process's control group and of those above it, in either version."""
    for _, controllers, path in (line.split(":", 2) for line in read_end("/proc/self/cgroup").splitlines()):
        parts = path.split("/")
        for depth in range(len(parts), 0, -1) if controllers in ("", "memory") else ():
            yield os.path.join("/sys/fs/cgroup", controllers, *parts[:depth])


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
        # Their numbers stay taken, or one of our old objects would close a new file as it is collected.
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, keep, nothing}:
            os.dup2(nothing, descriptor, inheritable=False)
        work()
    except BaseException:
        logging.exception("a child process has failed")
    finally:
        os._exit(0)


def wait(pid: int, timeout: float) -> Optional[int]:
    """A child's wait status, or None if it has not ended in time."""
    began = time.monotonic()
    while time.monotonic() < began + timeout:
        found, status = os.waitpid(pid, os.WNOHANG)
        if found:
            return status
        select.select([], [], [], min(0.0005 + (time.monotonic() - began) / 10, 0.05))
    return None


def reap(wanted: int) -> Optional[int]:
    """Reap the children that have ended, up to the wanted one. Returns its wait status, if it is among them."""
    with contextlib.suppress(ChildProcessError):
        for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
            if pid == wanted:
                return status
    return None


def wait_for_file(path: str, maker: "subprocess.Popen[bytes]", timeout: float) -> bool:
    """Whether the file has appeared before the timeout, and before the process that should make it has ended."""
    deadline = time.monotonic() + timeout
    while not os.path.exists(path):
        if maker.poll() is not None or time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def adopt_orphans(wanted: bool = True) -> None:
    """Keep every descendant below this process, even one that detaches itself."""
    _prctl(_PR_SET_CHILD_SUBREAPER, int(wanted))


def quit_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGQUIT))


def _prctl(option: int, value: int) -> None:
    with contextlib.suppress(ImportError, OSError):
        call_libc("prctl", option, value, 0, 0, 0)


def call_libc(name: str, *arguments: object) -> int:
    import ctypes  # Some sites build Python without it.

    # A plain int would fill only half of a register.
    result: int = getattr(_libc(), name)(*(ctypes.c_long(word) if type(word) is int else word for word in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), "%s: %s" % (name, os.strerror(ctypes.get_errno())))
    return result


@functools.lru_cache(maxsize=1)
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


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
