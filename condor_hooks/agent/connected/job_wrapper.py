"""The USER_JOB_WRAPPER on a connected node. It keeps the starter from seeing a job's end that is no result.

A batch system signals all of an allocation's processes at once. A starter that sees its job end before
it gets its own signal reports the job as completed. So this process stands between them, and after
a signal from anyone but the starter it outlives the job until the starter has begun to evict it.
It does the same unless the starter's wrapper, which has watched the job's limits, accepts the result.

It runs inside the confinement and with the job's environment, so nothing but the job's own result rests on it.

usage: job_wrapper.py STARTERS_FOLDER PROGRAM [ARGUMENT]...
"""

import contextlib
import os
import resource
import select
import signal
import sys
import time
from typing import Any, Dict, List, Set

_ALL_SIGNALS = set(range(1, 32)) - {signal.SIGKILL, signal.SIGSTOP}
_LINGER = 0.1  # PBS may signal the job a moment before this process.
_EVICTION_TIMEOUT = 10.0


def _exec_job(argv: List[str], environment: Dict[bytes, bytes], mask: Set[Any], events: int) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        os.execve(argv[0], argv, environment)
    except OSError as error:
        os.write(events, b"unstartable %d %s\n" % (error.errno or 0, b" ".join(os.fsencode(argv[0])[:500].split())))
        os._exit(127)


def main() -> None:
    with open("/proc/self/environ", "rb") as source:  # Python has changed its own copy.
        environment = {name: value for name, _, value in (e.partition(b"=") for e in source.read().split(b"\0") if e)}
    libraries = environment.pop(b"_JOBS_LIBRARY_PATH", None)
    if libraries is not None:
        environment.pop(b"LD_LIBRARY_PATH", None)
        environment.update({b"LD_LIBRARY_PATH": libraries[1:]} if libraries else {})
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
    events = os.open(sys.argv[1] + "/events", os.O_WRONLY)
    answers = os.open(sys.argv[1] + "/answers", os.O_RDONLY | os.O_NONBLOCK)
    starter, began = os.getppid(), time.monotonic()
    if "/.condor_ssh_to_job_" in sys.argv[-1]:  # This is the sshd of a session beside the job, and has no result.
        _exec_job(sys.argv[2:], environment, mask, os.open(os.devnull, os.O_WRONLY))
    os.write(events, b"started\n")
    job = os.fork()
    if job == 0:
        _exec_job(sys.argv[2:], environment, mask, events)

    code, evicted, until = None, False, 0.0
    while code is None or not (evicted or (time.monotonic() >= until and select.select([answers], [], [], 0)[0])):
        info = signal.sigtimedwait(_ALL_SIGNALS, 3600 if code is None else max(_LINGER / 4, until - time.monotonic()))
        if info is None:
            continue
        if info.si_signo == signal.SIGCHLD:
            pid, status = os.waitpid(job, os.WNOHANG) if code is None else (0, 0)
            if pid:
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                until = max(until, time.monotonic() + _LINGER)
                largest_kb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
                os.write(events, b"ended %d %d %d\n" % (code, 1000 * (time.monotonic() - began), largest_kb))
        elif info.si_pid == starter:
            evicted = True
            os.write(events, b"evicted\n")
            if code is None:
                os.kill(job, info.si_signo)
        elif info.si_signo in (signal.SIGCONT, signal.SIGTERM):
            until = time.monotonic() + _EVICTION_TIMEOUT

    with contextlib.suppress(BlockingIOError):
        os.read(answers, 64)  # A job that has taken a checkpoint is started again.
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
    os._exit(code)


if __name__ == "__main__":
    main()
