"""Batch systems, as builders of command lines and parsers of what those print. Nothing here does I/O."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


class State(enum.Enum):
    PENDING = "pending"
    RUNNING = "running"
    ENDED = "ended"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Request:
    name: str  # unique, so that an allocation is found again when its id was never heard
    nodes: int
    seconds: float
    folder: str
    log: str
    options: Sequence[str]
    script: Sequence[str]  # its path and its arguments


@dataclass(frozen=True)
class Listed:
    id: str
    name: str
    state: State
    word: str  # the batch system's own name for the state


class BatchSystem(Protocol):
    def script(self) -> bytes:
        """The batch script, which runs its arguments once on every node."""

    def submit_command(self, request: Request) -> list[str]: ...

    def submitted_id(self, output: str) -> str | None: ...

    def list_command(self) -> list[str]: ...

    def listed(self, output: str) -> list[Listed]: ...

    def cancel_command(self, ids: Sequence[str]) -> list[str]: ...
