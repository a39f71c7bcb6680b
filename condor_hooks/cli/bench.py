"""Benchmarks. Each exits with 1 if a target is missed."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from condor_hooks.cli.testbed import add_series, interrupt_once, progress
from condor_hooks.common.errors import Error

if TYPE_CHECKING:
    from condor_hooks.testbed.bench import Figure

_PARTS = {
    "split": ("latency", "confinement", "files", "autoclusters", "idle", "transfer", "memory", "scale"),
    "transfer": ("plugin", "queue", "rush", "reads", "shares"),
    "lumberjack": ("round-trip", "growth"),
}
_WORKLOADS = ("split", "connected", "lumberjack", "pods")


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    benchmarks = commands.add_parser("bench", help="measure, on a throwaway testbed or in a simulation").add_subparsers(
        required=True, metavar="BENCHMARK"
    )
    split = benchmarks.add_parser("split", help="the split starter's speed and size, beside an ordinary slot")
    chaos = benchmarks.add_parser("chaos", help="jobs under random faults, with every output checked")
    chaos.add_argument("--jobs", type=_positive, default=1000, help="default: %(default)s")
    chaos.add_argument("--rounds", type=_positive, default=5, help="strikes of each kind of fault (default: 5)")
    chaos.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    chaos.add_argument("--only", action="append", metavar="FAULT", help="strike with this kind; may be repeated")
    chaos.add_argument("--workload", choices=_WORKLOADS, default="split", help="where jobs run (default: %(default)s)")
    capacity = benchmarks.add_parser("capacity", help="a full bridge, with real startds, starters and shadows")
    capacity.add_argument("--nodes", type=_positive, default=270, help="with 7 jobs each (default: %(default)s)")
    lumberjack = benchmarks.add_parser("lumberjack", help="batches of exported jobs, beside the split starter")
    provision = benchmarks.add_parser("provision", help="the policies over 48 simulated hours; needs no testbed")
    provision.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    transfer = benchmarks.add_parser("transfer", help="the scp plugin and the transfer queue, beside scp and rsync")
    routes = benchmarks.add_parser("routes", help="the job router's time for 10,000 jobs, beside one stock route")
    sessions = benchmarks.add_parser("sessions", help="how soon condor_ssh_to_job echoes a key")
    tunnels = benchmarks.add_parser("tunnels", help="how soon killed and frozen tunnels are back")
    backfill = benchmarks.add_parser("backfill", help="how much sooner a range of lifetimes starts in a blocked Slurm")
    gpus = benchmarks.add_parser("gpus", help="the time that the startd's GPU script takes")
    benchmarks.add_parser("report", help="a report on 1,000,000 jobs; needs 4 GB in TMPDIR, and no testbed")
    for name, parser in (("split", split), ("transfer", transfer), ("lumberjack", lumberjack)):
        parser.add_argument("--only", action="append", choices=_PARTS[name], help="run this part; may be repeated")
    for parser in (split, chaos, capacity, transfer, lumberjack, routes, sessions, tunnels, backfill, gpus):
        add_series(parser)
    for name, parser in benchmarks.choices.items():
        parser.set_defaults(run=_measure, benchmark=name)
        parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _measure(arguments: argparse.Namespace) -> None:
    from condor_hooks.testbed.bench import (
        backfill,
        capacity,
        chaos,
        connected_chaos,
        gpus,
        lumberjack,
        lumberjack_chaos,
        provision,
        report,
        routes,
        sessions,
        split,
        transfer,
        tunnels,
    )
    from condor_hooks.testbed.pool import Pool
    from condor_hooks.testbed.rig import Rig

    def in_parts(parts: Mapping[str, Callable[[Pool], Iterable[Figure]]], pool: Pool) -> Iterable[Figure]:
        for name in (name for name in parts if name in (arguments.only or parts)):
            progress(f"Measuring: {name}")
            yield from parts[name](pool)

    def with_faults(pool: Pool) -> Iterable[Figure]:
        kinds = chaos.Chaos, connected_chaos.ConnectedChaos, lumberjack_chaos.LumberjackChaos, connected_chaos.PodChaos
        kind = kinds[_WORKLOADS.index(arguments.workload)]
        return kind(pool, arguments.seed, progress).run(arguments.jobs, arguments.rounds, arguments.only or ())

    on_testbed: dict[str, Callable[[Pool], Iterable[Figure]]] = {
        "split": functools.partial(in_parts, split.PARTS),
        "transfer": functools.partial(in_parts, transfer.PARTS),
        "lumberjack": functools.partial(in_parts, lumberjack.PARTS),
        "chaos": with_faults,
        "capacity": lambda pool: capacity.run(pool, arguments.nodes, progress),
        "routes": lambda pool: routes.run(pool.rig),
        "sessions": sessions.run,
        "tunnels": tunnels.run,
        "backfill": backfill.run,
        "gpus": gpus.run,
    }
    if arguments.benchmark not in on_testbed:
        _report(arguments, report.run() if arguments.benchmark == "report" else provision.run(arguments.seed), {})
        return
    interrupt_once()
    with Rig(f"bench-{os.getpid()}").running(arguments.condor, progress) as rig:
        pool = Pool(rig)
        if arguments.benchmark not in ("routes", "gpus"):
            pool.hold_nodes()
        version = pool.ap.run("condor_version").split()[1]
        _report(arguments, on_testbed[arguments.benchmark](pool), {"htcondor": version})


def _report(arguments: argparse.Namespace, measured: Iterable[Figure], setting: dict[str, str]) -> None:
    from condor_hooks.testbed.bench import hardware

    setting, figures = {"hardware": hardware(), **setting}, []
    for figure in measured:
        figures.append(figure)
        if not arguments.json:
            print(_line(figure), flush=True)
    if arguments.json:
        listed = [{**dataclasses.asdict(figure), "met": figure.met} for figure in figures]
        print(json.dumps({**setting, "figures": listed}, indent=2))
    else:
        print("; ".join(f"{name}: {value}" for name, value in setting.items()))
    missed = [figure.name for figure in figures if not figure.met]
    if missed:
        raise Error("missed: " + "; ".join(missed))


def _line(figure: Figure) -> str:
    bounds = [
        f"{word} {bound:g}"
        for word, bound in (("at least", figure.at_least), ("at most", figure.at_most))
        if bound is not None
    ]
    target = f"  ({' and '.join(bounds)}: {'met' if figure.met else 'MISSED'})" if bounds else ""
    return f"{figure.name}: {round(figure.value, 2):g} {figure.unit}".rstrip() + target
