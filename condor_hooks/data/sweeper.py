"""Removes what transfers have left on both sides, and watches the room on the shared filesystem."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable

from condor_hooks.common.errors import Error, StoreError
from condor_hooks.data import quota
from condor_hooks.data.credentials import ANONYMOUS
from condor_hooks.data.kept_output import KeptOutput
from condor_hooks.data.records import PartialFiles
from condor_hooks.data.turns import TransferContext
from condor_hooks.protocol import layout
from condor_hooks.ssh import LinkDown

_FOLDER = re.compile(r"^(?:in\.[0-9a-f]{16}|[0-9a-f]{24}\.[0-9]{1,9})$", re.MULTILINE)
_MAX_REMOVALS = 200  # in one command


class Sweeper:
    def __init__(
        self,
        context: TransferContext,
        is_live: Callable[[str], bool],
        kept_output: KeptOutput,
        review_results: Callable[[], None],
    ) -> None:
        self._context, self._shell, self._is_live = context, context.shell, is_live
        self._kept_output, self._review_results = kept_output, review_results

    def run(self, interval: float) -> None:
        while True:
            self.sweep()
            time.sleep(interval)

    def sweep(self) -> None:
        self._review_results()
        with contextlib.suppress(LinkDown):
            self._sweep_staging_area()
            self._context.queue.free_space = quota.free_bytes(self._shell.run(["df", "-Pk", self._context.root]).stdout)
        self._sweep_storage()

    def _sweep_staging_area(self) -> None:
        """A folder has its attempt or its record before it exists, so the listing must come first."""
        area = f"{self._context.root}/{layout.STAGE}"
        listing = self._shell.run(["ls", "-1a", area])  # A banner without a line end runs into "." then.
        present = _FOLDER.findall(listing.stdout)
        listed = self._unowned(present)
        if listing.returncode != 0:  # kept output would seem to have been rescued
            return
        kept = self._kept_output.review(present, listed)
        keys = {transfer.cache_key for transfer in self._context.queue.in_use()}
        kept |= self._context.cache.folders(keys, self._context.inputs_in_use())
        stale = [f"{area}/{name}" for name in listed if name not in kept]
        for start in range(0, len(stale), _MAX_REMOVALS):
            self._shell.run(["rm", "-rf", "--", *stale[start : start + _MAX_REMOVALS]])

    def _sweep_storage(self) -> None:
        records, endpoints, unreachable = self._context.partials, self._context.endpoints, set()
        for name in self._unowned([*records]):
            partials = records.get(name)
            if partials is None or partials.endpoint in unreachable:
                continue
            try:
                if partials.endpoint in endpoints:
                    with endpoints[partials.endpoint].take() as storage:
                        storage.remove(partials.paths)
                elif self._context.grid.serves(partials.endpoint):
                    self._remove_from_grid(partials)
                with contextlib.suppress(StoreError):  # the next sweep tries again
                    del records[name]
            except LinkDown:
                unreachable.add(partials.endpoint)

    def _remove_from_grid(self, partials: PartialFiles) -> None:
        """The job's own credential is gone by now."""
        with contextlib.suppress(OSError):
            try:
                credential = self._context.grid.site_credential()
            except Error:
                credential = ANONYMOUS
            with self._context.grid.take(partials.endpoint, credential) as storage:
                storage.remove(partials.paths)

    def _unowned(self, names: list[str]) -> list[str]:
        ended = [name for name in names if not self._is_live(name.partition(".")[0])]
        running = {transfer.name for transfer in self._context.queue.in_use()}
        return [name for name in ended if name not in running]
