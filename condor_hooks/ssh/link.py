"""One SSH connection that many commands and SFTP sessions share."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shlex
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from condor_hooks.ssh import LinkDown

log = logging.getLogger(__name__)
# A default sshd allows ten sessions on a link. The rest are left to SFTP.
_MAX_COMMANDS = 3
# A few failed logins get the bridge's address blocked.
_AFTER_REFUSAL = 1800


@dataclass
class Login:
    """How to reach a site. Its links share this, so that one refusal stops them all."""

    hosts: Sequence[str]  # [user@]host[:port]
    options: Sequence[str]
    timeout: float
    failure: str = ""
    not_before: float = 0.0
    failures: int = 0
    current: int = 0

    def __post_init__(self) -> None:
        self.lock = threading.Lock()


class Link:
    """Connects when it is first needed and again after any loss, to the next host that answers."""

    def __init__(self, name: str, login: Login, folder: Path, options: Sequence[str] = ()) -> None:
        self.name, self._login, self._options = name, login, options
        self._socket = folder / name
        self._master: subprocess.Popen[bytes] | None = None
        self._commands = threading.BoundedSemaphore(_MAX_COMMANDS)
        self._closed = False
        self._since = 0.0

    @property
    def timeout(self) -> float:
        return self._login.timeout

    def run(self, argv: Sequence[str], timeout: float = 120) -> subprocess.CompletedProcess[str]:
        """Run a plain command, whose words the remote shell takes literally."""
        with self._commands:
            try:
                done = subprocess.run(
                    [*self._session(), shlex.join(argv)],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    encoding="utf-8",
                    errors="replace",
                    timeout=timeout,
                )
            except subprocess.TimeoutExpired:
                self.give_up()
                raise LinkDown(f"{argv[0]} did not finish in {timeout:g} s") from None
        if done.returncode == 255 or done.returncode < 0:
            raise LinkDown(f"the link was lost during {argv[0]}")
        return done

    def open_sftp(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        argv = [*self._session("-s"), "sftp"]
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            ends = theirs.fileno()
            return subprocess.Popen(argv, stdin=ends, stdout=ends, stderr=subprocess.DEVNULL), ours

    def give_up(self) -> None:
        """Leave a host whose sshd answers but whose filesystem or batch system hangs."""
        with self._login.lock:
            if self._connected() and time.monotonic() - self._since > self._login.timeout:
                self._hang_up()
                self._login.current = (self._login.current + 1) % len(self._login.hosts)

    def close(self) -> None:
        self._closed = True
        self._hang_up()

    def _hang_up(self) -> None:
        if self._master is not None:
            self._master.kill()
            self._master.wait()

    def _session(self, *options: str) -> list[str]:
        if not self._connected():
            with self._login.lock:
                if not self._connected():
                    self._connect()
        # Without its master, ssh would log in by itself. The failing proxy command prevents that.
        alone = ["-F", os.devnull, "-o", "ProxyCommand=false", "-o", "BatchMode=yes"]
        return ["ssh", *alone, "-S", _literal(self._socket), *options, self.name]

    def _connected(self) -> bool:
        return self._master is not None and self._master.poll() is None and self._socket.exists()

    def _connect(self) -> None:
        login = self._login
        if self._closed or time.monotonic() < login.not_before:
            raise LinkDown(login.failure or "the link is closed")
        for _ in login.hosts:
            host = login.hosts[login.current]
            complaint = self._try(host)
            if complaint is None:
                log.info("%s: connected to %s", self.name, host)
                login.failures, self._since = 0, time.monotonic()
                return
            login.failure = f"ssh to {host} failed: {complaint}"
            login.current = (login.current + 1) % len(login.hosts)
            if re.search(r"Permission denied \(|Too many authentication failures", complaint):
                login.failure += "; the next try is in 30 minutes, or at condor_reconfig"
                login.not_before = time.monotonic() + _AFTER_REFUSAL
                raise LinkDown(login.failure)
        login.failures += 1
        login.not_before = time.monotonic() + min(2.0 ** min(login.failures - 2, 10), login.timeout / 2)
        raise LinkDown(login.failure)

    def _try(self, host: str) -> str | None:
        """Start the master. Returns why not, if it fails."""
        self._hang_up()
        self._socket.unlink(missing_ok=True)
        seconds = max(1, round(self._login.timeout / 3))
        # For each option ssh takes the first value, so the site can change those after its own.
        fixed = ["BatchMode=yes", "StrictHostKeyChecking=yes", "ControlPersist=no", "ForwardAgent=no"]
        usual = [f"ConnectTimeout={2 * seconds}", f"ServerAliveInterval={seconds}", "ServerAliveCountMax=2"]
        argv = ["ssh", "-M", "-N", "-S", _literal(self._socket), *(f"-o{option}" for option in fixed)]
        argv += [*self._login.options, *(f"-o{option}" for option in [*usual, *self._options])]
        name, _, port = host.partition(":")
        argv += [*(["-p", port] if port else []), "--", name]
        with open(f"{self._socket}.log", "w+", errors="replace") as errors:
            try:
                master = self._master = subprocess.Popen(
                    argv,
                    stdin=subprocess.DEVNULL,
                    stdout=errors,
                    stderr=errors,
                    env={**os.environ, "SHELL": "/bin/sh"},  # for ProxyJump: a daemon's account has no shell
                )
            except OSError as error:
                return f"cannot run ssh: {error.strerror}"
            deadline = time.monotonic() + 2 * self._login.timeout
            while master.poll() is None and time.monotonic() < deadline:
                if self._socket.exists():
                    return None
                with contextlib.suppress(subprocess.TimeoutExpired):
                    master.wait(0.01)
            self._hang_up()
            errors.seek(0)
            return " ".join(errors.read().strip().splitlines()[-2:]) or "it did not answer"


def _literal(path: Path) -> str:
    return str(path).replace("%", "%%")
