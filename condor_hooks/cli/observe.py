"""Commands with which an operator watches a bridge."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from condor_hooks.cli.options import add_command, duration
from condor_hooks.common.errors import Error

if TYPE_CHECKING:
    from condor_hooks.cli.options import Commands
    from condor_hooks.status.records import SiteStatus

_SHARE = Path(__file__).parent.parent / "share"
_ALLOCATIONS = 8  # shown for each site
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


def register(commands: Commands) -> None:
    text = "show each site's allocations, links, transfers and services, and why jobs are not starting"
    status = add_command(commands, "status", _status, text)
    status.add_argument("site", metavar="SITE", nargs="?")
    status.add_argument("--json", action="store_true", help="print JSON; with --watch, one line each time")
    status.add_argument("--watch", action="store_true", help="go on until interrupted")
    interval = duration("from 0.1 s to a day", 0.1, 86400)
    status.add_argument("--interval", type=interval, default=2.0, metavar="TIME", help="for --watch (default: 2s)")
    status.add_argument("--all", action="store_true", help=f"list every allocation, not the oldest {_ALLOCATIONS}")

    monitor = commands.add_parser("monitor", help="ads, metrics and alarms, and the files that go with them")
    actions = monitor.add_subparsers(required=True, metavar="ACTION")
    path = add_command(actions, "path", _path, "print where a print format, the alert rules or the dashboard is")
    path.add_argument("file", metavar="FILE", nargs="?", help="such as sites.cpf (default: all)")
    add_command(actions, "daemon", _daemon, "run the monitor, as condor_master does")


def _status(arguments: argparse.Namespace) -> None:
    from condor_hooks.admin import configuration, select_sites
    from condor_hooks.admin.site_status import read_status

    try:
        while True:
            bridge, _, _, problem = configuration.read()
            sites = select_sites(bridge, arguments.site)
            if not (arguments.watch and sites):
                configuration.warn(problem)
            _show([read_status(bridge, site)._replace(knob_problem=problem) for site in sites], arguments)
            if not arguments.watch:
                return
            time.sleep(arguments.interval)
    except KeyboardInterrupt:
        if not arguments.watch:
            raise
        if sys.stdout.isatty():
            print()


def _show(statuses: Sequence[SiteStatus], arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps([status.to_json() for status in statuses], indent=None if arguments.watch else 2), flush=True)
    elif arguments.watch and sys.stdout.isatty():
        print(_HOME_AND_CLEAR + _fit_to_terminal(statuses, arguments.all), end="", flush=True)
    else:
        print("\n".join(_lines(statuses, None if arguments.all else _ALLOCATIONS)), flush=True)


def _lines(statuses: Sequence[SiteStatus], max_allocations: int | None) -> list[str]:
    from condor_hooks.status.text import lines

    return [line for status in statuses for line in lines(status, max_allocations)] or ["CONDOR_HOOKS_SITES is empty"]


def _fit_to_terminal(statuses: Sequence[SiteStatus], all_allocations: bool) -> str:
    """Fewer allocations are listed if that makes all sites fit."""
    size = shutil.get_terminal_size()
    width, height = size.columns or 80, size.lines or 24  # Before Python 3.11, a serial console has 0 of each.
    for max_allocations in [None] if all_allocations else range(_ALLOCATIONS, -1, -1):
        lines = [time.strftime("%m/%d/%y %H:%M:%S"), *_lines(statuses, max_allocations)]
        rows = [line[start : start + width] for line in lines for start in range(0, len(line), width)]
        if len(rows) <= height:
            break
    return "\n".join(rows[:height])


def _path(arguments: argparse.Namespace) -> None:
    folders = _SHARE / "print_formats", _SHARE / "monitoring"
    files = {path.name: path for folder in folders for path in sorted(folder.iterdir())}
    if arguments.file is not None and arguments.file not in files:
        raise Error(f"there is no {arguments.file!r}: choose from {', '.join(files)}")
    for name in files if arguments.file is None else [arguments.file]:
        print(os.path.realpath(files[name]))


def _daemon(_arguments: argparse.Namespace) -> None:
    from condor_hooks.monitoring.daemon import main

    main()
