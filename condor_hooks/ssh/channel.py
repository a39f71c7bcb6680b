"""One session on an SSH link, with its input and output on a socket."""

from __future__ import annotations

import contextlib
import socket
import struct
import subprocess
from collections.abc import Iterator

from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Link


class Channel:
    def __init__(self, link: Link, timeout: float, *options: str, command: str) -> None:
        self._link, self._timeout = link, timeout
        argv = [*link.session(*options), command]
        try:
            self.socket, theirs = socket.socketpair()
            with theirs:
                for end in (self.socket, theirs):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
                descriptor = theirs.fileno()
                self._process = subprocess.Popen(argv, stdin=descriptor, stdout=descriptor, stderr=subprocess.DEVNULL)
        except OSError as error:
            raise LinkDown(f"cannot start an ssh session: {error.strerror}") from None
        self.socket.settimeout(timeout)
        self.is_closed = False
        self.reader = self.socket.makefile("rb")

    @property
    def is_lost(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        self.is_closed = True
        self._process.kill()
        self._process.wait()
        self.reader.close()
        self.socket.close()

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
