"""Benchmarks. Each exits with 1 if a target is missed."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from condor_hooks.cli.testbed import add_series, interrupt_once, progress
from condor_hooks.common.errors import Error

if TYPE_CHECKING:
    from condor_hooks.testbed.bench import Figure
    from condor_hooks.testbed.pool import Pool

_PARTS = {"split": ("latency", "idle", "transfer", "memory", "scale"), "transfer": ("plugin", "queue", "rush")}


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
    chaos.set_defaults(run=_chaos)
    provision = benchmarks.add_parser("provision", help="the policies over 48 simulated hours; needs no testbed")
    provision.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    provision.set_defaults(run=_provision)
    transfer = benchmarks.add_parser("transfer", help="the scp plugin and the transfer queue, beside scp and rsync")
    routes = benchmarks.add_parser("routes", help="the job router's time for 10,000 jobs, beside one stock route")
    routes.set_defaults(run=_routes)
    tunnels = benchmarks.add_parser("tunnels", help="how soon killed and frozen tunnels are back")
    gpus = benchmarks.add_parser("gpus", help="the time that the startd's GPU script takes")
    report = benchmarks.add_parser("report", help="a report on 1,000,000 jobs; needs 4 GB in TMPDIR, and no testbed")
    for parser, run in ((tunnels, _tunnels), (gpus, _gpus), (report, _history)):
        parser.set_defaults(run=run)
    for name, parser in (("split", split), ("transfer", transfer)):
        parser.add_argument("--only", action="append", choices=_PARTS[name], help="run this part; may be repeated")
        parser.set_defaults(run=_in_parts, benchmark=name)
    for parser in (split, chaos, transfer, routes, tunnels, gpus):
        add_series(parser)
    for parser in benchmarks.choices.values():
        parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _in_parts(arguments: argparse.Namespace) -> None:
    from condor_hooks.testbed.bench import split, transfer

    parts = {"split": split.PARTS, "transfer": transfer.PARTS}[arguments.benchmark]

    def measure(pool: Pool) -> Iterable[Figure]:
        for name in (name for name in parts if name in (arguments.only or parts)):
            progress(f"Measuring: {name}")
            yield from parts[name](pool)

    _on_testbed(arguments, measure)


def _chaos(arguments: argparse.Namespace) -> None:
    from condor_hooks.testbed.bench.chaos import Chaos

    def measure(pool: Pool) -> Iterable[Figure]:
        return Chaos(pool, arguments.seed, progress).run(arguments.jobs, arguments.rounds, arguments.only or ())

    _on_testbed(arguments, measure)


def _routes(arguments: argparse.Namespace) -> None:
    from condor_hooks.testbed.bench import routes

    _on_testbed(arguments, lambda pool: routes.run(pool.rig), nodes=False)


def _tunnels(arguments: argparse.Namespace) -> None:
    from condor_hooks.testbed.bench import tunnels

    _on_testbed(arguments, tunnels.run)


def _gpus(arguments: argparse.Namespace) -> None:
    from condor_hooks.testbed.bench import gpus

    _on_testbed(arguments, gpus.run, nodes=False)


def _history(arguments: argparse.Namespace) -> None:
    from condor_hooks.testbed.bench import report

    _report(arguments, report.run(), {})


def _provision(arguments: argparse.Namespace) -> None:
    from condor_hooks.testbed.bench import provision

    _report(arguments, provision.run(arguments.seed), {})


def _on_testbed(arguments: argparse.Namespace, measure: Callable[[Pool], Iterable[Figure]], nodes: bool = True) -> None:
    from condor_hooks.testbed.pool import Pool
    from condor_hooks.testbed.rig import Rig

    interrupt_once()
    with Rig(f"bench-{os.getpid()}").running(arguments.condor, progress) as rig:
        pool = Pool(rig)
        if nodes:
            pool.hold_nodes()
        _report(arguments, measure(pool), {"htcondor": pool.ap.run("condor_version").split()[1]})


def _report(arguments: argparse.Namespace, measured: Iterable[Figure], setting: dict[str, str]) -> None:
    from condor_hooks.testbed.bench import hardware

    setting, figures = {"hardware": hardware(), **setting}, []
    for figure in measured:
        figures.append(figure)
        if not arguments.json:
            print(_line(figure), flush=True)
    if arguments.json:
        print(
            json.dumps(
                {**setting, "figures": [{**dataclasses.asdict(one), "met": one.met} for one in figures]}, indent=2
            )
        )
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
