"""Runs commands on the login host in the site's environment, where they need it."""

from __future__ import annotations

import base64
import re
import shlex
import subprocess
from collections.abc import Sequence

from condor_hooks.common import environment
from condor_hooks.common.text import excerpt
from condor_hooks.ssh.link import Link, LocalShell

# Every host has these, so they work whatever is wrong with the site's modules, and cost no login shell.
_BASIC = frozenset(["chmod", "df", "du", "id", "kill", "ls", "mkdir", "ps", "rm", "tail", "test", "truncate", "uname"])
_MARK = "\n-- condor-hooks --\n"  # It is written to stderr before the SETUP, and to both streams before the command.
# A centre may have made a function of a batch command, which `exec` would not find.
# The command is part of the script, since tcsh takes no word with a line end.
_SCRIPT = """{{
set -- {command}
hooks_mark='{mark}'
{preparation}
hooks_note_changes
printf %s "$hooks_mark"; printf %s "$hooks_mark" >&2
declare -F -- "$1" >/dev/null || exec "$@"
"$@"
}} </dev/null
"""


class SiteShell:
    """Without a SETUP, a command is plain words until it is not found, since a key may be allowed nothing else."""

    def __init__(self, shell: Link | LocalShell, setup: str) -> None:
        self._shell, self._setup = shell, setup
        self._elsewhere: frozenset[str] = frozenset()  # the programs that only a login shell has

    def run(self, argv: Sequence[str], timeout: float = 120) -> subprocess.CompletedProcess[str]:
        shows_environment = bool(self._elsewhere) and [*argv] == ["env"]  # which should be that of those programs
        if (self._setup and argv[0] not in _BASIC) or self._elsewhere.intersection(argv) or shows_environment:
            return self._prepared(argv, timeout)[1]
        plain = self._shell.run(argv, timeout)
        if missing := _not_found(argv, plain):
            has_run, done = self._prepared(argv, timeout)
            if has_run and not _not_found(argv, done):
                self._elsewhere |= missing
                return done
        return plain

    def _prepared(self, argv: Sequence[str], timeout: float) -> tuple[bool, subprocess.CompletedProcess[str]]:
        """Whether the command itself was reached, and its result without what the profile has printed."""
        script = _SCRIPT.format(command=shlex.join(argv), mark=_MARK, preparation=environment.preparation(self._setup))
        done = self._shell.run([*environment.BASH, "-s"], timeout, stdin=script, name=argv[0])
        _, mark, output = done.stdout.partition(_MARK)
        errors = done.stderr.rpartition(_MARK)[2]
        if mark:
            return True, subprocess.CompletedProcess(argv, done.returncode, output, errors)
        if _MARK not in done.stderr:
            errors = f"no login shell could be started with `{' '.join(environment.BASH)} -s`: {errors}"
        return False, subprocess.CompletedProcess(argv, environment.SETUP_FAILED, "", excerpt(errors, 300))


def streaming_command(setup: str) -> tuple[str, list[str]]:
    """For a program such as rsync, which needs its standard input and bears no banner on its output.

    Returns what goes before it on the login host, and what goes before ssh here.
    """
    script = f'{environment.preparation(setup)}printf %s {shlex.quote(_MARK)}; exec "$@"'
    packed = base64.b64encode(script.encode()).decode()  # on one line, for tcsh
    there = [*environment.BASH, "-c", f'eval "$(echo {packed} | base64 -d)"', "bash"]
    here = f'"$@" | {{ while read -r line && [ "$line" != "{_MARK.strip()}" ]; do :; done; exec cat; }}'
    return shlex.join(there), ["sh", "-c", here, "sh"]


def _not_found(argv: Sequence[str], done: subprocess.CompletedProcess[str]) -> set[str]:
    """The program that a shell, env or timeout has not found. Nothing has run then, so it is safe to try again."""
    last = done.stderr.rstrip().rpartition("\n")[2]
    if done.returncode != 127 and not (done.returncode == 1 and last.endswith(": Command not found.")):  # tcsh
        return set()
    programs = [argv[0]] if argv[0] not in ("env", "timeout") else [word for word in argv[1:] if word[:1].isalpha()]
    return {word for word in programs if re.search(rf"(?<![\w/.-]){re.escape(word)}(?![\w/.-])", last)}
