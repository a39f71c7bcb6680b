"""One SSH connection that many commands and SFTP sessions share."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.login import Login, through

log = logging.getLogger(__name__)
# A default sshd allows ten sessions on a link. The rest are left to SFTP.
MAX_COMMANDS = 2
FAST_CIPHER = "Ciphers=^aes128-gcm@openssh.com"
_CAPTURED: dict[str, Any] = {"capture_output": True, "encoding": "utf-8", "errors": "replace"}


class Shell(Protocol):
    def run(self, argv: Sequence[str], timeout: float = 120) -> subprocess.CompletedProcess[str]:
        """Run a plain command on the login host. Raises LinkDown if its fate is unknown."""


class LocalShell:
    """For a daemon that runs on the login host."""

    def run(
        self, argv: Sequence[str], timeout: float = 120, stdin: str = "", name: str = ""
    ) -> subprocess.CompletedProcess[str]:
        # A batch system passes the environment on to its jobs, and condor_master has put its session key there.
        environment = {key: value for key, value in os.environ.items() if "CONDOR_" not in key.upper()}
        try:
            return subprocess.run(argv, env=environment, input=stdin, timeout=timeout, **_CAPTURED)
        except subprocess.TimeoutExpired:
            raise LinkDown(f"{name or argv[0]} did not finish in {timeout:g} s") from None
        except OSError as error:
            return subprocess.CompletedProcess(argv, 127, "", str(error))


class Link:
    """Connects when first needed and after any loss, unless it can share a link from `condor-hooks login`."""

    def __init__(self, name: str, login: Login, options: Sequence[str] = ()) -> None:
        self.name, self._login, self._options = name, login, options
        self._socket = login.folder / name
        self._master: subprocess.Popen[bytes] | None = None
        self._commands = threading.BoundedSemaphore(MAX_COMMANDS)
        self._closed = False
        self._since = 0.0

    @property
    def timeout(self) -> float:
        return self._login.access.timeout

    @property
    def is_up(self) -> bool:
        return self._connected() or self._login.is_shared

    def run(
        self, argv: Sequence[str], timeout: float = 120, stdin: str = "", name: str = ""
    ) -> subprocess.CompletedProcess[str]:
        """`name` is what errors call the command, if not by its first word."""
        name = name or argv[0]
        with self.command() as ssh:
            try:
                done = subprocess.run([*ssh, self.name, shlex.join(argv)], input=stdin, timeout=timeout, **_CAPTURED)
            except subprocess.TimeoutExpired:
                self.give_up()
                raise LinkDown(f"{name} did not finish in {timeout:g} s") from None
        if done.returncode == 255 or done.returncode < 0:
            raise LinkDown(f"the link was lost during {name}")
        return done

    @contextlib.contextmanager
    def command(self) -> Iterator[list[str]]:
        """A turn at running a command. Yields ssh with its options, to be followed by any host name."""
        with self._commands:
            yield through(self.connect())

    def forward(self, path: Path) -> int:
        """Have a free port on the other side's loopback lead to this socket. Asked again, it is the same port."""
        try:
            argv = self.session("-O", "forward", "-R", f"127.0.0.1:0:{path}")
            done = subprocess.run(argv, input="", timeout=self.timeout, **_CAPTURED)
        except subprocess.TimeoutExpired:
            raise LinkDown(f"no port was forwarded in {self.timeout:g} s") from None
        if done.returncode or not done.stdout.strip().isdigit():
            raise LinkDown(f"no port was forwarded, as under AllowTcpForwarding no: {' '.join(done.stderr.split())}")
        return int(done.stdout)

    def give_up(self) -> None:
        """Leave a host whose sshd answers but whose filesystem or batch system hangs."""
        with self._login.lock:
            if self._connected() and time.monotonic() - self._since > self.timeout:
                self.disconnect()
                self._login.try_next_host()

    def close(self) -> None:
        self._closed = True
        self.disconnect()

    def disconnect(self) -> None:
        """Unlike after `close`, the link connects again when it is next needed."""
        if self._master is not None:
            self._master.kill()
            self._master.wait()

    def connect(self) -> Path:
        """Returns the socket that sessions go through."""
        if not self._connected():
            if self._login.is_shared:
                return self._login.shared
            with self._login.lock:
                if not self._connected():
                    self._connect()
        return self._socket

    def session(self, *options: str) -> list[str]:
        """The ssh command for a session on this link, to be followed by what it should run."""
        return [*through(self.connect()), *options, self.name]

    def _connected(self) -> bool:
        return self._master is not None and self._master.poll() is None and self._socket.exists()

    def _connect(self) -> None:
        if self._closed:
            raise LinkDown("the link is closed")
        self.disconnect()
        try:
            host, self._master = self._login.connect(self._socket, self._options)
        except OSError as error:
            raise LinkDown(f"cannot keep the link's files on the bridge: {error}") from None
        self._since = time.monotonic()
        log.info("%s: connected to %s", self.name, host)
