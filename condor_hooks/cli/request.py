"""The command with which another system asks a site for allocations."""

from __future__ import annotations

import argparse
import time
from typing import TYPE_CHECKING

from condor_hooks.cli.options import add_command, duration
from condor_hooks.common.errors import Error
from condor_hooks.common.times import format_time

if TYPE_CHECKING:
    from condor_hooks.cli.options import Commands


def register(commands: Commands) -> None:
    parser = add_command(commands, "request", _request, "ask a site to hold some allocations for a time")
    parser.add_argument("site", metavar="SITE", help="its name on the bridge, or its SITE_NAME")
    parser.add_argument("allocations", metavar="N", type=int, help="how many; 0 withdraws your last request")
    lasts = duration("from 1 s to 7 days", 1, 7 * 86400)
    parser.add_argument("--for", dest="seconds", metavar="TIME", type=lasts, help="when the request expires")
    parser.add_argument("--node-type", default="", metavar="TYPE", help="if several follow requests")
    parser.add_argument("--pool", default="", metavar="COLLECTOR", help="the bridge's collector (default: this host's)")


def _request(arguments: argparse.Namespace) -> None:
    from condor_hooks.admin import request
    from condor_hooks.condor.pool import Pool
    from condor_hooks.provision.requests import MOST

    count, seconds = arguments.allocations, arguments.seconds
    if not 0 <= count <= MOST:
        raise Error(f"N is {count}: expected a number of allocations from 0 to {MOST}")
    if count and seconds is None:
        raise Error("--for is missing: every request expires, as with --for 2h")
    entry, identity = request.make(Pool(arguments.pool), arguments.site, arguments.node_type, count, seconds or 1)
    if count:
        until = format_time(time.time() + seconds)
        print(f"{identity} asks {entry} for {count} allocation{'s' * (count != 1)} until {until}")
    else:
        print(f"{identity} asks {entry} for no allocation")
