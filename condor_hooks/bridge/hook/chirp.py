"""Passes the attributes that a job has chirped on to the starter, which applies its own rules to them."""

from __future__ import annotations

import contextlib
import re
import socket
from collections.abc import Mapping

from condor_hooks.node.chirp import MAX_ATTRIBUTES, MAX_EXPRESSION, allowed
from condor_hooks.rendezvous.messages import Chirp


def relay(config: str, chirps: Mapping[str, Chirp], patterns: list[str]) -> None:
    """As on an ordinary slot, an update that fails does not fail the job."""
    lines = [
        f"set_job_attr{'_delayed' if chirp.delayed else ''} {name} {_escaped(chirp.expression)}"
        for name, chirp in list(chirps.items())[:MAX_ATTRIBUTES]
        # The node has checked this too, but any job there can forge its report.
        if allowed(name, patterns) and 0 < len(chirp.expression) <= MAX_EXPRESSION and chirp.expression.isprintable()
    ]
    if not lines:
        return
    with contextlib.suppress(OSError, ValueError):
        with open(config) as source:
            host, port, cookie = source.read().split()
        with socket.create_connection((host, int(port)), timeout=20) as starter, starter.makefile("rb") as answers:
            for line in (f"cookie {cookie}", *lines):
                starter.sendall(line.encode() + b"\n")
                answers.readline()


def _escaped(text: str) -> str:
    return re.sub(r"([\\ ])", r"\\\1", text)
