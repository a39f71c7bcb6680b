"""The script through which each node of an allocation starts its agent."""

from __future__ import annotations

import shlex
from importlib import resources

from condor_hooks.common import environment
from condor_hooks.common.text import bytes_of

_HEAD, _TAIL = (resources.files("condor_hooks.backends") / "start.sh").read_text().split("@preparation@")


def start_script(setup: str, prologue: str) -> bytes:
    variables = f"#!/bin/sh\nhooks_has_setup={'yes' if setup else ''}\nhooks_prologue={shlex.quote(prologue)}\n"
    head = _HEAD.replace("@bash@", shlex.join(environment.BASH))
    return bytes_of(variables + head + environment.preparation(setup) + _TAIL)
