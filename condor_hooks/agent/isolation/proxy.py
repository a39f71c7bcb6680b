"""A child of the agent's that stands for a command in a container, which is another process's child."""

import contextlib
import os
import resource
import signal
import socket
from typing import Optional

from condor_hooks.agent import processes
from condor_hooks.agent.isolation.container_init import Answer
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused

_PASSED_ON = {*signal.Signals, *range(signal.SIGRTMIN, signal.SIGRTMAX)} - {signal.SIGKILL, signal.SIGSTOP}
CLOSING_TIME = 5


def read_answer(init: socket.socket, timeout: Optional[float]) -> Optional[Answer]:
    """None if the container's first process has ended, or is silent."""
    init.settimeout(timeout)
    with contextlib.suppress(OSError, Refused), init.makefile("rb", buffering=0) as lines:
        return codec.loads(Answer, lines.readline(10000))
    return None


def start_proxy(init: socket.socket) -> int:
    """The child passes its signals on to the command, and ends as the command does. The container ends with it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        return processes.fork(lambda: _stand_in(init), keep=init.fileno())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _stand_in(init: socket.socket) -> None:
    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(OSError):
            init.send(bytes([number]))

    status: int = signal.SIGKILL  # That is the command's fate if its container dies.
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in _PASSED_ON:
            signal.signal(number, signal.SIG_IGN if number == signal.SIGPIPE else pass_on)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        answer = read_answer(init, None)
        status = answer.status if answer else status
        read_answer(init, CLOSING_TIME)  # The socket closes once no process of the container is left.
    finally:
        if os.WIFEXITED(status):
            os._exit(os.WEXITSTATUS(status))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        for number in (os.WTERMSIG(status), signal.SIGKILL):
            os.kill(os.getpid(), number)
