"""A connected node's self-test. It runs beside the startd, so after the prologue and inside any STARTD_IMAGE.

The trial job is confined as a starter and its job are. The agent keeps the startd closed until it has passed.
"""

import contextlib
import functools
import os
import subprocess
import tempfile
from typing import List, Optional

from condor_hooks.agent import self_test
from condor_hooks.agent.connected import setup
from condor_hooks.agent.connected.starter_folder import StarterFolder
from condor_hooks.agent.connected.starter_wrapper import confine
from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.isolation.confinement import Command
from condor_hooks.agent.pipe import readable
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.common.files import read_end, remove_tree, write_atomically
from condor_hooks.protocol.messages import SelfTest, SelfTestResult

_RESULT = "self_test_result"
_STEP = 0.2


def main(arguments: List[str]) -> None:
    (node,) = arguments
    settings = setup.read(node)
    tester = self_test.SelfTester(functools.partial(_run, node, settings), settings.disk_interval)
    tester.order(settings.self_test)
    written = None
    while written is None or written.problem:
        tester.wait(_STEP)
        with contextlib.suppress(OSError):  # The scratch space may be full, and no child may be left.
            if tester.result != written:
                codec.write(os.path.join(node, _RESULT), tester.result)
                written = tester.result
            os.waitpid(-1, os.WNOHANG)
        readable([], _STEP if tester.result else 0)


def result(node: str) -> Optional[SelfTestResult]:
    with contextlib.suppress(OSError, Refused):
        return codec.read(SelfTestResult, os.path.join(node, _RESULT))
    return None


def _run(node: str, settings: setup.Setup, test: SelfTest) -> None:
    with contextlib.ExitStack() as stack:
        path = os.path.join(node, "trial_%d" % os.getpid())  # The startd empties EXECUTE as it starts.
        stack.callback(remove_tree, path)
        folder = StarterFolder(node, settings, path)
        scratch = folder.writable + "/execute"
        for name, content in self_test.files(test.script).items():
            write_atomically(os.path.join(scratch, name), [content], 0o755)
        output = stack.enter_context(tempfile.TemporaryFile(dir=node))
        environment = {**folder.environment(), **self_test.VARIABLES, "TMPDIR": scratch, "_CONDOR_SCRATCH_DIR": scratch}
        command = Command([os.path.join(scratch, self_test.PROGRAM)], environment, scratch)
        pid = confine(node, settings, folder, stack).start(command, [subprocess.DEVNULL, output, output])
        _, status = os.waitpid(pid, 0)
        if status:
            code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
            raise NodeError(self_test.failure(test.script, code, read_end("/proc/self/fd/%d" % output.fileno(), 2000)))
