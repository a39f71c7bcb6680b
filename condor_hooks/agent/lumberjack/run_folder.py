"""The folder on the shared filesystem through which one allocation's nodes find their pool and follow it."""

import contextlib
import os
from typing import NamedTuple, Optional

from condor_hooks.common import codec
from condor_hooks.common.errors import Refused


class Pulse(NamedTuple):
    """The pool renews it every few seconds."""

    serial: int
    collector: str
    is_busy: bool
    ending: str = ""  # Why the pool has ended, once it has.


class PoolSetup(NamedTuple):
    """What the agent hands down to the pool's program."""

    run: str
    interval: float  # Between two bundles of results.
    idle_timeout: float


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path, self.batch = path, os.path.dirname(path)
        self.token, self.work = os.path.join(path, "token"), os.path.join(path, "work")
        self._pulse = os.path.join(path, "pulse")

    def claim(self) -> bool:
        """Whether this node is the first, which runs the pool."""
        os.makedirs(self.batch, 0o700, exist_ok=True)
        try:
            os.mkdir(self.path, 0o700)
        except FileExistsError:
            return False
        return True

    def read(self) -> Optional[Pulse]:
        with contextlib.suppress(OSError, Refused):
            return codec.read(Pulse, self._pulse)
        return None

    def write(self, pulse: Pulse) -> None:
        with contextlib.suppress(OSError):  # The other nodes bear a few minutes without one.
            codec.write(self._pulse, pulse)
