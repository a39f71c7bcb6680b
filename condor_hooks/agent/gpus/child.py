"""Work in a child process, because a driver can hang or crash its caller. A fork needs no second interpreter."""

import contextlib
import os
import resource
import select
import signal
import time
from typing import Callable, Generic, Type, TypeVar

from condor_hooks.agent import processes
from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused

T = TypeVar("T")
_KILL_TIMEOUT = 0.5  # A killed child that hangs in the kernel never ends.


def fork(work: Callable[[], object], keep: int = -1) -> int:
    """Start a process group that has none of our streams, signal handlers or files, except `keep`."""

    def detached() -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in range(1, signal.NSIG):
            if number in (signal.SIGCHLD, signal.SIGALRM) or callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in {0, 1, 2} - {keep}:
            os.dup2(nothing, descriptor)
        work()

    return processes.fork(detached, keep)


def end(pid: int) -> int:
    """Kill what `fork` has started, and return its wait status if that can be had."""
    deadline = time.monotonic() + _KILL_TIMEOUT
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError, ProcessLookupError):  # The agent or the kernel may have reaped it.
        while time.monotonic() < deadline:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return status
            os.kill(pid, signal.SIGKILL)  # It may not have made its group yet.
            time.sleep(0.001)
    return 0


class ChildCall(Generic[T]):
    """A function that runs in a child. `who` is the subject of a sentence that says why it did not return."""

    def __init__(self, who: str, kind: Type[T], function: Callable[[], T], timeout: float) -> None:
        self._who, self._kind, self._timeout = who, kind, timeout
        self._deadline, self._answer = time.monotonic() + timeout, b""
        self._pipe, writing = os.pipe()
        try:
            self.pid = fork(lambda: self._serve(function, writing), writing)
        except OSError as error:
            os.close(self._pipe)
            raise Error("no process could be started for %s: %s" % (who, error.strerror)) from None
        finally:
            os.close(writing)

    def is_done(self, wait: bool = False) -> bool:
        while not self._answer.endswith(b"\n"):
            left = max(self._deadline - time.monotonic(), 0)
            if not select.select([self._pipe], [], [], left if wait else 0)[0]:
                return wait or not left
            self._answer += os.read(self._pipe, 1 << 16) or b"\0\n"
        return True

    def result(self) -> T:
        """Wait for it. This must be called exactly once."""
        self.is_done(wait=True)
        os.close(self._pipe)
        status = end(self.pid)
        if not self._answer.endswith(b"\n") or os.WTERMSIG(status) == signal.SIGALRM:
            raise Error("%s gave no answer in %g s" % (self._who, self._timeout))
        if self._answer.startswith(b"!"):
            raise Error(self._answer[1:-1].decode("ascii"))
        try:
            return codec.loads(self._kind, self._answer)
        except Refused:
            cause = " with signal %d" % os.WTERMSIG(status) if os.WIFSIGNALED(status) else ""
            raise Error("%s crashed%s" % (self._who, cause)) from None

    def _serve(self, function: Callable[[], T], pipe: int) -> None:
        signal.alarm(int(self._timeout) + 2)  # The parent may be gone by then.
        try:
            answer = codec.dumps(function())
        except Exception as error:
            text = str(error) if isinstance(error, Error) else "%s failed: %r" % (self._who, error)
            answer = b"!" + " ".join(text.split()).encode("ascii", "replace")
        with open(pipe, "wb") as parent:
            parent.write(answer + b"\n")
