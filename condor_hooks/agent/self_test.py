"""A node's test of itself: what split and connected nodes have in common."""

import functools
import os
import re
import signal
import socket
import time
from typing import Callable, Dict, Optional

from condor_hooks.agent import processes
from condor_hooks.agent.errors import AttemptError, ServiceError
from condor_hooks.agent.pipe import Pipe, readable, start_child
from condor_hooks.common import codec
from condor_hooks.common.files import read_end
from condor_hooks.common.text import bytes_of
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import SelfTest, SelfTestResult

PROGRAM = "self-test"
VARIABLES = {"CONDOR_HOOKS_SELF_TEST": "1"}
# An image may have no Bash.
_RUN_SCRIPT = b'#!/bin/sh\nexec "$(command -v bash || echo /bin/sh)" -e ./SELF_TEST\n'
_CLEANUP_TIME = 10


class SelfTester:
    """Runs `trial` in a child, ends it if it hangs, and repeats it while it fails, since the cause may pass.

    `trial` raises an AttemptError or an OSError if the node is unfit. It then runs in each of the test's images.
    """

    def __init__(self, trial: Callable[[SelfTest], None], interval: float) -> None:
        self._trial, self._interval = trial, interval
        self._test: Optional[SelfTest] = None
        self._pipe: Optional[Pipe[SelfTestResult]] = None
        self._due = self._deadline = 0.0
        self._passed = 0  # How many of the test's trials.
        self.pid = 0
        self.result: Optional[SelfTestResult] = None

    def order(self, test: Optional[SelfTest]) -> None:
        if test is None:
            return
        if self._test is None or test.key != self._test.key or (self._test.lacking and not test.lacking):
            self.stop()
            self._due = 0.0
        if self._test is None or test.key != self._test.key:
            self.result, self._passed = None, 0
        self._test = test

    def poll(self) -> bool:
        """Start a trial if one is due, and return whether there is a new result."""
        test, before = self._test, self.result
        if test is None or (before is not None and not before.problem):
            return False
        images = test.images or []
        if self._passed:
            test = test._replace(policy=test.policy._replace(default_image=images[self._passed - 1]), script="")
        try:
            if self._pipe is None and time.monotonic() >= self._due:
                self._deadline = time.monotonic() + test.timeout
                self.pid, self._pipe = start_child(functools.partial(self._run, test), SelfTestResult)
            results = self._pipe.receive() if self._pipe else []
        except (EOFError, OSError):
            results = [SelfTestResult(test.key, "Its process was killed, or could not be started", conclusive=False)]
        if not results and self._pipe is not None and time.monotonic() > self._deadline:
            problem = "It did not finish within SELF_TEST_TIMEOUT, which is %g s" % test.timeout
            results = [SelfTestResult(test.key, problem, conclusive=not test.lacking)]
        if not results:
            return False
        self.stop()
        result = results[0]
        if not result.problem and self._passed < len(images):
            self._passed += 1
            return self.poll()
        if result.problem and self._passed:
            result = result._replace(problem="IMAGES names %s. %s" % (images[self._passed - 1], result.problem))
        self.result, self._due = result, time.monotonic() + self._interval
        return result != before

    def wait(self, seconds: float) -> None:
        """Return once there is a result, or after this long."""
        until = time.monotonic() + seconds
        while not self.poll() and self._pipe is not None and time.monotonic() < until:
            readable([self._pipe], until - time.monotonic())

    def stop(self) -> None:
        """The child then finds its trial dead, cleans up and ends."""
        if self._pipe is not None:
            self._pipe.close()
            self._pipe = None
            processes.kill(processes.ProcessTable().descendants(self.pid))

    def _run(self, test: SelfTest, agent: socket.socket) -> None:
        for number in (signal.SIGCHLD, *processes.ENDING_SIGNALS):
            signal.signal(number, signal.SIG_DFL)
        processes.adopt_orphans()
        result = SelfTestResult(test.key)
        try:
            self._trial(test)
        except (AttemptError, OSError) as error:
            conclusive = not (test.lacking or isinstance(error, ServiceError))
            result = SelfTestResult(test.key, " ".join(str(error).split())[:600], conclusive)
        finally:
            processes.kill_descendants(_CLEANUP_TIME)
        try:
            Pipe(agent, SelfTestResult).send(result)
        except ConnectionError:  # The agent has stopped waiting.
            return


def shipped(folder: str) -> Optional[SelfTest]:
    """The test that came with the allocation in this folder. A node begins with it, so as to wait for no orders."""
    try:
        return codec.read(SelfTest, os.path.join(folder, layout.SELF_TEST), unknown=[])
    except FileNotFoundError:
        return None


def files(script: str) -> Dict[str, bytes]:
    """What the trial job has in its scratch directory. It runs PROGRAM there.

    A script that is named by its path runs there, beside its other files, or else as a copy if the job cannot run it.
    """
    if not script:
        return {PROGRAM: b"#!/bin/sh\n"}
    lines, copies = bytes_of(script), {}
    named = re.match(rb"(['\"]?)(/[^\s'\"$;&|<>]+)\1(\s[^\n]*)?\Z", lines)
    text = read_end(os.fsdecode(named.group(2))) if named else ""
    if named and text.startswith("#!"):
        lines = b'script=\'%s\'; [ -x "$script" ] || script=./script\n"$script"' % named.group(2)
        lines, copies = lines + (named.group(3) or b""), {"script": bytes_of(text)}
    return {PROGRAM: _RUN_SCRIPT, "SELF_TEST": lines + b"\n", **copies}


def failure(script: str, code: int, output: str) -> str:
    """A negative code stands for a signal."""
    ending = "exited %d" % code if code >= 0 else "died of signal %d" % -code
    said = " ".join(output.split())[-250:]
    return "%s %s%s" % ("The site's SELF_TEST" if script else "A trial job", ending, said and ": " + said)
