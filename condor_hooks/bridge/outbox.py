"""What waits to go to a site's shared filesystem: orders to write, and files to remove."""

from __future__ import annotations

import threading
from collections.abc import Iterable


class Outbox:
    def __init__(self, run: int) -> None:
        self.changed = threading.Event()
        self._serial = run << 32  # above that of all orders from earlier runs
        self._stale: set[str] = set()
        self._obsolete: list[str] = []

    def renew(self, node: str, hurry: bool = True) -> None:
        """Have this node's orders written again."""
        self._stale.add(node)
        if hurry:
            self.changed.set()

    def discard(self, paths: Iterable[str]) -> None:
        self._obsolete += paths
        self.changed.set()

    def take(self) -> tuple[dict[str, int], list[str]]:
        """The nodes that need orders, each with a serial for them, and the files to remove."""
        self.changed.clear()
        serials = {node: serial for serial, node in enumerate(self._stale, self._serial + 1)}
        obsolete, self._obsolete, self._stale = self._obsolete, [], set()
        self._serial += len(serials)
        return serials, obsolete
