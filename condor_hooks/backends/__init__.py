"""Where allocations come from.

A batch system is one file with its command lines and parsers, behind `batch.BatchBackend`. Any other source of
nodes implements `Backend` itself. Either gets its name in `registry.py`.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from condor_hooks.data.rendezvous import Rendezvous


class BatchState(str, enum.Enum):
    PENDING = "pending"
    RUNNING = "running"
    ENDED = "ended"
    UNKNOWN = "unknown"
    ABSENT = "absent"  # from the listing


@dataclass(frozen=True)
class AllocationRequest:
    nodes: int
    seconds: float
    cpus: int = 1  # on each node
    gpus: int = 0
    partition: str = ""
    cluster: str = ""
    options: Sequence[str] = ()
    python: str = "python3"  # which runs the agent
    launcher: str = ""  # the site's own way to start a command on each node
    setup: str = ""  # Bash lines that prepare the environment of the launcher and the agent
    prologue: str = ""  # where Python is sought last


@dataclass(frozen=True)
class BatchId:
    id: str
    cluster: str = ""


@dataclass(frozen=True)
class ListedJob:
    batch_id: BatchId
    name: str
    state: BatchState
    word: str  # the batch system's own name for the state


class Backend(Protocol):
    """Allocations are known by the names that the bridge gives them, so one is found even if its id never arrived.

    A call raises LinkDown if nothing is known of its effect, and another Error if it has failed.
    """

    @property
    def rendezvous(self) -> Rendezvous:
        """Where the bridge leaves orders for this back end's nodes, and finds their reports."""

    def prepare(self) -> None:
        """Make, or repair, what nodes need in order to report."""

    def leftovers(self, known: Collection[str]) -> Collection[str]:
        """The other allocations of which there is still something to `remove`."""

    def submit(self, name: str, request: AllocationRequest, files: Mapping[str, bytes]) -> BatchId:
        """Ask for nodes, each of which gets these files and runs the agent that is among them."""

    def list(self, clusters: Collection[str]) -> Mapping[str, ListedJob]:
        """This bridge's allocations, by name. The cluster "" is the default one."""

    def describe(self, name: str) -> str:
        """A sentence on what became of an allocation whose nodes never reported."""

    def withdraw(self, name: str) -> None:
        """See to it that a node which starts from now on leaves at once."""

    def cancel(self, batch_id: BatchId) -> None: ...

    def remove(self, name: str) -> bool:
        """Remove what an ended allocation has left. Returns False if that should be tried again."""
