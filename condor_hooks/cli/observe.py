"""Commands with which an operator watches a bridge."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from condor_hooks.cli import screen
from condor_hooks.common.errors import Error

_SHARE = Path(__file__).parent.parent / "share"
_ALLOCATIONS = 8  # shown for each site
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    text = "show each site's allocations, links, transfers and services, and why jobs are not starting"
    status = commands.add_parser("status", help=text, description=text)
    status.add_argument("site", metavar="SITE", nargs="?")
    status.add_argument("--json", action="store_true", help="print JSON; with --watch, one line each time")
    status.add_argument("--watch", action="store_true", help="go on until interrupted")
    status.add_argument("--interval", type=_seconds, default=2.0, metavar="TIME", help="for --watch (default: 2s)")
    status.add_argument("--all", action="store_true", help=f"list every allocation, not the oldest {_ALLOCATIONS}")
    status.set_defaults(run=_status)

    monitor = commands.add_parser("monitor", help="ads, metrics and alarms, and the files that go with them")
    actions = monitor.add_subparsers(required=True, metavar="ACTION")
    path = actions.add_parser("path", help="print where a print format, the alert rules or the dashboard is")
    path.add_argument("file", metavar="FILE", nargs="?", help="such as sites.cpf (default: all)")
    path.set_defaults(run=_path)
    actions.add_parser("daemon", help="run the monitor, as condor_master does").set_defaults(run=_daemon)


def _seconds(text: str) -> float:
    from condor_hooks.condor.knobs import duration

    with contextlib.suppress(ValueError):
        if (seconds := duration(0.1).parse(text)) <= 86400:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r}: expected a time from 0.1 s to a day, in seconds or with s, m or h")


def _status(arguments: argparse.Namespace) -> None:
    try:
        _show(arguments)
    except KeyboardInterrupt:
        if not arguments.watch:
            raise
        if sys.stdout.isatty():
            print()


def _show(arguments: argparse.Namespace) -> None:
    from condor_hooks.admin.operator import sites
    from condor_hooks.monitoring.diagnosis import diagnose

    operators = sites(arguments.site)
    while True:
        statuses = [diagnose(one.status(), one.bridge.alarm_percent) for one in operators]
        if arguments.json:
            print(json.dumps(statuses, indent=None if arguments.watch else 2), flush=True)
        elif arguments.watch and sys.stdout.isatty():
            print(_HOME_AND_CLEAR + _fitted(statuses, arguments.all), end="", flush=True)
        else:
            print("\n".join(_lines(statuses, None if arguments.all else _ALLOCATIONS)), flush=True)
        if not arguments.watch:
            return
        time.sleep(arguments.interval)


def _lines(statuses: Sequence[dict[str, Any]], most: int | None) -> list[str]:
    return [line for status in statuses for line in screen.site(status, most)] or ["CONDOR_HOOKS_SITES is empty"]


def _fitted(statuses: Sequence[dict[str, Any]], everything: bool) -> str:
    """The terminal's worth. Allocations are the first to give way."""
    size = shutil.get_terminal_size()
    width, height = size.columns or 80, size.lines or 24  # before Python 3.11, a serial console has 0 of each
    for most in [None] if everything else range(_ALLOCATIONS, -1, -1):
        lines = [time.strftime("%m/%d/%y %H:%M:%S"), *_lines(statuses, most)]
        rows = [line[start : start + width] for line in lines for start in range(0, len(line), width)]
        if len(rows) <= height:
            break
    return "\n".join(rows[:height])


def _path(arguments: argparse.Namespace) -> None:
    files = {one.name: one for folder in ("print_formats", "monitoring") for one in sorted((_SHARE / folder).iterdir())}
    if arguments.file is not None and arguments.file not in files:
        raise Error(f"there is no {arguments.file!r}: choose from {', '.join(files)}")
    for name in files if arguments.file is None else [arguments.file]:
        print(os.path.realpath(files[name]))


def _daemon(_arguments: argparse.Namespace) -> None:
    from condor_hooks.monitoring.daemon import main

    main()
