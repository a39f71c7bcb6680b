"""The queue's sessions with one server: a few on each link, and kept for a while between transfers."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Iterator

from condor_hooks.data.storage.base import Store
from condor_hooks.data.storage.scp import Stores
from condor_hooks.ssh.link import FAST_CIPHER, Link
from condor_hooks.ssh.login import Login

_PER_LINK = 5  # one ssh process encrypts for all of them, and sshd allows ten
_IDLE = 60.0


class SessionPool:
    def __init__(self, name: str, login: Login) -> None:
        self._name, self.login = name, login
        self._lock = threading.Lock()
        self._stores = Stores(shell=True)
        self._links: dict[int, Link] = {}
        self._load: collections.Counter[int] = collections.Counter()  # sessions on each link
        self._idle: list[tuple[int, Store]] = []
        self._used = 0.0

    @contextlib.contextmanager
    def take(self) -> Iterator[Store]:
        """After an exception the session may be in the middle of a call, so it is closed."""
        store: Store | None = None
        with self._lock:
            number, store = self._idle.pop() if self._idle else (self._place(), None)
            link = self._links[number]
        try:
            if store is not None and not link.is_up:
                store.close()
                store = None
            link.connect()
            store = store or self._stores.open(link)
            yield store
        except BaseException:
            if store is not None:
                store.close()
            with self._lock:
                self._load[number] -= 1
                self._used = time.monotonic()
            raise
        with self._lock:
            self._idle.append((number, store))
            self._used = time.monotonic()

    def close_if_idle(self) -> None:
        with self._lock:
            if self._links and sum(self._load.values()) == len(self._idle) and time.monotonic() > self._used + _IDLE:
                self.close()
                for _, store in self._idle:
                    store.close()
                self._stores, self._links, self._load, self._idle = Stores(shell=True), {}, collections.Counter(), []

    def close(self) -> None:
        for link in [*self._links.values()]:
            link.close()

    def _place(self) -> int:
        number = next(number for number in itertools.count() if self._load[number] < _PER_LINK)
        if number not in self._links:
            self._links[number] = Link(f"{self._name}.{number}", self.login, [FAST_CIPHER])
        self._load[number] += 1
        return number
