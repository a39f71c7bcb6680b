"""The commands that export jobs from this access point, and take them back."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from condor_hooks.cli.options import add_command
from condor_hooks.common.errors import Error

if TYPE_CHECKING:
    from condor_hooks.cli.options import Commands


def register(commands: Commands) -> None:
    group = commands.add_parser(
        "lumberjack", help="send a batch of jobs to a supercomputer, and bring the results home"
    )
    actions = group.add_subparsers(required=True, metavar="ACTION")
    export = add_command(actions, "export", _export, "pause idle jobs, and put them into a folder with all they need")
    export.add_argument("folder", metavar="FOLDER", type=Path, help="a new or empty one")
    text = "knobs of a node type: SITE_NAME, NODE_CPUS and NODE_MEMORY, and such others as LIFETIME and CONDOR_DIR"
    export.add_argument("knobs", metavar="KNOB=VALUE", nargs="+", type=_knob, help=text)
    export.add_argument("--constraint", default="true", help="take only the jobs for which this is true")
    status = add_command(actions, "status", _status, "list this access point's batches")
    status.add_argument("--json", action="store_true", help="print JSON")
    back = add_command(actions, "import", _import, "take in the results that a folder has")
    back.add_argument("folder", metavar="FOLDER", type=Path)
    recall = add_command(actions, "recall", _recall, "make a batch's jobs idle again, without their results")
    recall.add_argument("batch", metavar="BATCH", help="its name, or its folder")
    serve = add_command(actions, "serve", _serve, "answer one call from a bridge, as its key's forced command")
    serve.add_argument("site_names", metavar="SITE_NAME", nargs="*", help="export only to these")


def _knob(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and re.fullmatch(r"\w+", name.strip())):
        raise argparse.ArgumentTypeError(f"{text!r}: expected KNOB=VALUE")
    return name.strip().upper(), value.strip()


def _export(arguments: argparse.Namespace) -> None:
    from condor_hooks.condor.ads import is_expression
    from condor_hooks.workloads.lumberjack import by_hand

    knobs = dict(arguments.knobs)
    if not knobs.get("SITE_NAME"):
        raise Error("SITE_NAME is not set: expected the name that jobs give in DESIRED_Sites")
    if not is_expression(arguments.constraint):
        raise Error(f"--constraint {arguments.constraint!r}: expected a ClassAd expression")
    batch = by_hand.export(arguments.folder.absolute(), knobs, arguments.constraint)
    held = f", and {batch.jobs - len(batch.paused)} more are held" * (batch.jobs > len(batch.paused))
    print(f"The batch {batch.name} has {_jobs(len(batch.paused))}{held}.")
    print(f"Carry {arguments.folder} over, and start its run.sh once on each node of an allocation.")


def _status(arguments: argparse.Namespace) -> None:
    from condor_hooks.common.tables import table
    from condor_hooks.common.times import format_time
    from condor_hooks.lumberjack.client import AccessPoint

    batches = AccessPoint("").batches()
    if arguments.json:
        keys = ("name", "origin", "site_name", "created", "jobs", "paused", "problem")
        print(json.dumps([{key: getattr(batch, key) for key in keys} for batch in batches], indent=2))
        return
    rows = [
        [
            one.name,
            one.site_name,
            one.origin,
            format_time(one.created),
            str(one.jobs),
            str(len(one.paused)),
            one.problem,
        ]
        for one in batches
    ]
    headings = ["BATCH", "SITE", "FROM", "EXPORTED", "JOBS", "AWAY", ""]
    print("\n".join(table([headings, *rows])) if rows else "This access point has no batch.")


def _import(arguments: argparse.Namespace) -> None:
    from condor_hooks.workloads.lumberjack import by_hand

    home, left, has_ended = by_hand.take_home(arguments.folder.absolute())
    rest = f"The batch has ended, with {_jobs(left)} idle again." if has_ended else f"{left} more are still away."
    print(f"{_jobs(home)} came home. {rest}")


def _recall(arguments: argparse.Namespace) -> None:
    from condor_hooks.lumberjack.client import AccessPoint
    from condor_hooks.workloads.lumberjack import by_hand

    home, given = AccessPoint(""), arguments.batch
    name = given if re.fullmatch(r"[0-9a-f]{8}", given) else by_hand.name_of(Path(given))
    batch = {found.name: found for found in home.batches()}.get(name)
    if batch is None:
        raise Error(f"this access point has no batch {name}: `condor-hooks lumberjack status` lists those that it has")
    # A bridge needs the record to stop the allocation, and to remove the batch's files.
    (home.forget if batch.origin == by_hand.ORIGIN else home.recall)(name)
    print(f"The batch {name} is recalled, with {_jobs(len(batch.paused))} idle again.")


def _serve(arguments: argparse.Namespace) -> None:
    from condor_hooks.lumberjack.server import serve

    serve(arguments.site_names)


def _jobs(count: int) -> str:
    return f"{count} job{'s' * (count != 1)}"
