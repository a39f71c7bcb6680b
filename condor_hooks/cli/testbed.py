"""Commands that drive the testbed."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from condor_hooks.testbed.rig import Rig


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    demo = commands.add_parser("demo", help="run one job on an isolated node of a throwaway testbed")
    add_series(demo)
    demo.set_defaults(run=_demo)

    testbed = commands.add_parser("testbed", help="real HTCondor, Slurm and sshd in namespaces")
    actions = testbed.add_subparsers(required=True, metavar="ACTION")
    up = actions.add_parser("up", help="start it, unless it runs, and return when the pool is ready")
    add_series(up)
    up.add_argument(
        "--profile",
        choices=("centre", "clean"),
        type=lambda name: name.replace("center", "centre"),
        help="give the supercomputer a real centre's habits, or take them away again (default: as it is, or clean)",
    )
    up.set_defaults(run=_up)
    actions.add_parser("down", help="remove it").set_defaults(run=lambda _: _rig().down())
    run = actions.add_parser("exec", help="run a command on a host", usage="%(prog)s HOST [--user U] -- CMD...")
    run.add_argument("host", metavar="HOST")
    run.add_argument("--user", default="root", metavar="U")
    run.add_argument("command", nargs="+", metavar="CMD")
    run.set_defaults(run=_exec)
    cut = actions.add_parser("cut", help="drop all traffic between two hosts")
    cut.add_argument("hosts", nargs=2, metavar="HOST")
    cut.set_defaults(run=lambda arguments: _rig().cut(*arguments.hosts))
    actions.add_parser("heal", help="undo every cut").set_defaults(run=lambda _: _rig().heal())


def add_series(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--condor", type=int, choices=(23, 25), help="the HTCondor series (default: 23)")


def interrupt_once() -> None:
    """Make the first Ctrl-C or kill start the clean-up, and later ones leave it alone."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def interrupt(_number: int, _frame: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)


def progress(step: str) -> None:
    print(step, file=sys.stderr, flush=True)


def _rig() -> Rig:
    from condor_hooks.testbed.rig import Rig

    return Rig()


def _demo(arguments: argparse.Namespace) -> None:
    from condor_hooks.testbed import demo

    interrupt_once()
    demo.run(arguments.condor)


def _up(arguments: argparse.Namespace) -> None:
    from condor_hooks.testbed import awkward, cluster, gateways, services

    interrupt_once()
    rig = _rig()
    was_down = rig.series is None
    rig.up(arguments.condor, progress)
    if was_down:
        try:
            services.open_tunnels(rig["login"], rig["bridge"])
            gateways.start(rig, progress)
            cluster.offer(rig, progress)
        except BaseException:
            rig.down()
            raise
    if arguments.profile == "centre":
        awkward.start(rig, progress)
    elif arguments.profile == "clean":
        awkward.switch(rig, False)
        rig["bridge"].run("condor_reconfig")
    print(f"The testbed is up, with HTCondor {rig.series}")


def _exec(arguments: argparse.Namespace) -> None:
    argv = _rig()[arguments.host].argv(arguments.command, arguments.user)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(argv[0], argv)
