"""Batch systems: their command lines, and parsers of what those print. The caller runs the commands.

A command is plain words, for keys that may run nothing else. A parser seeks its own marks, since a
login shell or a site's wrapper may print anything around them.
"""

from __future__ import annotations

import enum
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Protocol


class State(str, enum.Enum):
    PENDING = "pending"
    RUNNING = "running"
    ENDED = "ended"
    UNKNOWN = "unknown"
    ABSENT = "absent"  # from the listing


@dataclass(frozen=True)
class Request:
    name: str  # unique, so that an allocation is found again when its id was never heard
    nodes: int
    seconds: float
    folder: str
    script: str
    log: str
    cpus: int = 1  # on each node
    gpus: int = 0
    partition: str = ""
    cluster: str = ""
    options: Sequence[str] = ()


@dataclass(frozen=True)
class BatchId:
    id: str
    cluster: str = ""


@dataclass(frozen=True)
class Listed:
    batch_id: BatchId
    name: str
    state: State
    word: str  # the batch system's own name for the state


class Ask(Protocol):
    def __call__(self, *argv: str, also: Collection[int] = ()) -> str:
        """Run a command and return its output. Raises an Error unless it exits with 0, or one of `also`."""


class BatchSystem(Protocol):
    launcher: str  # the file with the shell lines that run "$@" once on every node

    def submit_commands(self, request: Request) -> list[list[str]]: ...

    def submitted_id(self, output: str) -> BatchId | None:
        """From the last command's output. None where that would be a guess."""

    def listing(self, ask: Ask, clusters: Collection[str]) -> list[Listed]:
        """The account's jobs. The cluster "" is the login host's own."""

    def cancel_command(self, batch_id: BatchId) -> list[str]: ...


def script(system: BatchSystem, request: Request, command: Sequence[str], launcher: str = "") -> bytes:
    """The batch script. It takes no arguments, since not every system can pass them."""
    launch = f'exec {launcher} "$@"\n' if launcher else (resources.files(__name__) / system.launcher).read_text()
    head = f"#!/bin/sh\nNODES={request.nodes}\nLOG={shlex.quote(request.log)}\nset -- {shlex.join(command)}\n"
    return (head + launch).encode("utf-8", "surrogateescape")


def states(words: Mapping[State, str]) -> dict[str, State]:
    return {word: state for state, some in words.items() for word in some.split()}


def the_only(found: Collection[BatchId]) -> BatchId | None:
    return next(iter(found)) if len({*found}) == 1 else None
