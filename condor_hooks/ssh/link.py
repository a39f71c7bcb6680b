"""An SSH connection that many commands and SFTP sessions share, and more of them if sshd allows too few on one."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from condor_hooks.ssh import LinkDown, sessions
from condor_hooks.ssh.exit_status import run_through
from condor_hooks.ssh.login import Login, through

T = TypeVar("T")
log = logging.getLogger(__name__)
# A default sshd allows ten sessions on a link. The rest are left to SFTP.
MAX_COMMANDS = 2
_CLOSING_TIME = 0.25  # sshd still counts a session for a moment after it has ended
FAST_CIPHER = "Ciphers=^aes128-gcm@openssh.com"
_CAPTURED: dict[str, Any] = {"capture_output": True, "encoding": "utf-8", "errors": "replace"}


class SessionRefused(Exception):
    """sshd has opened no session, so nothing has run."""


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
        self._sessions = sessions.Sessions()
        self._overflow: Link | None = None  # for the sessions that this connection has no room for
        self._growing = threading.Lock()

    @property
    def timeout(self) -> float:
        return self._login.access.timeout

    @property
    def is_up(self) -> bool:
        return self._connected() or self._login.is_shared

    @property
    def is_crowded(self) -> bool:
        """Whether a session that is kept open takes a place that others may be waiting for."""
        return self._login.shared_limit is not None and not self._connected()

    def run(
        self, argv: Sequence[str], timeout: float = 120, stdin: str = "", name: str = ""
    ) -> subprocess.CompletedProcess[str]:
        """`name` is what errors call the command, if not by its first word."""
        name = name or argv[0]
        command = shlex.join(argv).replace("!", r"'\!'")  # tcsh expands it even between quotes

        def attempt(ssh: list[str]) -> subprocess.CompletedProcess[str]:
            done = run_through(ssh, self.name, command, input=stdin, timeout=timeout, **_CAPTURED)
            if done.returncode and sessions.is_refusal(done.stderr):
                raise SessionRefused
            return done

        with self._commands:
            try:
                done, give_back = self.open_session(attempt)
            except subprocess.TimeoutExpired:
                self.give_up()
                raise LinkDown(f"{name} did not finish in {timeout:g} s") from None
            give_back()
        if done.returncode < 0:
            raise LinkDown(f"the link was lost during {name}")
        return done

    @contextlib.contextmanager
    def command(self) -> Iterator[list[str]]:
        """A turn at running a command. Yields ssh with its options, to be followed by any host name."""
        with self._commands:
            ssh, give_back = self.open_session(list)
            try:
                yield ssh
            finally:
                give_back()

    def open_session(self, attempt: Callable[[list[str]], T]) -> tuple[T, Callable[[], None]]:
        """Give `attempt` an ssh command with room for a session, until it raises no SessionRefused.

        Returns its result, and what to call when the session has ended.
        """
        deadline = time.monotonic() + self.timeout
        for refusals in itertools.count():
            control, counted = self._find_room(deadline)
            others, taken = counted.in_use - 1, counted.taken
            try:
                return attempt(through(control)), counted.give_back
            except BaseException as error:
                counted.give_back()
                if not isinstance(error, SessionRefused):
                    raise
            if time.monotonic() > deadline and refusals > sessions.ENOUGH:
                break
            if refusals and control != self._login.shared:
                self._note_limit(max(1, others + counted.taken - taken))
            time.sleep(_CLOSING_TIME)
        if control == self._login.shared:
            raise LinkDown(sessions.shortage(self._login.shared_limit))
        raise LinkDown("the login host refuses every session, as it does under sshd's MaxSessions 0")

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
        if self._overflow is not None:
            self._overflow.close()
            for ending in ("", ".log"):
                Path(f"{self._overflow._socket}{ending}").unlink(missing_ok=True)

    def disconnect(self) -> None:
        """Unlike after `close`, the link connects again when it is next needed."""
        self._end_master()
        if self._overflow is not None:
            self._overflow.disconnect()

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

    def _find_room(self, deadline: float, depth: int = 1) -> tuple[Path, sessions.Sessions]:
        """Takes a place on a connection. Only a person could open another link like hers, so there it waits."""
        login = self._login
        if not self._connected() and login.is_shared:
            if not login.shared_sessions.take(login.shared_limit, deadline - time.monotonic()):
                raise LinkDown(sessions.shortage(login.shared_limit))
            return login.shared, login.shared_sessions
        if self._sessions.take(login.limit):
            try:
                return self.connect(), self._sessions
            except LinkDown:
                self._sessions.give_back()
                raise
        with self._growing:
            if self._closed:
                raise LinkDown("the link is closed")
            self._overflow = self._overflow or Link(f"{self.name.partition('+')[0]}+{depth}", login, self._options)
        return self._overflow._find_room(deadline, depth + 1)

    def _note_limit(self, limit: int) -> None:
        if self._login.limit is None or limit < self._login.limit:
            self._login.limit = limit
            log.info("%s: sshd's MaxSessions is %d at most, so further sessions get further links", self.name, limit)

    def _end_master(self) -> None:
        if self._master is not None:
            self._master.kill()
            self._master.wait()

    def _connected(self) -> bool:
        return self._master is not None and self._master.poll() is None and self._socket.exists()

    def _connect(self) -> None:
        if self._closed:
            raise LinkDown("the link is closed")
        self._end_master()
        try:
            host, self._master = self._login.connect(self._socket, self._options)
        except OSError as error:
            raise LinkDown(f"cannot keep the link's files on the bridge: {error}") from None
        self._since = time.monotonic()
        log.info("%s: connected to %s", self.name, host)
