"""The daemons of a bridge host."""

from __future__ import annotations

import argparse


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    daemon = commands.add_parser("daemon", help="run a daemon, as condor_master does")
    daemon.add_argument("name", choices=("bridge", "slots", "upgrade"))
    daemon.set_defaults(run=_daemon)


def _daemon(arguments: argparse.Namespace) -> None:
    if arguments.name == "bridge":
        from condor_hooks.bridge import daemon
        from condor_hooks.workloads.registry import WORKLOADS

        daemon.main(WORKLOADS)
    elif arguments.name == "slots":
        from condor_hooks.slots import supervisor

        supervisor.main()
    else:
        from condor_hooks.install import upgrade

        upgrade.main()
