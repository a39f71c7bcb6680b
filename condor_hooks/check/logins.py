"""Links for a check. They share the daemon's record of refusals, and a person's link if there is one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Login


class _OneHost(Login):
    """Tries a single one of a login's hosts. A refusal there counts for them all."""

    def __init__(self, whole: Login, host: str) -> None:
        super().__init__(dataclasses.replace(whole.access, hosts=[host]), whole.folder)
        self._whole = whole
        # The daemon's recorded refusal is for knobs that it still runs with. If that were replaced, it would retry.
        if self._refusal.exists() and not self.refusal:
            self._refusal = self._file("checked")

    def _credentials(self, files: Sequence[str]) -> str:
        return self._whole._credentials(files)


def hosts(login: Login) -> list[str]:
    """The hosts to try. Only the first is tried if each login takes a one-time password or a person."""
    return [*login.access.hosts[: 1 if login.access.answer or login.access.attended or login.is_shared else None]]


def need(login: Login) -> str:
    return _OneHost(login, login.access.hosts[0]).need


@contextlib.contextmanager
def link(login: Login, host: str, number: int) -> Iterator[Link]:
    """A link that connects when it is first used."""
    opened = Link(f"check.{os.getpid()}.{number}", _OneHost(login, host))
    try:
        yield opened
    finally:
        opened.close()
        for ending in ("", ".log"):
            Path(login.folder, opened.name + ending).unlink(missing_ok=True)


def advice(problem: str, prefix: str, hosts_knob: str, key_knob: str, known_hosts_knob: str) -> str:
    if re.search(r"Host key verification failed", problem):
        return f"Put the host's present key into {prefix}{known_hosts_knob}, a file that HTCondor's user can read"
    if "keyboard-interactive)" in problem and key_knob == "SSH_KEY":
        return f"Have {prefix}{key_knob} authorised, and for a one-time password set TOTP_SECRET or ATTENDED_LOGIN"
    if re.search(r"Permission denied|Too many authentication|condor-hooks resume", problem):
        return f"First check the user in {prefix}{hosts_knob}, and have {key_knob} authorised for it"
    if "condor-hooks login" in problem:
        return ""
    return f"Correct {prefix}{hosts_knob}, or open the way from this host to it"
