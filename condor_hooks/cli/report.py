"""The report on jobs that have ended."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from condor_hooks.cli import histories
from condor_hooks.cli.options import add_command, add_histories
from condor_hooks.common.errors import Error
from condor_hooks.common.files import remove_tree
from condor_hooks.common.tables import visible
from condor_hooks.condor.knobs import EXPRESSION
from condor_hooks.reporting import job, tally, text
from condor_hooks.reporting.job import PERIODS, ReportOptions

_TOP = 30


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = add_command(commands, "report", _report, "success rate and CPU efficiency of the jobs that have ended")
    add = add_histories(parser).add_argument
    add("--constraint", default="", metavar="EXPR", help="for which this ClassAd expression holds")
    add = parser.add_argument_group("how to count them").add_argument
    keys = "type, where, a job attribute or an expression; may be repeated (default: type and where)"
    add("--by", action="append", metavar="KEY", help=keys)
    add(
        "--period", choices=PERIODS, type=str.lower, help="a row for each, in local time; the limits are then local too"
    )
    add("--success", default="", metavar="EXPR", help="what makes a completed job a success (default: exit code 0)")
    top = f"sum all but the N largest groups; 0 keeps all (default: {_TOP}, in CSV 0)"
    add("--top", type=int, metavar="N", help=top)
    formats = parser.add_argument_group("output (default: a table)").add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="print CSV")
    formats.add_argument("--html", metavar="FILE", help="write one page with plots; - is standard output")


def _report(arguments: argparse.Namespace) -> None:
    top = (0 if arguments.csv else _TOP) if arguments.top is None else arguments.top
    if top < 0:
        raise Error(f"--top {top}: expected a number of groups, or 0 for all")
    # The periods are local, so limits in UTC would cut into the first and the last of them.
    source = histories.Histories(arguments, local_time=bool(arguments.period))
    options = _options(arguments, source)
    jobs = (job.describe(record, options) for record in source.records())
    with _output(arguments.html) as out, tally.tallied(jobs, len(options.by)) as counted:
        notes = [*source.warnings, *text.notes(counted, top)]
        if arguments.html is not None:
            from condor_hooks.reporting import page

            notes += [] if page.can_plot() else [page.NO_PLOTS]
            page.write(counted, options, top, source.names, notes, out)
        elif arguments.csv:
            text.write_csv(counted.rows(top, bool(options.period)), options, out)
        elif counted.groups:
            text.write_table(lambda: counted.rows(top, bool(options.period)), options, out)
    for note in notes:
        print(visible(note), file=sys.stderr)


def _options(arguments: argparse.Namespace, source: histories.Histories) -> ReportOptions:
    return ReportOptions(
        by=tuple(_expression("--by", key) for key in arguments.by or ReportOptions.by),
        period=arguments.period or "",
        since=source.since,
        until=source.until,
        constraint=arguments.constraint and _expression("--constraint", arguments.constraint),
        success=arguments.success and _expression("--success", arguments.success),
    )


def _expression(flag: str, text: str) -> str:
    try:
        return EXPRESSION.parse(text).strip()
    except ValueError:
        hint = "; for several keys, repeat --by" if flag == "--by" else ""
        raise Error(f"{flag} {text!r}: expected a job attribute or a ClassAd expression{hint}") from None


@contextlib.contextmanager
def _output(path: str | None) -> Iterator[TextIO]:
    """The file is opened before the long read, so that a wrong path fails at once. It is renamed when complete."""
    to_file = path is not None and path != "-"
    try:
        if path is None or not to_file:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8" if path else None, errors="backslashreplace")
            yield sys.stdout
            sys.stdout.flush()
        elif os.path.exists(path) and not os.path.isfile(path):
            with open(path, "w", encoding="utf-8") as out:
                yield out
        else:
            target = os.path.realpath(path)
            partial = f"{target}.{os.getpid()}.partial"
            try:
                with open(partial, "x", encoding="utf-8") as out:
                    yield out
                os.replace(partial, target)
            finally:
                remove_tree(partial)
    except BrokenPipeError:  # As after `| head`. Without this, Python would report it again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise Error(f"cannot write {path if to_file else 'the report'}: {error.strerror}") from None
