"""One session on an SSH link, with its input and output on a socket."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import subprocess
from collections.abc import Callable, Iterator

from condor_hooks.ssh import LinkDown, sessions
from condor_hooks.ssh.link import Link, SessionRefused


class Channel:
    def __init__(self, link: Link, timeout: float, *options: str, command: str, greeting: bytes) -> None:
        """The other side must answer the greeting, or hang up."""
        self._link, self._timeout = link, timeout
        self._give_back: Callable[[], None] | None = None
        _, self._give_back = link.open_session(lambda ssh: self._open([*ssh, *options, link.name, command], greeting))

    def _open(self, argv: list[str], greeting: bytes) -> None:
        try:
            self.socket, theirs = socket.socketpair()
            with theirs:
                for end in (self.socket, theirs):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
                descriptor = theirs.fileno()
                self._process = subprocess.Popen(argv, stdin=descriptor, stdout=descriptor, stderr=subprocess.PIPE)
        except OSError as error:
            raise LinkDown(f"cannot start an ssh session: {error.strerror}") from None
        self.socket.settimeout(self._timeout)
        self.is_closed = False
        self.reader = self.socket.makefile("rb")
        assert self._process.stderr is not None
        with self._process.stderr as errors:  # Once this is closed, ssh drops what the other side writes there.
            with self.exchange(), contextlib.suppress(ConnectionError):  # The caller reads what came before the end.
                self.socket.sendall(greeting)
                self.reader.peek(1)
            os.set_blocking(errors.fileno(), False)
            if sessions.is_refusal((errors.read(200) or b"").decode(errors="replace")):
                self.close()
                raise SessionRefused

    @property
    def is_lost(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        self.is_closed = True
        self._process.kill()
        self._process.wait()
        self.reader.close()
        self.socket.close()
        give_back, self._give_back = self._give_back, None
        if give_back is not None:
            give_back()

    @contextlib.contextmanager
    def exchange(self) -> Iterator[None]:
        """Silence, a broken socket and an answer that cannot be parsed all close the channel and raise LinkDown."""
        try:
            yield
        except socket.timeout:
            self.close()
            self._link.give_up()
            raise LinkDown(f"nothing has moved for {self._timeout:g} s") from None
        except (OSError, ValueError, TypeError, KeyError, struct.error):
            self.close()
            raise LinkDown("the link was lost") from None
