"""A job's way to its access point, for chirp and for streamed output. The stream is open only while it is used."""

import contextlib
import threading
import time
from typing import Callable, Iterator, Optional

from condor_hooks.protocol import chirp
from condor_hooks.protocol.stream import Stream, message, read_message

_IDLE_TIME = 30.0


class AccessPoint:
    def __init__(self, wake: Callable[[], object]) -> None:
        """`wake` makes the runner look at the job's streams."""
        self.wake, self._changed, self._turn = wake, threading.Condition(), threading.RLock()
        self._stream: Optional[Stream] = None
        self._users, self._used = 0, 0.0
        self._is_waited_for = self.is_uploading = False

    # For the runner's thread.

    @property
    def is_wanted(self) -> bool:
        return self._is_waited_for and self._stream is None

    def attach(self, stream: Stream) -> None:
        with self._changed:
            if self._stream is not None:
                stream.finish()
                return
            self._stream, self._used = stream, time.monotonic()
            self._changed.notify_all()

    def close_if_idle(self) -> None:
        """The bridge's end then closes the files that were opened through it."""
        with self._changed:
            is_idle = not self._users and time.monotonic() > self._used + _IDLE_TIME
            if self._stream is not None and (is_idle or self._stream.problem):
                self._stream.finish()
                self._stream = None

    # For the threads that use it.

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._changed:
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users, self._used = self._users - 1, time.monotonic()

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        """HTCondor's client exits once it has sent a file. No other request, nor the job's end, may overtake it."""
        with self._turn:
            self.is_uploading = True
            try:
                yield
            finally:
                self.is_uploading = False
                self.wake()

    def call(self, kind: int, line: bytes, data: bytes = b"") -> bytes:
        """The starter's answer. As on an ordinary slot, it waits for as long as the other side is away."""
        with self.in_use(), self._turn:
            with self._changed:
                self._is_waited_for = True
                while self._stream is None:
                    self.wake()
                    self._changed.wait()
                stream, self._is_waited_for = self._stream, False
            try:
                stream.write(message(kind, line + b"\n" + data))
                return read_message(stream.read, chirp.MAX_MESSAGE)[1]
            except ConnectionError:
                stream.abort("its process on the bridge has ended")
                return chirp.OFFLINE
