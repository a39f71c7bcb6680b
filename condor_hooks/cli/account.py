"""Commands that read the bridge's ledger: core-hours, APEL records, a job's story, and a trace."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from condor_hooks.cli import screen
from condor_hooks.common.errors import Error
from condor_hooks.common.tables import write_csv

if TYPE_CHECKING:
    from condor_hooks.accounting.reader import LedgerReader

_KEYS = ("site", "node_type", "vo")
_HOURS = ("allocated", "claimed", "used", "wasted")


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    def add(name: str, run: Callable[[argparse.Namespace], None], text: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=text, description=text)
        parser.set_defaults(run=run)
        return parser

    usage = add("usage", _usage, "show allocated, claimed and used core-hours")
    usage.add_argument("site", metavar="SITE", nargs="?", type=str.upper)
    periods = ("day", "week", "month", "quarter", "year")
    usage.add_argument("--period", choices=periods, type=str.lower, default="month", help="in UTC (default: month)")
    keys = "site, node_type or vo; may be repeated (default: site and vo)"
    usage.add_argument("--by", action="extend", type=_keys, metavar="KEY", help=keys)
    usage.add_argument("--since", type=_date, default=0.0, metavar="DATE", help="from this day or time on, in UTC")
    usage.add_argument("--until", type=_date, default=math.inf, metavar="DATE", help="before it")
    formats = usage.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="print CSV")
    formats.add_argument("--json", action="store_true", help="print JSON")

    apel = add("apel", _apel, "queue an APEL record of each attempt that has ended since the last time")
    ways = apel.add_mutually_exclusive_group()
    ways.add_argument("--dry-run", action="store_true", help="print the records, and change nothing")
    ways.add_argument("--republish", type=_date, metavar="DATE", help="also those that have ended since this day")

    logs = add("logs", _logs, "show what has happened to a job, on the bridge and on its nodes")
    logs.add_argument("job", metavar="JOB", help="12.0, 12, SCHEDD#12.0 or a GlobalJobId")
    logs.add_argument("--starter", action="store_true", help="add the lines of its starters' logs")

    trace = add("trace", _trace, "send one real job through a site, and time each step")
    trace.add_argument("site", metavar="SITE")
    trace.add_argument("--token", required=True, metavar="FILE", help="a user's IDTOKEN, from condor_token_fetch")
    trace.add_argument("--schedd", metavar="NAME", help="(default: the first of SCHEDDS, or the pool's only one)")
    trace.add_argument("--node-type", type=str.upper, metavar="NAME", help="(default: any)")
    trace.add_argument("--timeout", type=_duration, default=1800.0, metavar="TIME", help="(default: 30m)")
    trace.add_argument("--append", action="append", default=[], metavar="LINE", help="for the submit description")


def _keys(text: str) -> list[str]:
    keys = re.findall(r"[^,\s]+", text.lower().replace("-", "_"))
    if not keys or not {*keys} <= {*_KEYS}:
        raise argparse.ArgumentTypeError(f"{text!r}: choose from {', '.join(_KEYS)}")
    return keys


def _date(text: str) -> float:
    try:
        date = datetime.fromisoformat(f"{text}-01" if len(text) == len("2026-03") else text.removesuffix("Z"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r}: expected 2026-03, 2026-03-01 or 2026-03-01T12:00") from None
    return date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp()


def _duration(text: str) -> float:
    from condor_hooks.condor.knobs import duration

    try:
        return duration(1).parse(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r}: expected {duration(1).expected}") from None


def _office() -> LedgerReader:
    from condor_hooks.accounting.reader import LedgerReader
    from condor_hooks.condor import config

    return LedgerReader(config.read())


def _usage(arguments: argparse.Namespace) -> None:
    from condor_hooks.accounting import identity, settings, usage

    if arguments.since >= arguments.until:
        raise Error("--since must be before --until")
    office, by = _office(), [key for key in _KEYS if key in (arguments.by or ("site", "vo"))]
    charges = office.charges(time.time())
    sites = {*office.bridge.sites, *(site for site, _ in charges)}
    if arguments.site not in (None, *sites):
        raise Error(f"this bridge has never served {arguments.site!r}: choose from {', '.join(sorted(sites))}")
    table = usage.tabulate(
        (one for one in office.ledger.between(arguments.since, arguments.until) if arguments.site in (None, one.site)),
        {key: charge for key, charge in charges.items() if arguments.site in (None, key[0])},
        functools.partial(identity.vo, settings.load(office.knobs).vo),
        usage.Question(arguments.period, by, arguments.since, arguments.until),
    )
    names = ["period", *by]
    columns = [*names, *(f"{name}_core_hours" for name in _HOURS), "attempts"]
    rows: list[list[Any]] = [
        [*(getattr(key, name) for name in names), *(round(figure, 6) for figure in dataclasses.astuple(hours))]
        for key, hours in table.items()
    ]
    if arguments.json:
        print(json.dumps([dict(zip(columns, row)) for row in rows], indent=2))
    elif arguments.csv:
        write_csv([columns, *rows], sys.stdout)
    else:
        head = [name.upper().replace("_", " ") for name in (*names, *_HOURS, "attempts")]
        cells = [[f"{one:.2f}" if isinstance(one, float) else str(one) for one in row] for row in rows]
        print(f"Core-hours by {arguments.period}, in UTC", *screen.table([head, *cells]), sep="\n")


def _apel(arguments: argparse.Namespace) -> None:
    from condor_hooks.accounting import apel, settings, spool

    office = _office()
    knobs = settings.load(office.knobs)
    records, queue = apel.Records(knobs, office.bridge), Path(knobs.apel_directory)
    if arguments.dry_run:
        print(apel.HEADER, *records.of(office.ledger.unsent()), sep="", end="")
        return
    count = spool.export(office.ledger, records.of, queue, office.bridge.bridge_name, arguments.republish)
    print(f"Records put into {queue}: {count}")


def _logs(arguments: argparse.Namespace) -> None:
    from condor_hooks.accounting import story
    from condor_hooks.config import accounts

    office = _office()
    accounts.become(office.account)
    for job, events in story.tell(story.find(office.ledger, arguments.job), office.knobs, arguments.starter).items():
        print(screen.harmless(f"Job {job}"))
        for event in events:
            stamp = datetime.fromtimestamp(event.time).strftime("%m/%d/%y %H:%M:%S.%f")[:-3]
            print(screen.harmless(f"  {stamp}  {event.source:7}  {event.text}"))


def _trace(arguments: argparse.Namespace) -> None:
    from condor_hooks.accounting.probe import Probe, choose_schedd
    from condor_hooks.accounting.trace import WAITING, Trace
    from condor_hooks.admin.operator import sites
    from condor_hooks.config import accounts

    (operator,), office = sites(arguments.site), _office()
    site = operator.site
    node_types = [one for one in site.types.values() if arguments.node_type in (None, one.id)]
    if not node_types:
        raise Error(f"{site.id} has no node type {arguments.node_type!r}: choose from {', '.join(site.types)}")
    try:
        token = Path(arguments.token).read_bytes()
    except OSError as error:
        raise Error(f"cannot read the token {arguments.token}: {error.strerror}") from None
    accounts.become(office.account)  # condor_submit refuses root
    for number in (signal.SIGTERM, signal.SIGHUP):  # the job is removed on the way out
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="trace.", dir=office.bridge.daemon_dir) as folder:
        probe = Probe(site, arguments.schedd or choose_schedd(site), token, Path(folder))
        trace = Trace(operator, office.ledger, probe, node_types).run(arguments.timeout, arguments.append)
        began = last = 0.0
        print("  SECONDS     STEP")
        with contextlib.closing(trace):
            for event in trace:
                began, last = began or event.time, last or event.time
                now = max(last, event.time)
                step, last = ("", last) if event.source == WAITING else (f"+{now - last:.2f}", now)
                print(screen.harmless(f"{now - began:9.2f} {step:>8}  {event.source:9}  {event.text}"), flush=True)
