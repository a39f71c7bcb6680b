"""Runs a job under a condor_starter that has no daemons and no network, for sites that have one on their nodes."""

import marshal
import os
import re
import shlex
import sys
import tempfile
from typing import Dict, List, Optional, Tuple

from condor_hooks.agent.context import bundled
from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.common.files import write_atomically
from condor_hooks.protocol.life_cycle import Exit
from condor_hooks.protocol.messages import EXITED, SIGNALLED, Job


class Starter:
    def __init__(self, program: str, sandbox: Sandbox) -> None:
        self._program, self._sandbox, self._home = program, sandbox, os.path.join(sandbox.work, "starter")

    def prepare(
        self, argv: List[str], environment: Dict[str, str], attributes: Dict[str, str], job: Job
    ) -> Tuple[List[str], Dict[str, str]]:
        """The starter's command line and its own variables.

        The starter insists on changing the mode of what it runs, and sets some variables wrongly for want of a
        slot. So it runs a script of ours, which executes the job.
        """
        variables = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
        words = [sys.executable, "-IS", *map(self._file, ("exec_job.py", "command", "errno"))]
        if "LD_LIBRARY_PATH" in os.environ:  # A Python from a module may not start without it.
            words = ["/usr/bin/env", "LD_LIBRARY_PATH=" + os.environ["LD_LIBRARY_PATH"], *words]
        strings = {**attributes, "Cmd": self._file("job"), "Iwd": self._sandbox.scratch}
        ad = "".join('%s = "%s"\n' % (name, value.replace('"', '\\"')) for name, value in strings.items())
        ad += "JobUniverse = 5\nTransferExecutable = false\nEraseOutputAndErrorOnRestart = %s\n" % (not job.append)
        ad += "CoreSize = %d\nStackSize = %d\n" % (-1 if job.core_size is None else job.core_size, job.stack_size or 0)
        if job.core_name:  # The starter renames a core file by itself.
            ad += "ClusterId = %s\nProcId = %s\n" % tuple(job.core_name.split(".")[1:])
        files = {
            "command": marshal.dumps(([os.fsencode(word) for word in argv], variables)),
            "exec_job.py": bundled("jobs/exec_job.py"),
            "job": os.fsencode("#!/bin/sh\nexec %s\n" % " ".join(map(shlex.quote, words))),
            "job.ad": os.fsencode(ad),
        }
        aside = tempfile.mkdtemp(dir=self._sandbox.home)  # The prologue has run, and may have left links.
        for name, content in files.items():
            write_atomically(os.path.join(aside, name), [content], 0o700)
        self._sandbox.move_in(aside, self._home)
        knobs = {"LOG": self._home, "EXECUTE": self._sandbox.scratch, "USE_PROCD": "false", "USE_SHARED_PORT": "false"}
        settings = {"CONDOR_CONFIG": "ONLY_ENV", **{"_condor_" + name: knobs[name] for name in knobs}}
        ads = ["-job-input-ad", self._file("job.ad"), "-job-output-ad", self._file("result.ad")]
        return [self._program, "-f", "-gridshell", *ads], settings

    def exec_errno(self) -> Optional[int]:
        """Why the job could not start, if it could not."""
        text = self._sandbox.read_end(self._file("errno"))
        return int(text) if text.isdigit() else None

    def ending(self, status: int) -> Exit:
        ad = self._sandbox.read_end(self._file("result.ad"))
        by_signal = re.search(r"^ExitBySignal = true$", ad, re.MULTILINE)
        code = re.search(r"^%s = (\d+)$" % ("ExitSignal" if by_signal else "ExitCode"), ad, re.MULTILINE)
        if code is None:
            excerpt = " ".join(self._sandbox.read_end(self._file("GridshellLog")).splitlines()[-3:])[-300:]
            raise NodeError("%s ended with status %d and no result: %s" % (self._program, status, excerpt))
        return Exit(SIGNALLED if by_signal else EXITED, int(code.group(1)))

    def _file(self, name: str) -> str:
        return os.path.join(self._home, name)
