"""All copies to or from one server: one connection, made again after each loss that may pass."""

from __future__ import annotations

import contextlib
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from condor_hooks.common.disk import Disk
from condor_hooks.data.copy import Copy, Ends, Item
from condor_hooks.data.storage.base import Store
from condor_hooks.data.storage.scp import Stores, permanent
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import FAST_CIPHER, Link
from condor_hooks.ssh.login import Access, Login
from condor_hooks.transfer.settings import Settings

_LONGEST_PAUSE = 60


class Server:
    def __init__(self, host: str, shell: bool, options: Sequence[str], settings: Settings) -> None:
        self._access = Access("storage", [host], [*options, *settings.ssh_options], settings.stall_timeout)
        self._opener, self._settings = Stores(shell), settings
        self._stores: dict[int, Store] = {}
        self.connections = 0

    def transfer(self, items: Sequence[Item], upload: bool) -> None:
        """Afterwards each item is done, or has an error."""
        copy = Copy(items, self._settings.checksum)
        progress, since, failures = 0, time.monotonic(), 0
        try:
            while (loss := self._attempt(copy, upload)) is not None:
                if copy.progress > progress:
                    progress, since, failures = copy.progress, time.monotonic(), 0
                failures += 1
                reason, for_good = loss
                left = since + self._settings.retry_time - time.monotonic()
                if for_good or left <= 0:
                    for item in (item for item in items if not item.is_done and not item.error):
                        item.fault = reason if for_good else f"gave up after {self.connections} tries: {reason}"
                    return
                # At random, so that jobs which ended together do not knock together again.
                time.sleep(min(left, random.uniform(0, min(2.0**failures, _LONGEST_PAUSE))))
        finally:
            if not upload:
                Disk().remove(copy.leftovers())

    def _attempt(self, copy: Copy, upload: bool) -> tuple[str, bool] | None:
        """Returns why the link was lost, and whether that is for good."""
        self.connections += 1
        # A socket's path must be short, which a sandbox's is not.
        with tempfile.TemporaryDirectory(prefix="condor-hooks.", dir="/tmp") as folder:
            login = Login(self._access, Path(folder))
            link = Link("link", login, [FAST_CIPHER])

            def sessions(number: int) -> Ends:
                if number not in self._stores:
                    self._stores[number] = self._opener.open(link)
                return Ends(Disk(), self._stores[number]) if upload else Ends(self._stores[number], Disk())

            try:
                copy.advance(sessions, self._settings.streams)
                if upload and copy.leftovers():
                    with contextlib.suppress(LinkDown):
                        sessions(0).target.remove(copy.leftovers())
            except LinkDown as error:
                cause = permanent(login, error)
                return cause or str(error), bool(cause)
            finally:
                link.close()
                while self._stores:
                    self._stores.popitem()[1].close()
        return None
