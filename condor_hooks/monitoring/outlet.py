"""A thread for each receiver that may hang, so that none delays another."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from condor_hooks.common.errors import Error
from condor_hooks.condor.daemon import start_thread

log = logging.getLogger(__name__)
T = TypeVar("T")


class Outlet(Generic[T]):
    """Delivers the latest of what it is offered. Nothing piles up, and a failure waits for the next offer."""

    def __init__(self, name: str, deliver: Callable[[T], None]) -> None:
        self.name, self._deliver = name, deliver
        self._changed = threading.Condition()
        self._offers: list[T] = []
        self._closing, self._closed = False, threading.Event()
        self._complaint = ""
        start_thread(name, self._run)

    def offer(self, latest: T) -> None:
        with self._changed:
            self._offers = [latest]
            self._changed.notify()

    def close(self) -> threading.Event:
        """Returns what is set once the last offer has been tried."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        return self._closed

    def _run(self) -> None:
        while offers := self._take():
            complaint = ""
            try:
                self._deliver(offers[0])
            except Error as error:
                complaint = str(error)
            if complaint and complaint != self._complaint:
                log.error("ERROR: %s: %s", self.name, complaint)
            elif self._complaint and not complaint:
                log.info("%s: all is well again", self.name)
            self._complaint = complaint
        self._closed.set()

    def _take(self) -> list[T]:
        with self._changed:
            self._changed.wait_for(lambda: self._offers or self._closing)
            offers, self._offers = self._offers, []
        return offers
