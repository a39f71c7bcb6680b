"""Commands that set a host up, and check it."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import time
from collections.abc import Sequence

from condor_hooks.cli.options import add_command, duration
from condor_hooks.common.errors import Error
from condor_hooks.common.tables import visible
from condor_hooks.install import contents, disk, places, plan, roles
from condor_hooks.install.places import Places
from condor_hooks.install.plan import Step

_DONE = {"create": "created", "update": "updated", "remove": "removed", "keep": "kept"}


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    table = "roles:\n" + "\n".join(f"  {role.name:17}{role.purpose}" for role in roles.ROLES.values())
    for name, run, count, text in (
        ("install", _install, "*", "write the drop-ins of these roles, and update those that are there"),
        ("uninstall", _uninstall, "+", "remove the drop-ins of these roles, but no file that has been edited"),
    ):
        parser = commands.add_parser(
            name, help=text, description=text, epilog=table, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        parser.add_argument("roles", metavar="ROLE", nargs=count)
        parser.add_argument("--dry-run", action="store_true", help="say what would change, and change nothing")
        parser.add_argument("--root", metavar="DIR", help="work below this folder, as for a package or an image")
        parser.add_argument("--prefix", metavar="DIR", help="where bin/condor-hooks is, if it is not this command")
        parser.add_argument("--config-dir", metavar="DIR", help="the config.d, if it is not HTCondor's or the CE's")
        if run is _uninstall:
            parser.add_argument("--force", action="store_true", help="remove the bridge though it has allocations")
        parser.set_defaults(run=run)

    check = add_command(commands, "check", _check, "try all that this host's roles need, and say what to change")
    check.add_argument("site", metavar="SITE", nargs="?", help="of a bridge's sites, try only this one")
    depth = check.add_mutually_exclusive_group()
    depth.add_argument("--knobs", action="store_true", help="check the knobs alone, and connect to nothing")
    depth.add_argument("--node", action="store_true", help="also try the site's nodes, in a short allocation")
    add = check.add_argument_group("with --node").add_argument
    add("--type", metavar="TYPE", help="try only this node type (default: each in turn)")
    add(
        "--timeout",
        metavar="TIME",
        type=duration("of at least 1 s", 1),
        help="give an allocation up after this long, with its wait in the queue (default: 1h)",
    )
    add(
        "--lifetime",
        metavar="TIME",
        type=duration("of at least 2 min", 120),
        help="the time limit to ask for (default: 10m)",
    )

    knobs = commands.add_parser("knobs", help="print the reference of all knobs, or of some")
    knobs.add_argument("word", metavar="WORD", nargs="?", help="a part of their names")
    knobs.set_defaults(run=_knobs)


def _install(arguments: argparse.Namespace) -> None:
    asked = roles.named(arguments.roles)
    where = places.find(arguments.root, arguments.prefix, arguments.config_dir)
    present = disk.survey(where)
    old = plan.installed(where, present)
    if not (asked or old):
        raise Error(f"no role is installed in {where.on_disk(where.config_dir)}: name some of {', '.join(roles.ROLES)}")
    steps = plan.install(asked, where, present)
    changed = _apply(steps, where, arguments.dry_run)
    every = [*old, *(role for role in asked if role not in old)]
    if stale := [step.path for step in steps if step.stale]:
        # Without its drop-in a role is no longer installed, so it must be named.
        names = " ".join(role.name for role in every if contents.files(role, where).keys() & stale)
        raise Error(
            f"not updated: {', '.join(str(where.on_disk(path)) for path in stale)}. "
            f"Move your changes to a later file, delete this one, and run `condor-hooks install {names}`"
        )
    if changed and not arguments.root:
        created = {step.path for step in steps if step.verb == plan.CREATE}
        for role in every:
            site_file = contents.site_file(role, where)
            first = f"look through {site_file}, and run" if site_file in created else "run"
            if any(step.path in contents.files(role, where) for step in changed):
                print(f"Next, for {role.name}: {first} {role.then}")


def _uninstall(arguments: argparse.Namespace) -> None:
    asked = roles.named(arguments.roles)
    where = places.find(arguments.root, arguments.prefix, arguments.config_dir)
    present = disk.survey(where)
    steps = plan.uninstall(asked, where, present)
    is_bridge = roles.BRIDGE in asked and roles.BRIDGE in plan.installed(where, present)
    if is_bridge and not (arguments.root or arguments.force):
        _expect_no_allocations()
    if _apply(steps, where, arguments.dry_run) and not arguments.root:
        print("Next: run condor_restart")


def _expect_no_allocations() -> None:
    """Without its bridge an allocation takes no jobs, but still starts and spends the grant."""
    from condor_hooks.bridge import live_allocations

    try:
        sites = live_allocations.read(time.time())
    except Error as error:
        raise Error(f"cannot tell whether the bridge has allocations: {error}. --force uninstalls regardless") from None
    if sites:
        listed = "; ".join(
            f"at {site}, " + ", ".join(f"{name} (batch job {held[name].batch_id or 'unknown'})" for name in held)
            for site, held in sites.items()
        )
        drain = " and ".join(f"`condor-hooks drain {site}`" for site in sites)
        raise Error(
            f"the bridge still has allocations: {listed}. Run {drain}, and `condor_on` if the bridge daemon is off, "
            "and wait until `condor-hooks status` shows none. Or cancel them on the supercomputer, and add --force"
        )


def _apply(steps: Sequence[Step], where: Places, dry_run: bool) -> list[Step]:
    """Carry out the steps, and return those that changed something."""
    for step in steps:
        if not dry_run:
            disk.take(step, where)
        verb = f"would {step.verb}" if dry_run else _DONE[step.verb]
        print(f"{verb} {where.on_disk(step.path)}{step.why and ': '}{step.why}", flush=True)
    changes = [step for step in steps if step.verb != plan.KEEP]
    if not changes:
        print("Nothing to change.", flush=True)
    return [] if dry_run else changes


def _check(arguments: argparse.Namespace) -> None:
    from condor_hooks.check import FAILED, NodeCheck, sequence

    if not arguments.node and (arguments.type or arguments.timeout or arguments.lifetime):
        raise Error("--type, --timeout and --lifetime go with --node")
    asked = NodeCheck(arguments.type or "", arguments.timeout or 3600, arguments.lifetime or 600)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that it removes what it has made
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    findings = sequence.findings(arguments.site, arguments.knobs, asked if arguments.node else None)
    failures, changes = 0, {}
    with contextlib.closing(findings):
        for finding in findings:
            failures += finding.verdict == FAILED
            for line in finding.change.splitlines():  # A node's own word comes last, and so counts.
                changes[line.partition(" = ")[0]] = line
            text = visible(finding.text.replace("\n", " "))
            stream = sys.stderr if finding.verdict == FAILED else sys.stdout
            print(f"{finding.verdict:5} {finding.subject:15} {text}", file=stream, flush=True)
    if changes:
        print("\n# Put these lines at the end of the site file:", *changes.values(), sep="\n", flush=True)
    if failures:
        raise Error(f"{failures} {'check has' if failures == 1 else 'checks have'} failed")


def _knobs(arguments: argparse.Namespace) -> None:
    from condor_hooks.install import reference

    if arguments.word is None:
        print(reference.page(), end="")
    elif entries := reference.entries(arguments.word):
        print(*entries, sep="\n\n")
    else:
        raise Error(f"no knob has {arguments.word!r} in its name: `condor-hooks knobs` lists them all")
