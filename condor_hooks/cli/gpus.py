"""Commands that describe a host's GPUs, and report on a pool's."""

from __future__ import annotations

import argparse
import sys

from condor_hooks.cli.options import add_formats, add_histories


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    text = "describe this host's GPUs, or report on the pool's"
    verbs = commands.add_parser("gpus", help=text, description=text).add_subparsers(required=True, metavar="VERB")

    probe = verbs.add_parser("probe", help="print what the startd's script publishes")
    probe.add_argument("--devices", action="store_true", help="describe each device, as when the startd starts")
    probe.add_argument("--startd", action="store_true", help="for the drop-in: remember, and take sick GPUs offline")
    probe.add_argument("--offline", default="", metavar="IDS", help="for the drop-in: those that are offline now")
    probe.set_defaults(run=_probe)

    inventory = verbs.add_parser("inventory", help="count the pool's GPUs by site, model, capability and driver")
    inventory.set_defaults(run=_inventory)
    inventory.add_argument("--pool", default="", metavar="COLLECTOR", help="if not this host's own")
    add_formats(inventory).add_argument("--chart", metavar="FILE", help="draw a .png, .svg or .pdf")

    usage = verbs.add_parser("usage", help="sum the GPU-hours of past jobs by user and model")
    usage.set_defaults(run=_usage)
    add_histories(usage)
    add_formats(usage)


def _probe(arguments: argparse.Namespace) -> None:
    from condor_hooks.gpu import cron

    if arguments.devices:
        print(*cron.resource(arguments.startd), sep="\n")
    else:
        print(*cron.attributes(arguments.startd, arguments.offline), sep="\n")


def _inventory(arguments: argparse.Namespace) -> None:
    from condor_hooks.common.tables import write_records
    from condor_hooks.condor.pool import Pool
    from condor_hooks.gpu import chart, inventory

    rows = inventory.rows(Pool(arguments.pool).slots(inventory.CONSTRAINT))
    if arguments.chart:
        chart.draw(rows, arguments.chart)
    else:
        write_records(inventory.Row._fields, rows, arguments.form, sys.stdout)


def _usage(arguments: argparse.Namespace) -> None:
    from condor_hooks.cli.histories import Histories
    from condor_hooks.common.tables import visible, write_records
    from condor_hooks.gpu import usage

    source = Histories(arguments)
    rows = usage.rows(source.records(usage.CONSTRAINT), source.since, source.until)
    shown = rows if arguments.form else [*map(usage.with_percent, rows)]
    write_records(usage.Row._fields, shown, arguments.form, sys.stdout)
    for warning in source.warnings:
        print(visible(warning), file=sys.stderr)
