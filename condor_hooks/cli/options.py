"""Parts of the command line that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from condor_hooks.common import times
from condor_hooks.common.durations import parse_duration
from condor_hooks.common.errors import Error

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], object], text: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=text, description=text)
    parser.set_defaults(run=run)
    return parser


def add_formats(parser: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
    """--csv and --json, which set `form` for `common.tables.write_records`."""
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", dest="form", action="store_const", const="csv", help="print CSV")
    formats.add_argument("--json", dest="form", action="store_const", const="json", help="print JSON")
    return formats


def duration(bounds: str, least: float, most: float = math.inf) -> Callable[[str], float]:
    """The `type` of an option that takes a length of time. `bounds` is `least` and `most` in words."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (seconds := parse_duration(text)) <= most:
                return seconds
        raise argparse.ArgumentTypeError(f"{text!r}: expected a time {bounds}, in seconds or with s, m, h or d")

    return parse


def moment(flag: str, text: str, future: bool = False, local: bool = False) -> float:
    """The value of an option that takes a time. With `future`, "2h" and "08:00" lie ahead."""
    try:
        return times.parse_time(text, time.time(), future, local)
    except ValueError:
        forms = times.FUTURE if future else times.PAST
        raise Error(f"{flag} {text!r}: expected {forms}; a zone is UTC, local or such as +01:00") from None


def add_span(parser: argparse._ActionsContainer) -> None:
    """The options that `span` reads."""
    parser.add_argument("--since", metavar="WHEN", help="from a date or time in UTC, or in the last 12h or 30d")
    parser.add_argument("--until", metavar="WHEN", help="before it")


def span(arguments: argparse.Namespace, local: bool = False) -> tuple[float, float]:
    since = moment("--since", arguments.since, local=local) if arguments.since else 0.0
    until = moment("--until", arguments.until, local=local) if arguments.until else math.inf
    if since >= until:
        raise Error("--since must be earlier than --until")
    return since, until


def add_histories(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The options that `cli.histories.Histories` reads."""
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    group = parser.add_argument_group("which jobs (default: all in this host's history)")
    add = group.add_argument
    add("--file", action="extend", nargs="+", default=[], help="history files, spool folders, or - for standard input")
    add("--schedd", action="append", default=[], metavar="NAME", help="ask this schedd; may be repeated")
    add("--pool", default="", metavar="COLLECTOR", help="where to find the schedds; without --schedd, ask all of them")
    add_span(group)
    return group
