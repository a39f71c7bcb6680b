"""Commands that read the bridge's ledger: core-hours, APEL records, a job's events, and a trace."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import re
import signal
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from condor_hooks.cli.options import add_command, add_formats, add_span, duration, moment, span
from condor_hooks.common import inputs
from condor_hooks.common.errors import Error, os_errors_as
from condor_hooks.common.tables import visible, write_records
from condor_hooks.common.text import bytes_of

if TYPE_CHECKING:
    from condor_hooks.cli.options import Commands

_KEYS = ("site", "node_type", "allocation", "host", "vo", "group", "owner", "subject", "outcome")
_OTHER_NAMES = {"type": "node_type", "nodetype": "node_type", "node": "host", "acctgroup": "group", "user": "owner"}
_HOURS = ("allocated", "claimed", "used", "wasted")


def register(commands: Commands) -> None:
    add = functools.partial(add_command, commands)
    usage = add("usage", _usage, "show allocated, claimed and used core-hours")
    usage.add_argument("site", metavar="SITE", nargs="?", type=str.upper)
    periods = ("day", "week", "month", "quarter", "year")
    usage.add_argument("--period", choices=periods, type=str.lower, default="month", help="in UTC (default: month)")
    keys = f"any of {', '.join(_KEYS)}; may be repeated (default: site and vo)"
    usage.add_argument("--by", action="extend", type=_keys, metavar="KEY", help=keys)
    add_span(usage)
    usage.add_argument("--charged", action="store_true", help="add what the allocated hours cost the site's BUDGET")
    usage.add_argument("--data-wait", action="store_true", help="add the core-hours in which jobs waited for input")
    add_formats(usage)

    apel = add("apel", _apel, "queue an APEL record of each attempt that has ended since the last time")
    ways = apel.add_mutually_exclusive_group()
    ways.add_argument("--dry-run", action="store_true", help="print the records, and change nothing")
    ways.add_argument("--republish", metavar="WHEN", help="also those that have ended since this time")

    logs = add("logs", _logs, "show what has happened to a job, on the bridge and on its nodes")
    logs.add_argument("job", metavar="JOB", help="12.0, 12, SCHEDD#12.0 or a GlobalJobId")
    logs.add_argument("--starter", action="store_true", help="add the lines of its starters' logs")

    trace = add("trace", _trace, "send one real job through a site, and time each step")
    trace.add_argument("site", metavar="SITE")
    trace.add_argument("--token", required=True, metavar="FILE", help="a user's IDTOKEN, from condor_token_fetch")
    trace.add_argument("--schedd", metavar="NAME", help="(default: the first of SCHEDDS, or the pool's only one)")
    trace.add_argument("--node-type", type=str.upper, metavar="NAME", help="(default: any)")
    timeout = duration("of at least 1 s", 1)
    trace.add_argument("--timeout", type=timeout, default=1800.0, metavar="TIME", help="(default: 30m)")
    trace.add_argument("--append", action="append", default=[], metavar="LINE", help="for the submit description")


def _keys(text: str) -> list[str]:
    keys = [_OTHER_NAMES.get(key, key) for key in re.findall(r"[^,\s]+", text.lower().replace("-", "_"))]
    if not keys or not {*keys} <= {*_KEYS}:
        raise argparse.ArgumentTypeError(f"{text!r}: choose from {', '.join(_KEYS)}")
    return keys


def _usage(arguments: argparse.Namespace) -> None:
    from condor_hooks.accounting import identity, usage
    from condor_hooks.accounting.reader import LedgerReader

    since, until = span(arguments)
    reader, by = LedgerReader(), [key for key in _KEYS if key in (arguments.by or ("site", "vo"))]
    charges = reader.charges(time.time())
    sites = {*reader.bridge.sites, *(site for site, _ in charges)}
    if arguments.site not in (None, *sites):
        raise Error(f"this bridge has never served {arguments.site!r}: choose from {', '.join(sorted(sites))}")
    entries = reader.ledger.between(since, until)
    table = usage.tabulate(
        (entry for entry in entries if arguments.site in (None, entry.site)),
        {key: charge for key, charge in charges.items() if arguments.site in (None, key[0])},
        functools.partial(identity.vo, reader.vo_expression()),
        usage.UsageQuery(arguments.period, by, since, until),
    )
    figures = [*_HOURS, "attempts", *["charged"] * arguments.charged, *["data_wait"] * arguments.data_wait]
    rows = [[*key, *(round(getattr(hours, name), 6) for name in figures)] for key, hours in table.items()]
    if arguments.form:
        names = {"charged": "charged_hours", **{name: f"{name}_core_hours" for name in (*_HOURS, "data_wait")}}
        figures = [names.get(name, name) for name in figures]
    else:
        print(f"Core-hours by {arguments.period}, in UTC" + "; charged in the unit of the BUDGET" * arguments.charged)
    write_records(["period", *by, *figures], rows, arguments.form, sys.stdout)


def _apel(arguments: argparse.Namespace) -> None:
    from condor_hooks.accounting import apel, settings, spool
    from condor_hooks.accounting.reader import LedgerReader

    republish = None if arguments.republish is None else moment("--republish", arguments.republish)
    reader = LedgerReader(strict=True)
    knobs = settings.load(reader.knobs)
    formatter = apel.RecordFormatter(knobs, reader.bridge, reader.last_attributes, time.time())
    if arguments.dry_run:
        print(apel.HEADER, *formatter.records(reader.ledger.unsent()), sep="", end="")
    else:
        queue = Path(knobs.apel_directory)
        count = spool.export(reader.ledger, formatter, queue, reader.bridge.bridge_name, republish)
        print(f"Records put into {queue}: {count}")
    # This is no failure, since cron must go on to send the other records.
    for obstacle, count in collections.Counter(filter(None, map(formatter.obstacle, reader.ledger.unsent()))).items():
        print(visible(f"condor-hooks: records that wait: {count}, because {obstacle}"), file=sys.stderr)


def _logs(arguments: argparse.Namespace) -> None:
    from condor_hooks.accounting import job_events
    from condor_hooks.accounting.reader import LedgerReader
    from condor_hooks.config import accounts

    reader = LedgerReader()
    accounts.become(reader.account)
    attempts = job_events.find_attempts(reader.ledger, arguments.job)
    for job, events in job_events.events_by_job(attempts, reader.knobs, arguments.starter).items():
        print(visible(f"Job {job}"))
        for event in events:
            stamp = datetime.fromtimestamp(event.time).strftime("%m/%d/%y %H:%M:%S.%f")[:-3]
            print(visible(f"  {stamp}  {event.source:7}  {event.text}"))


def _trace(arguments: argparse.Namespace) -> None:
    from condor_hooks.accounting.reader import LedgerReader
    from condor_hooks.accounting.trace import WAITING, Trace
    from condor_hooks.accounting.trace_job import TraceJob, choose_schedd
    from condor_hooks.admin import select_sites
    from condor_hooks.config import accounts

    reader = LedgerReader()
    (site,) = select_sites(reader.bridge, arguments.site)
    node_types = [node_type for name, node_type in site.types.items() if arguments.node_type in (None, name)]
    if not node_types:
        raise Error(f"{site.id} has no node type {arguments.node_type!r}: choose from {', '.join(site.types)}")
    with os_errors_as(f"cannot read the token {arguments.token}"):
        token = bytes_of(inputs.read_text(arguments.token))
    accounts.become(reader.account)  # condor_submit refuses to run as root.
    for number in (signal.SIGTERM, signal.SIGHUP):  # The job is removed on the way out.
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="trace.", dir=reader.bridge.daemon_dir) as folder:
        job = TraceJob(site, node_types, arguments.schedd or choose_schedd(site), token, Path(folder))
        trace = Trace(reader, job).run(arguments.timeout, arguments.append)
        began = last = 0.0
        print("  SECONDS     STEP")
        with contextlib.closing(trace):
            for event in trace:
                began, last = began or event.time, last or event.time
                now = max(last, event.time)
                step, last = ("", last) if event.source == WAITING else (f"+{now - last:.2f}", now)
                print(visible(f"{now - began:9.2f} {step:>8}  {event.source:9}  {event.text}"), flush=True)
