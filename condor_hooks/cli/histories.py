"""What the commands that read job histories have in common: which ones, of what time, and how far they are."""

from __future__ import annotations

import argparse
import itertools
import math
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from condor_hooks.common.durations import parse_duration
from condor_hooks.common.errors import Error

if TYPE_CHECKING:
    from condor_hooks.reporting.record import Record

_RECORDS_A_LINE = 100_000


def add_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    group = parser.add_argument_group("which jobs (default: all in this host's history)")
    add = group.add_argument
    add("--file", action="extend", nargs="+", default=[], help="history files, spool folders, or - for standard input")
    add("--schedd", action="append", default=[], metavar="NAME", help="ask this schedd; may be repeated")
    add("--pool", default="", metavar="COLLECTOR", help="where to find the schedds; without --schedd, ask all of them")
    add("--since", metavar="WHEN", help="that ended since a date or time, or in the last 12h or 30d")
    add("--until", metavar="WHEN", help="that ended before it")
    return group


class Histories:
    """Those that the options name."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        from condor_hooks.condor.pool import Pool
        from condor_hooks.reporting import sources

        self.since = _moment("--since", arguments.since) if arguments.since else 0
        self.until = _moment("--until", arguments.until) if arguments.until else math.inf
        if self.since >= self.until:
            raise Error("--since must be earlier than --until")
        self._pool = arguments.pool
        self._schedds = arguments.schedd or (Pool(self._pool).schedds() if self._pool else [])
        if self._pool and not self._schedds:
            raise Error(f"--pool {self._pool}: this collector knows no schedd")
        self._files = sources.named_files(arguments.file) if arguments.file or self._schedds else sources.own_files()
        self._progress = _Progress(arguments.quiet)
        self._reader = sources.Reader(self._progress.show)
        self.names = [*map(str, self._files), *self._schedds]
        self.warnings = self._reader.warnings

    def records(self, wanted: str = "true") -> Iterator[Record]:
        """Schedds send only the jobs that are recent enough and `wanted`. Files give all."""
        from condor_hooks.common.tables import visible

        recent = f"EnteredCurrentStatus >= {self.since:.0f} || CompletionDate >= {self.since:.0f}"
        remote = (self._reader.schedd(name, self._pool, f"({recent}) && ({wanted})") for name in self._schedds)
        try:
            yield from itertools.chain(self._reader.files(self._files), *remote)
        finally:
            self._progress.end(self._reader.records)
        if self.warnings and not self._reader.records:
            raise Error(visible(f"{self.warnings[0]}: expected a history, or the output of condor_history -long"))


def _moment(flag: str, text: str) -> float:
    from datetime import datetime

    try:
        if "-" in text:
            return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
        if text.isdigit():  # it might be a year, a date, a Unix time or a number of seconds
            raise ValueError(text)
        return time.time() - parse_duration(text)
    except (ValueError, OverflowError):
        raise Error(f"{flag} {text!r}: expected a date such as 2025-01-31, or a time such as 12h or 30d") from None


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
