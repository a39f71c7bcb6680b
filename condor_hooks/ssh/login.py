"""Logging in to a site: with a key, with a one-time password, or through a link that a person has opened."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from condor_hooks.common import codec
from condor_hooks.common.backoff import backoff
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.files import write_atomically
from condor_hooks.ssh import LinkDown, Refusal, certificates, sessions

_ANSWER_TIME = 60  # for a command that waits for the next one-time password
_DENIED = re.compile(r"Permission denied \(|Too many authentication failures")


@dataclass(frozen=True)
class Access:
    site: str
    hosts: Sequence[str]  # [user@]host[:port]
    options: Sequence[str]
    timeout: float
    secrets: Sequence[str] = ()  # files whose change is worth another try after a refusal
    answer: Sequence[str] = ()  # a command that is given a prompt and prints the answer
    attended: bool = False  # only a person can log in
    retry: float = 0.0  # how long after a refusal to try again; 0 is never
    role: str = ""  # such as "transfer"; empty for the login hosts, the only ones to which a person can log in
    setup: str = ""  # Bash lines that prepare the environment there


class Login:
    """A site's links share this, so that one refusal stops them all. Hold `lock` to connect."""

    def __init__(self, access: Access, folder: Path) -> None:
        self.access, self.folder = access, folder
        self.lock = threading.Lock()
        self.shared = self._file("shared")  # the socket of a person's link
        self.shared_sessions = sessions.Sessions()
        self.limit: int | None = None  # sshd's MaxSessions, once a link of this process has met it
        self._refusal, self._answered = self._file("refusal"), self._file("answered")
        self._failure = ""
        self._failures = self._current = 0
        self._not_before = 0.0

    @property
    def is_shared(self) -> bool:
        """Whether a person has opened a link with `condor-hooks login`."""
        return is_listening(self.shared)

    @property
    def shared_limit(self) -> int | None:
        """How many sessions a person's link allows, if there is one and they are fewer than the bridge can use."""
        with contextlib.suppress(OSError, ValueError):
            limit = int(self._file("sessions").read_text())
            return limit if self.is_shared else None
        return None

    @property
    def need(self) -> str:
        """What a person must do before the site can be reached, if anything."""
        if self.is_shared:
            return ""
        need = f"the site needs a login: run `condor-hooks login {self.access.site}`"
        if self.access.attended:
            return need
        refusal = self.refusal
        resume = f"`condor-hooks resume {self.access.site}` to try again; {refusal}"
        return refusal and (f"run {resume}" if self.access.role else f"{need}, or {resume}")

    @property
    def refusal(self) -> str:
        """How a login was refused, unless something has changed since."""
        try:
            refusal = codec.read(Refusal, str(self._refusal))
        except (OSError, Refused):
            return ""
        has_changed = refusal.credentials != self._credentials(refusal.files or ())
        if has_changed or 0 < self.access.retry <= time.time() - refusal.time:
            return ""
        return refusal.reason

    def forgive(self) -> None:
        self._refusal.unlink(missing_ok=True)

    def try_next_host(self) -> None:
        self._current = (self._current + 1) % len(self.access.hosts)

    def connect(self, control: Path, options: Sequence[str]) -> tuple[str, subprocess.Popen[bytes]]:
        """Start a master on the next host that answers, and return both."""
        if need := self.need:
            raise LinkDown(need)
        if time.monotonic() < self._not_before:
            raise LinkDown(self._failure)
        for _ in self.access.hosts:
            host = self.access.hosts[self._current]
            self._answered.unlink(missing_ok=True)
            began = time.time()
            try:
                master = self._start(host, control, options)
            except LinkDown as error:
                self._failure = f"ssh to {host} failed: {error}"
            else:
                self._failures = 0
                self.forgive()
                return host, master
            self.try_next_host()
            # A few failures get an address blocked or an account locked. Some servers hang up without a word.
            if self._answered.exists() or _DENIED.search(_log(control).read_text(errors="replace")):
                self._not_before = float("inf")  # in case the file cannot be written
                codec.write(str(self._refusal), self._new_refusal(began))
                self._not_before = 0.0
                raise LinkDown(self.need or self._failure)
        self._failures += 1
        self._not_before = time.monotonic() + backoff(self._failures, 0.5, self.access.timeout / 2)
        raise LinkDown(self._failure)

    def attend(self, host: str) -> None:
        """Have the person at this process's terminal or standard input open the link that all will share."""
        self.shared.unlink(missing_ok=True)
        reader = () if sys.stdin.isatty() else ("sh", "-c", 'printf %s "$0" >&2; read -r line; echo "$line"')
        # Only a person can replace this link, so it is given ten minutes to come back to life.
        keepalive = ["ServerAliveInterval=30", "ServerAliveCountMax=20"]
        aside = self._file("opened")  # The daemon finds the link once its sessions have been counted.
        aside.unlink(missing_ok=True)
        argv = self._argv(host, aside, ["-f", "-oBatchMode=no"], keepalive)
        log = _log(self.shared)
        with log.open("w") as errors:  # the link would keep this process's own stderr open
            done = subprocess.run(argv, stdout=errors, stderr=errors, env=self._environment("reader", reader))
        if done.returncode or not is_listening(aside):
            raise Error(f"ssh to {host} failed: {_last_lines(log)}")
        limit = sessions.measure(through(aside), self.access.site, self.access.timeout)
        write_atomically(str(self._file("sessions")), [b"" if limit is None else b"%d" % limit], 0o644)
        aside.rename(self.shared)
        self.forgive()

    def leave(self) -> None:
        """Close a person's link."""
        close_master(self.shared)
        self.shared.unlink(missing_ok=True)

    def _start(self, host: str, control: Path, options: Sequence[str]) -> subprocess.Popen[bytes]:
        control.unlink(missing_ok=True)
        answer, seconds = self.access.answer, max(1, round(self.access.timeout / 3))
        usual = [f"ServerAliveInterval={seconds}", "ServerAliveCountMax=2", *options]
        argv = self._argv(host, control, [f"-oBatchMode={'no' if answer else 'yes'}"], usual)
        log = _log(control)
        with log.open("w") as errors:
            try:
                environment = self._environment("answer", answer)
                master = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors, env=environment)
            except OSError as error:
                raise LinkDown(f"cannot run ssh: {error.strerror}") from None
        deadline = time.monotonic() + 2 * self.access.timeout + (_ANSWER_TIME if answer else 0)
        while master.poll() is None and time.monotonic() < deadline:
            if control.exists():
                return master
            with contextlib.suppress(subprocess.TimeoutExpired):
                master.wait(0.01)
        master.kill()
        master.wait()
        raise LinkDown(_last_lines(log))

    def _argv(self, host: str, control: Path, first: Sequence[str], last: Sequence[str]) -> list[str]:
        # ssh takes the first value of each option, so the site's options override only those that follow them.
        fixed = ["StrictHostKeyChecking=yes", "ControlPersist=no", "ForwardAgent=no", "NumberOfPasswordPrompts=1"]
        fixed.append("LogLevel=INFO")
        usual = [
            f"ConnectTimeout={2 * max(1, round(self.access.timeout / 3))}",
            "PreferredAuthentications=gssapi-with-mic,hostbased,publickey,keyboard-interactive",
        ]
        name, _, port = host.partition(":")
        return [
            *("ssh", "-M", "-N", "-S", _literal(control), *first, *(f"-o{option}" for option in fixed)),
            *(option for option in self.access.options if option != "-q"),  # which would hide a refusal
            *(f"-o{option}" for option in [*usual, *last]),
            *(["-p", port] if port else []),
            *("--", name),
        ]

    def _environment(self, name: str, answer: Sequence[str]) -> dict[str, str]:
        environment = {**os.environ, "SHELL": "/bin/sh"}  # for ProxyJump: a daemon's account has no shell
        if answer:
            path = self._file(name)
            script = f'#!/bin/sh\n: >{shlex.quote(str(self._answered))}\nexec {shlex.join(answer)} "$1"\n'
            write_atomically(str(path), [os.fsencode(script)], 0o700)
            environment.update(SSH_ASKPASS=str(path), SSH_ASKPASS_REQUIRE="force")
        return environment

    def _file(self, kind: str) -> Path:
        return self.folder / ".".join(filter(None, (self.access.site, self.access.role, kind)))

    def _new_refusal(self, began: float) -> Refusal:
        """A key or a certificate that was replaced during the login may not be the one that was refused."""
        files = certificates.credential_files(self.access.hosts, self.access.options)
        digest = "" if certificates.changed_since(files, began) else self._credentials(files)
        return Refusal(digest, time.time(), self._failure, files)

    def _credentials(self, files: Sequence[str]) -> str:
        digest = hashlib.sha256(repr((self.access.hosts, self.access.options, self.access.answer)).encode())
        for path in (*self.access.secrets, *files):
            with contextlib.suppress(OSError):
                digest.update(Path(path).read_bytes())
        # A certificate from an authority whose clock is ahead is worth another try once it has become valid.
        digest.update(bytes(sum(found.valid_from > time.time() for found in certificates.among(files))))
        return digest.hexdigest()


def is_listening(path: Path) -> bool:
    """An ssh that was killed leaves its control socket behind, so the socket's existence proves nothing."""
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):  # The path may be too long.
        probe.settimeout(1)
        return probe.connect_ex(str(path)) == 0
    return False


def close_master(control: Path) -> None:
    """For an ssh that is no child of this process."""
    if is_listening(control):
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([*through(control), "-O", "exit", "master"], capture_output=True, timeout=30)


def through(control: Path) -> list[str]:
    """ssh through the master on this socket. If that is gone ssh would log in, which the failing proxy prevents."""
    return ["ssh", "-F", os.devnull, "-o", "ProxyCommand=false", "-o", "BatchMode=yes", "-S", _literal(control)]


def _log(control: Path) -> Path:
    return Path(f"{control}.log")


def _last_lines(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines()
    return " ".join([*filter(_DENIED.search, lines[:-2]), *lines[-2:]]) or "it did not answer"


def _literal(path: Path) -> str:
    return str(path).replace("%", "%%")
