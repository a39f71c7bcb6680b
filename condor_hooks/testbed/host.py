"""One host of a running rig."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from condor_hooks.common.errors import Error

T = TypeVar("T")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The seconds after which a wait has hung. Beside other rigs, what takes ten seconds alone can take over a minute.
PATIENCE = 240


@dataclass(frozen=True)
class Host:
    name: str
    pid: int  # its init, as the machine numbers it

    def argv(self, command: Sequence[str], user: str = "root") -> list[str]:
        """The command line that runs `command` on this host, in the user's home."""
        return [
            *("nsenter", f"--target={self.pid}", "--mount", "--pid", "--uts", "--net", "--ipc"),
            *("/usr/bin/setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "--reset-env"),
            *("/usr/bin/env", "--default-signal"),  # what our caller ignores would reach even the jobs
            *("/bin/sh", "-c", f'export PATH={PATH} LANG=C.UTF-8; umask 022; cd; exec "$@"', self.name),
            *command,
        ]

    def attempt(
        self, *command: str, user: str = "root", stdin: str = "", timeout: float = PATIENCE
    ) -> subprocess.CompletedProcess[str]:
        """Run a command that may fail."""
        argv = self.argv(command, user)
        return subprocess.run(
            argv, input=stdin, capture_output=True, encoding="utf-8", errors="replace", timeout=timeout
        )

    def run(self, *command: str, user: str = "root", stdin: str = "", timeout: float = PATIENCE) -> str:
        """Run a command that must succeed, and return what it printed."""
        done = self.attempt(*command, user=user, stdin=stdin, timeout=timeout)
        if done.returncode:
            said = (done.stderr + done.stdout).strip()
            raise Error(f"{shlex.join(command)[:200]} exited {done.returncode} on {self.name}: {said}")
        return done.stdout

    def shell(self, script: str, *arguments: str, user: str = "root") -> str:
        return self.run("bash", "-euc", script, "bash", *arguments, user=user)

    def path(self, path: str | os.PathLike[str]) -> Path:
        """Where the machine sees one of this host's files."""
        return Path(f"/proc/{self.pid}/root") / os.fspath(path).lstrip("/")

    def write(self, path: str, text: str, mode: int = 0o644) -> None:
        target = self.path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
        target.chmod(mode)

    def find(self, *arguments: str) -> str:
        """What find prints. The folders to search must exist, but what vanishes from them meanwhile is no error."""
        done = self.attempt("find", *arguments)
        folders = itertools.takewhile(os.path.isabs, arguments)
        vanished = all(line.endswith("No such file or directory") for line in done.stderr.splitlines())
        if done.returncode and not (done.stderr and vanished and all(self.path(name).exists() for name in folders)):
            raise Error(f"find exited {done.returncode} on {self.name}: {done.stderr.strip()}")
        return done.stdout

    def pids(self, pattern: str) -> list[int]:
        """This host's processes whose command line matches, by the host's own numbering."""
        return [int(pid) for pid in self.attempt("pgrep", "-f", "--", pattern).stdout.split()]

    def programs(self, pattern: str) -> list[int]:
        """The same without their forks, which have the parent's command line until they run another program."""
        rows = [row.split(None, 2) for row in self.run("ps", "-eww", "-o", "pid=,ppid=,args=").splitlines()]
        parents = {int(pid): int(parent) for pid, parent, command in rows if re.search(pattern, command)}
        return [pid for pid, parent in parents.items() if parent not in parents]

    def kill(self, signal: str, pids: Sequence[int]) -> None:
        """Signal processes of this host. One that has just ended is no error."""
        self.attempt("kill", "-s", signal, *map(str, pids))


def wait_for(what: str, condition: Callable[[], T | None], timeout: float = PATIENCE, every: float = 0) -> T:
    """Return the condition's first true value.

    Unless `every` is given, a costly condition is asked less often as the wait goes on, to spare the CPU.
    """
    start = time.monotonic()
    while True:
        began = time.monotonic()
        value = condition()
        if value:
            return value
        now = time.monotonic()
        if now > start + timeout:
            raise Error(f"waited {timeout:g} s in vain for {what}")
        time.sleep(every or min(max(0.2, (now - began) * (2 + 2 * (now - start))), 1))
