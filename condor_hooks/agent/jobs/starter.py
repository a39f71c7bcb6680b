"""Runs a job under a condor_starter that has no daemons and no network, for sites that have one on their nodes."""

import marshal
import os
import re
import shlex
import sys
from typing import Dict, List, Optional, Tuple

from condor_hooks.agent.context import install_program
from condor_hooks.agent.errors import NodeError
from condor_hooks.common.files import read_end, write_atomically
from condor_hooks.protocol.messages import EXITED, SIGNALLED


class Starter:
    def __init__(self, program: str, home: str, scratch: str) -> None:
        self._program, self._home, self._scratch = program, home, scratch

    def prepare(
        self, argv: List[str], environment: Dict[str, str], attributes: Dict[str, str], append: bool
    ) -> Tuple[List[str], Dict[str, str]]:
        """The starter's command line and environment.

        The starter insists on changing the mode of what it runs, and sets some variables wrongly for want of a
        slot. So it runs a script of ours, which executes the job.
        """
        variables = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
        write_atomically(self._file("command"), [marshal.dumps(([os.fsencode(word) for word in argv], variables))])
        script = install_program("jobs/exec_job.py", self._home, "exec_job.py")
        words = map(shlex.quote, [sys.executable, "-IS", script, self._file("command"), self._file("errno")])
        write_atomically(self._file("job"), [os.fsencode("#!/bin/sh\nexec %s\n" % " ".join(words))], 0o700)

        strings = {**attributes, "Cmd": self._file("job"), "Iwd": self._scratch}
        ad = "".join('%s = "%s"\n' % (name, value.replace('"', '\\"')) for name, value in strings.items())
        ad += "JobUniverse = 5\nTransferExecutable = false\nEraseOutputAndErrorOnRestart = %s\n" % (not append)
        write_atomically(self._file("job.ad"), [os.fsencode(ad)])
        knobs = {"LOG": self._home, "EXECUTE": self._scratch, "USE_PROCD": "false", "USE_SHARED_PORT": "false"}
        settings = {**os.environ, "CONDOR_CONFIG": "ONLY_ENV", **{"_condor_" + name: knobs[name] for name in knobs}}
        ads = ["-job-input-ad", self._file("job.ad"), "-job-output-ad", self._file("result.ad")]
        return [self._program, "-f", "-gridshell", *ads], settings

    def exec_errno(self) -> Optional[int]:
        """Why the job could not start, if it could not."""
        text = read_end(self._file("errno"))
        return int(text) if text.isdigit() else None

    def ending(self, status: int) -> Tuple[str, int]:
        ad = read_end(self._file("result.ad"))
        by_signal = re.search(r"^ExitBySignal = true$", ad, re.MULTILINE)
        code = re.search(r"^%s = (\d+)$" % ("ExitSignal" if by_signal else "ExitCode"), ad, re.MULTILINE)
        if code is None:
            excerpt = " ".join(read_end(self._file("GridshellLog")).splitlines()[-3:])[-300:]
            raise NodeError("%s ended with status %d and no result: %s" % (self._program, status, excerpt))
        return SIGNALLED if by_signal else EXITED, int(code.group(1))

    def _file(self, name: str) -> str:
        return os.path.join(self._home, name)
