"""Passes attributes for the job ad on to the starter, which applies its own rules to them."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Mapping

from condor_hooks.common.text import bytes_of
from condor_hooks.protocol.chirp import MAX_ATTRIBUTES, MAX_EXPRESSION, MAX_MESSAGE, OFFLINE, is_allowed, join
from condor_hooks.protocol.messages import Chirp


def relay(config: str, chirps: Mapping[str, Chirp], patterns: list[str]) -> None:
    """As on an ordinary slot, an update that fails does not fail the job."""
    lines = [
        assignment(name, chirp.expression, chirp.delayed)
        for name, chirp in list(chirps.items())[:MAX_ATTRIBUTES]
        if may_set(name, chirp.expression, patterns)
    ]
    if lines:
        send(config, lines)


def may_set(name: str, expression: str, patterns: list[str]) -> bool:
    """The node has checked this too, but an unconfined job can forge what the node sends."""
    return is_allowed(name, patterns) and 0 < len(expression) <= MAX_EXPRESSION and expression.isprintable()


def assignment(name: str, expression: str, delayed: bool = False) -> str:
    return join(["set_job_attr_delayed" if delayed else "set_job_attr", name, expression])


def log_event(text: str) -> str:
    return join(["ulog", text])


def send(config: str, requests: list[str]) -> bool:
    """Returns whether all have succeeded. Each must be one that is answered with a single line."""
    lines = b"".join(bytes_of(request) + b"\n" for request in requests)
    answers = ask(config, lines, timeout=20).split()
    return len(answers) == len(requests) and all(map(bytes.isdigit, answers))


def ask(config: str, requests: bytes, timeout: float = 300) -> bytes:
    """All that the starter answers, on a connection of its own."""
    with contextlib.suppress(OSError, ValueError):
        with open(config) as source:
            host, port, cookie = source.read().split()
        with socket.create_connection((host, int(port)), timeout) as starter, starter.makefile("rb") as answers:
            starter.sendall(f"cookie {cookie}\n".encode())
            if answers.readline() == b"0\n":
                starter.sendall(requests)
                starter.shutdown(socket.SHUT_WR)
                return answers.read(MAX_MESSAGE + 1) or OFFLINE
    return OFFLINE
