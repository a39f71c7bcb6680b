"""The condor-hooks command. It parses and prints, and imports only what the chosen command needs."""

from __future__ import annotations

import argparse
import importlib
import os
import select
import signal
import sys
from collections.abc import Sequence

from condor_hooks import __version__
from condor_hooks.common.errors import Error

# The commands that each module registers. Only the module of the chosen command is imported.
COMMANDS = {
    "bridge": ["daemon"],
    "provision": ["decisions", "preview", "login", "logout", "revoke"],
    "steer": ["pause", "drain", "cancel", "resume"],
    "request": ["request"],
    "transfer": ["scp-plugin"],
    "lumberjack": ["lumberjack"],
    "routes": ["routes"],
    "gpus": ["gpus"],
    "xrootd": ["xrootd"],
    "install": ["install", "uninstall", "check", "knobs"],
    "observe": ["status", "monitor"],
    "why": ["why"],
    "report": ["report"],
    "account": ["usage", "apel", "logs", "trace"],
    "testbed": ["demo", "testbed"],
    "bench": ["bench"],
}
_STDOUT = 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="condor-hooks", description="Supercomputer nodes as HTCondor slots.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = next(iter(sys.argv[1:] if argv is None else argv), "")
    for module in [module for module, names in COMMANDS.items() if command in names] or COMMANDS:
        importlib.import_module(f"{__name__}.{module}").register(commands)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
        print(end="", flush=True)
    except Error as error:
        _log(str(error))
        print(f"condor-hooks: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("condor-hooks: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _reader_has_gone():
            os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)  # or Python would complain at its exit
            return 128 + signal.SIGPIPE
        _log("the daemon failed", error)
        raise
    return 0


def _log(text: str, cause: Exception | None = None) -> None:
    """Also write to a daemon's log, because condor_master discards its stderr."""
    import logging  # At the top, this would take a tenth of the GPU script's time.

    if logging.getLogger().handlers:
        logging.error("ERROR: %s", text, exc_info=cause)


def _reader_has_gone() -> bool:
    """Whether stdout is a pipe that nobody reads, as after `| head`. Any other broken pipe is a bug."""
    output = select.poll()
    output.register(_STDOUT, select.POLLERR)
    return bool(output.poll(0))
