"""A pool of storage sessions, at which threads take turns."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator

from condor_hooks.data.storage.base import Endpoint, Storage


class SessionPool:
    """A session is opened when it is first needed, and then kept for the next turn."""

    _harmless: tuple[type[Exception], ...] = (OSError,)  # a problem with one file

    def __init__(self, open_session: Callable[[int], Storage], size: int) -> None:
        self._open = open_session
        self._sessions: dict[int, Storage] = {}
        self._earlier_operations = [0] * size  # of the sessions that have been closed
        self._free: queue.LifoQueue[int] = queue.LifoQueue(size)
        for number in reversed(range(size)):
            self._free.put(number)
        self._turn = threading.Lock()  # keeps a thread from taking back its session ahead of those that wait
        self._used = math.inf

    @property
    def operations(self) -> int:
        return sum(self._earlier_operations) + sum(session.operations for session in [*self._sessions.values()])

    @contextlib.contextmanager
    def take(self) -> Iterator[Storage]:
        with self._turn:
            number = self._free.get()
        try:
            if number in self._sessions and self._sessions[number].is_lost:
                self._close(number)
            if number not in self._sessions:
                self._sessions[number] = self._open(number)
            yield self._sessions[number]
        except BaseException as error:
            if not isinstance(error, self._harmless):  # The session may be in the middle of a call.
                self._close(number)
            raise
        finally:
            if number in self._sessions and self._sessions[number].is_in_the_way:
                self._close(number)
            self._used = time.monotonic()
            self._free.put(number)

    def _close(self, number: int) -> None:
        if (session := self._sessions.pop(number, None)) is not None:
            self._earlier_operations[number] += session.operations
            session.close()


class EndpointPool(SessionPool):
    """The transfer queue's sessions with one server. It has a place for each transfer, so no thread waits."""

    _harmless = ()  # A copy has two ends, and the error may be the other's.

    def __init__(self, endpoint: Endpoint, size: int) -> None:
        super().__init__(endpoint.open, size)
        self.endpoint = endpoint

    def disconnect_if_idle(self, seconds: float) -> None:
        with self._turn:
            if self._free.full() and time.monotonic() >= self._used + seconds:
                for number in [*self._sessions]:
                    self._close(number)
                self.endpoint.disconnect()
                self._used = math.inf
