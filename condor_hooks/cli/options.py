"""Parts of the command line that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from condor_hooks.common.durations import parse_duration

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
