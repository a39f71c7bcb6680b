"""The USER_JOB_WRAPPER on a connected node. It keeps the end of an allocation from completing a job.

A batch system signals all of an allocation's processes at once. A starter that sees its job end before
it gets its own signal reports the job as completed. So this process stands between them, and after
a signal from anyone but the starter it outlives the job until the starter has begun to evict it.

usage: job_wrapper.py NOTES_FOLDER PROGRAM [ARGUMENT]...
"""

import contextlib
import os
import re
import resource
import signal
import sys
import time
from typing import Any, Dict, List, Set

_ALL_SIGNALS = set(range(1, 32)) - {signal.SIGKILL, signal.SIGSTOP}
_LINGER = 0.1  # PBS may signal the job a moment before this process.
_EVICTION_TIMEOUT = 10.0


def _exec_job(argv: List[str], environment: Dict[bytes, bytes], mask: Set[Any]) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        os.execve(argv[0], argv, environment)
    except OSError as error:
        sys.stderr.write("Failed to execute %r: %s\n" % (argv[0], error.strerror))
        sys.stderr.flush()
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _write_note(path: str, text: bytes) -> None:
    """The agent reports these notes to the bridge, which keeps the accounts and rests a node that fails its jobs."""
    with contextlib.suppress(OSError):
        with open(path + ".partial", "wb") as note:
            note.write(text)
        os.rename(path + ".partial", path)


def _read_ad(variable: str) -> bytes:
    with contextlib.suppress(OSError, KeyError), open(os.environ[variable], "rb") as ad:
        return ad.read(1 << 19)
    return b""


def main() -> None:
    with open("/proc/self/environ", "rb") as source:  # Python has changed its own copy.
        environment = {name: value for name, _, value in (e.partition(b"=") for e in source.read().split(b"\0") if e)}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
    starter, began, notes = os.getppid(), time.monotonic(), "%s/%d%07d" % (sys.argv[1], time.time(), os.getpid())
    cpus = re.search(rb"(?im)^Cpus = ([0-9]{1,9})$", _read_ad("_CONDOR_MACHINE_AD"))
    _write_note(notes + ".began", b"%.3f %s\n%s" % (began, cpus.group(1) if cpus else b"1", _read_ad("_CONDOR_JOB_AD")))
    job = os.fork()
    if job == 0:
        _exec_job(sys.argv[2:], environment, mask)

    status, evicted, until = None, False, 0.0
    while status is None or (not evicted and time.monotonic() < until):
        info = signal.sigtimedwait(_ALL_SIGNALS, 3600 if status is None else max(0.0, until - time.monotonic()))
        if info is None:
            continue
        if info.si_signo == signal.SIGCHLD:
            if status is None:
                pid, found = os.waitpid(job, os.WNOHANG)
                status = found if pid else None
                until = max(until, time.monotonic() + _LINGER)
        elif info.si_pid == starter:
            evicted = True
            if status is None:
                os.kill(job, info.si_signo)
        elif info.si_signo in (signal.SIGCONT, signal.SIGTERM):
            until = time.monotonic() + _EVICTION_TIMEOUT

    code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    used, how = resource.getrusage(resource.RUSAGE_CHILDREN), b"evicted" if evicted else b"%d" % code
    figures = time.monotonic() - began, used.ru_utime, used.ru_stime, used.ru_maxrss
    _write_note(notes + ".ended", b"%s %.3f %.3f %.3f %d" % (how, *figures))
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
    os._exit(code)


if __name__ == "__main__":
    main()
