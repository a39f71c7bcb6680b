"""The command behind the file transfer plugin."""

from __future__ import annotations

import argparse
import signal
import sys


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    plugin = commands.add_parser("scp-plugin", help="transfer a job's scp:// and sftp:// URLs, as a starter does")
    plugin.add_argument("-infile", required=True, help="an ad with Url and LocalFileName for each transfer")
    plugin.add_argument("-outfile", required=True, help="where an ad with each one's result goes")
    plugin.add_argument("-upload", action="store_true")
    plugin.set_defaults(run=_plugin)


def _plugin(arguments: argparse.Namespace) -> None:
    from condor_hooks.transfer import plugin

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the connection is closed
    sys.exit(not plugin.run(arguments.infile, arguments.outfile, arguments.upload))
