"""Reads the job histories that a command's options name, and shows the progress."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator

from condor_hooks.cli.options import span
from condor_hooks.common.errors import Error
from condor_hooks.common.tables import visible
from condor_hooks.reporting import sources
from condor_hooks.reporting.record import Record

_RECORDS_A_LINE = 100_000


class Histories:
    """The history files and schedds that the options name."""

    def __init__(self, arguments: argparse.Namespace, local_time: bool = False) -> None:
        self.since, self.until = span(arguments, local_time)
        self._pool = arguments.pool
        self._schedds = arguments.schedd or (_all_schedds(self._pool) if self._pool else [])
        self._files = sources.named_files(arguments.file) if arguments.file or self._schedds else sources.own_files()
        self._progress = _Progress(arguments.quiet)
        self._reader = sources.HistoryReader(self._progress.show)
        self.names = [*map(str, self._files), *self._schedds]
        self.warnings = self._reader.warnings

    def records(self, wanted: str = "true") -> Iterator[Record]:
        """Schedds send only the jobs that are recent enough and `wanted`. Files give all."""
        recent = f"EnteredCurrentStatus >= {self.since:.0f} || CompletionDate >= {self.since:.0f}"
        remote = (self._reader.schedd(name, self._pool, f"({recent}) && ({wanted})") for name in self._schedds)
        try:
            yield from itertools.chain(self._reader.files(self._files), *remote)
        finally:
            self._progress.end(self._reader.records)
        if self.warnings and not self._reader.records:
            raise Error(visible(f"{self.warnings[0]}: {sources.EXPECTED}"))


def _all_schedds(collector: str) -> list[str]:
    from condor_hooks.condor.pool import Pool

    if not (names := Pool(collector).schedds()):
        raise Error(f"--pool {collector}: this collector knows no schedd")
    return names


class _Progress:
    """One line that is rewritten on a terminal, and a line now and then in a log."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._terminal = quiet, sys.stderr.isatty()
        self._step, self._shown = 2000 if self._terminal else _RECORDS_A_LINE, 0

    def show(self, records: int, share: float | None) -> None:
        if not self._quiet and records // self._step > self._shown:
            self._shown = records // self._step
            self._say(f"Read {records:,} records" + ("" if share is None else f" ({100 * share:.0f} %)"), "")

    def end(self, records: int) -> None:
        if self._shown:
            self._say(f"Read {records:,} records in all", "\n")

    def _say(self, line: str, ending: str) -> None:
        print(f"\r{line}\033[K{ending}" if self._terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
