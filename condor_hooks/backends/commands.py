"""Runs a batch system's commands on the login host, free of what the account's profile would make them do."""

from __future__ import annotations

import functools
import re
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from condor_hooks.common.environment import SETUP_FAILED
from condor_hooks.common.errors import Error

if TYPE_CHECKING:
    from condor_hooks.ssh.link import Shell

_NOT_FOUND, _REMEMBERED = 127, 10000
_REFUSAL_PAUSE = 3600  # The centre may count each command that a restricted key refuses.


@dataclass(frozen=True)
class EnvironmentRules:
    """By program, a pattern for the variables that it must not get, and the variables that it needs."""

    unwanted: Mapping[str, str] = field(default_factory=dict)
    needed: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    clashing: Mapping[str, str] = field(default_factory=dict)  # for a pattern of an option, one of variables


class Commands:
    def __init__(self, shell: Shell, rules: EnvironmentRules) -> None:
        self._shell, self._rules = shell, rules
        self._environment: dict[str, str] | None = None
        self._read = 0.0
        self.remembered = functools.lru_cache(_REMEMBERED)(self.optional)  # for an answer that never changes

    def __call__(self, *argv: str, also: Collection[int] = ()) -> str:
        """Run a command and return its output. Raises an Error unless it exits with 0, or one of `also`."""
        done = self.attempt(*argv)
        if done.returncode and done.returncode not in also:
            raise failure(argv[0], done)
        return done.stdout

    def optional(self, *argv: str) -> str | None:
        """The output of a command that the centre need not allow, or None if it has failed."""
        done = self.attempt(*argv)
        return None if done.returncode else done.stdout

    def either(self, argv: Sequence[str], plainer: Sequence[str]) -> str:
        """A centre's wrapper may take only some options. If both commands fail, the error is that of the first."""
        done = self.attempt(*argv)
        output = self.optional(*plainer) if done.returncode else done.stdout
        if output is None:
            raise failure(argv[0], done)
        return output

    def attempt(self, *argv: str) -> subprocess.CompletedProcess[str]:
        if changes := self._changes(*argv):
            done = self._shell.run(["env", *changes, *argv])
            # env does not find a function of the account's shell. A wrapper may exit 127 after it has submitted.
            if done.returncode != _NOT_FOUND or "env: " not in done.stderr:
                return done
        return self._shell.run(argv)

    @property
    def environment(self) -> Mapping[str, str]:
        """What the account's profile gives to a command. It is empty if the key may not run `env`."""
        if self._environment is None:
            done = self._shell.run(["env"])
            if done.returncode == SETUP_FAILED:  # which may pass, unlike a key's refusal
                return {}
            # A banner without a line end may stand before the first name.
            found = dict(re.findall(r"(?:^|(?<![A-Z_]))([A-Z][A-Z0-9_]*)=(.*)", done.stdout, re.MULTILINE))
            self._environment, self._read = found if "PATH" in found else {}, time.monotonic()
        return self._environment

    def forget_environment(self) -> None:
        if self._environment or time.monotonic() - self._read > _REFUSAL_PAUSE:
            self._environment = None

    def _changes(self, program: str, *words: str) -> list[str]:
        rules, needed = self._rules, self._rules.needed.get(program, {})
        unwanted = [rules.unwanted[program]] if program in rules.unwanted else []
        unwanted += [names for option, names in rules.clashing.items() if any(re.match(option, word) for word in words)]
        if not (unwanted or needed) or not self.environment:
            return []
        names = [name for name in sorted(self.environment) if any(re.fullmatch(pattern, name) for pattern in unwanted)]
        return [*(word for name in names for word in ("-u", name)), *map("=".join, needed.items())]


def run_command(shell: Shell, *argv: str) -> str:
    return Commands(shell, EnvironmentRules())(*argv)


def failure(program: str, done: subprocess.CompletedProcess[str]) -> Error:
    said = " ".join((done.stderr or done.stdout).split())[-300:]
    return Error(f"{program} exited {done.returncode} on the login host: {said}")
