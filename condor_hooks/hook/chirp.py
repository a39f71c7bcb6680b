"""Passes attributes for the job ad on to the starter, which applies its own rules to them."""

from __future__ import annotations

import contextlib
import re
import socket
from collections.abc import Mapping

from condor_hooks.protocol.chirp import MAX_ATTRIBUTES, MAX_EXPRESSION, is_allowed
from condor_hooks.protocol.messages import Chirp


def relay(config: str, chirps: Mapping[str, Chirp], patterns: list[str]) -> None:
    """As on an ordinary slot, an update that fails does not fail the job."""
    lines = [
        assignment(name, chirp.expression, chirp.delayed)
        for name, chirp in list(chirps.items())[:MAX_ATTRIBUTES]
        # The node has checked this too, but an unconfined job can forge its report.
        if is_allowed(name, patterns) and 0 < len(chirp.expression) <= MAX_EXPRESSION and chirp.expression.isprintable()
    ]
    if lines:
        send(config, lines)


def assignment(name: str, expression: str, delayed: bool = False) -> str:
    return f"set_job_attr{'_delayed' if delayed else ''} {name} {_escaped(expression)}"


def log_event(text: str) -> str:
    return f"ulog {_escaped(text)}"


def _escaped(text: str) -> str:
    return re.sub(r"([\\ ])", r"\\\1", text)


def send(config: str, requests: list[str]) -> bool:
    """Returns whether all have succeeded."""
    with contextlib.suppress(OSError, ValueError):
        with open(config) as source:
            host, port, cookie = source.read().split()
        with socket.create_connection((host, int(port)), timeout=20) as starter, starter.makefile("rb") as answers:
            results = []
            for line in (f"cookie {cookie}", *requests):
                starter.sendall(line.encode() + b"\n")
                results.append(int(answers.readline()))
            return min(results) >= 0
    return False
