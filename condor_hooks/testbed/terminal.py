"""A user at a terminal of the rig."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time
from collections.abc import Mapping, Sequence

from condor_hooks.common.errors import Error
from condor_hooks.testbed.host import PATIENCE


class Terminal:
    def __init__(self, argv: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        self._keys, screen = os.openpty()
        self._shown = b""
        self.resize(24, 80)
        streams = {"stdin": screen, "stdout": screen, "stderr": screen}
        self.process = subprocess.Popen(["setsid", "--ctty", *argv], env=environment, **streams)  # type: ignore[call-overload]
        os.close(screen)

    def type(self, keys: str) -> None:
        os.write(self._keys, keys.encode())

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self._keys, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, pattern: str, timeout: float = PATIENCE) -> str:
        """Wait until the screen shows this, and return all that it has shown since the last call."""
        deadline = time.monotonic() + timeout
        while not (found := re.search(pattern.encode(), self._shown)):
            data = b""
            if select.select([self._keys], [], [], max(0, deadline - time.monotonic()))[0]:
                with contextlib.suppress(OSError):  # the program has ended
                    data = os.read(self._keys, 1 << 16)
            if not data:
                raise Error(f"the terminal shows no {pattern!r}, only {self._shown[-2000:]!r}")
            self._shown += data
        seen, self._shown = self._shown[: found.end()], self._shown[found.end() :]
        return seen.decode(errors="replace")

    def close(self) -> None:
        os.close(self._keys)
        self.process.kill()
        self.process.wait()
