"""A thread for each collector, webhook or file that the monitor updates, so that one that hangs delays no other."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections.abc import Callable

from condor_hooks.common.daemon import start_thread
from condor_hooks.common.errors import Error

log = logging.getLogger(__name__)


class Sender:
    """Only the latest update waits, so nothing piles up. One that fails is not repeated: the next replaces it."""

    def __init__(self, name: str, send: Callable[..., None]) -> None:
        self.name, self._send, self._finished = name, send, threading.Event()
        self._waiting: queue.SimpleQueue[tuple[object, ...]] = queue.SimpleQueue()
        start_thread(name, self._run)

    def submit(self, *arguments: object) -> None:
        """Have `send` called with these arguments."""
        with contextlib.suppress(queue.Empty):
            self._waiting.get_nowait()
        self._waiting.put(arguments)

    def close(self) -> threading.Event:
        """Returns an event that is set once the last update has been tried."""
        self._waiting.put(())
        return self._finished

    def _run(self) -> None:
        problem = ""
        while arguments := self._waiting.get():
            try:
                self._send(*arguments)
            except Error as error:
                if str(error) != problem:
                    log.error("ERROR: %s: %s", self.name, error)
                problem = str(error)
            else:
                if problem:
                    log.info("%s: all is well again", self.name)
                problem = ""
        self._finished.set()
