"""Keeps the hooks' fork server running: see hook/fork_server.py."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import time
from pathlib import Path

from condor_hooks.common.backoff import backoff
from condor_hooks.common.files import write_atomically
from condor_hooks.common.text import printable, text_of
from condor_hooks.slots.folder import program

log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 10, 3600  # One that lives for the longest pause has its failures forgiven.


class ForkServer:
    def __init__(self, code: Path, socket: Path) -> None:
        self._code, self._socket = code, socket
        self._process: subprocess.Popen[bytes] | None = None
        self._uids, self._due, self._started, self._failures = range(0), 0.0, 0.0, 0

    def step(self, uids: range) -> None:
        """`uids` are those whom it may serve."""
        now = time.monotonic()
        if self._process is not None and uids != self._uids:
            self.stop()
        elif self._process is not None and (status := self._process.poll()) is not None:
            reason = self.stop() or f"status {status}"
            self._failures = 1 if now - self._started > _LONGEST_PAUSE else self._failures + 1
            pause = backoff(self._failures, _FIRST_PAUSE, _LONGEST_PAUSE)
            log.warning("The hooks' fork server has ended, so they start more slowly for %g s: %s", pause, reason)
            self._due = now + pause
        if self._process is None and now >= self._due:
            self._started = now
            self._start(uids)

    def stop(self) -> str:
        """Returns the last line that it has printed. What it has forked goes on."""
        process, self._process = self._process, None
        if process is None:
            return ""
        process.kill()
        return printable(text_of(process.communicate()[1]).strip().rpartition("\n")[2])

    def _start(self, uids: range) -> None:
        # Jobs' uids get a copy of its memory, so it has neither the master's session key nor its configuration.
        environment = {name: value for name, value in os.environ.items() if name.startswith("_CONDOR_ANCESTOR_")}
        environment["CONDOR_CONFIG"] = "ONLY_ENV"
        script, pipe = self._code / "fork_server.py", subprocess.PIPE
        write_atomically(str(script), [program(self._code, "fork_server", "main").encode()], 0o644)
        command = [sys.executable, "-IS", str(script), str(self._socket), str(uids[0]), str(uids[-1])]
        self._process, self._uids = subprocess.Popen(command, stdin=pipe, stderr=pipe, env=environment, cwd="/"), uids
