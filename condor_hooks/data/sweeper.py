"""Removes what transfers have left on both sides, and watches the room on the shared filesystem."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Mapping, MutableMapping

from condor_hooks.data.input_cache import InputCache
from condor_hooks.data.records import PartialFiles
from condor_hooks.data.sessions import SessionPool
from condor_hooks.data.transfer_queue import TransferQueue
from condor_hooks.protocol import layout
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Shell

_FOLDER = re.compile(r"^(?:in\.[0-9a-f]{16}|[0-9a-f]{24}\.[0-9]{1,9})$", re.MULTILINE)
_FREE_KB = re.compile(r"\s\d+\s+\d+\s+(\d+)\s+\d+%\s+/")
_MAX_REMOVALS = 200  # in one command


class Sweeper:
    def __init__(
        self,
        shell: Shell,
        root: str,
        backlog: TransferQueue,
        shelf: InputCache,
        partials: MutableMapping[str, PartialFiles],
        endpoints: Mapping[str, SessionPool],
        is_live: Callable[[str], bool],
    ) -> None:
        """`is_live` says whether an attempt is."""
        self._shell, self._root, self._is_live = shell, root, is_live
        self._backlog, self._shelf, self._partials, self._endpoints = backlog, shelf, partials, endpoints

    def run(self, interval: float) -> None:
        while True:
            with contextlib.suppress(LinkDown):
                self._sweep_staging_area()
                free = _FREE_KB.search(self._shell.run(["df", "-Pk", self._root]).stdout)
                self._backlog.free_space = int(free[1]) << 10 if free else None
            self._sweep_storage()
            time.sleep(interval)

    def _sweep_staging_area(self) -> None:
        """Each folder has its attempt or its record before it exists, so the listing must come first."""
        area = f"{self._root}/{layout.STAGE}"
        listed = self._unowned(_FOLDER.findall(self._shell.run(["ls", "-1", area]).stdout))
        kept = self._shelf.folders(transfer.key for transfer in self._backlog.in_use())
        stale = [f"{area}/{name}" for name in listed if name not in kept]
        for start in range(0, len(stale), _MAX_REMOVALS):
            self._shell.run(["rm", "-rf", "--", *stale[start : start + _MAX_REMOVALS]])

    def _sweep_storage(self) -> None:
        silent = set()
        for name in self._unowned([*self._partials]):
            partials = self._partials.get(name)
            if partials is None or partials.endpoint in silent:
                continue
            try:
                if partials.endpoint in self._endpoints:
                    with self._endpoints[partials.endpoint].take() as storage:
                        storage.remove(partials.paths)
                del self._partials[name]
            except LinkDown:
                silent.add(partials.endpoint)

    def _unowned(self, names: list[str]) -> list[str]:
        ended = [name for name in names if not self._is_live(name.partition(".")[0])]
        running = {transfer.name for transfer in self._backlog.in_use()}
        return [name for name in ended if name not in running]
