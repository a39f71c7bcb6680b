"""This host's HTCondor configuration.

It is read with the host's own condor_config_val and not with the Python bindings: those may be
of another version, with other defaults, and cannot tell a default from what the site has set.
"""

from __future__ import annotations

import re

from condor_hooks.common.errors import Error
from condor_hooks.common.text import text_of
from condor_hooks.condor import tools
from condor_hooks.condor.tools import encoding_problem as encoding_problem

_ENTRY = re.compile(r"^([\w.]+) (?:= ?(.*)$|@=(\w+)\n((?s:.*?))^@\3$)", re.MULTILINE)


def read() -> dict[str, str]:
    """Every knob, expanded, under its name in upper case."""
    return parse(_config_val("-dump", "-expand"))


def customised() -> set[str]:
    """The names of the knobs that differ from HTCondor's defaults."""
    return set(parse(_config_val("-summary")))


def sources() -> list[str]:
    """The files and commands of the configuration, in the order in which HTCondor reads them."""
    return re.findall(r"^\t(.+)", _config_val("-config"), re.MULTILINE)


def parse(dump: str) -> dict[str, str]:
    return {
        name.upper(): "\n".join(line.strip() for line in (value or block).strip().splitlines())
        for name, value, _, block in _ENTRY.findall(dump)
    }


def _config_val(*options: str) -> str:
    done = tools.run(["condor_config_val", *options], {})
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())
        raise Error(f"HTCondor cannot read its configuration: {reason}")
    return text_of(done.stdout)
