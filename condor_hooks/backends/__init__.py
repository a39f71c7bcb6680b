"""Where allocations come from.

A batch system is one file with its command lines and parsers, behind `batch.BatchBackend`. Any other source of
nodes implements `Backend` itself. A batch system gets its name in `registry.py`.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

NO_LOG = "It wrote no log"
NOT_SHOWN = "not shown"  # the word for a job that the batch system neither shows nor denies


class BatchState(str, enum.Enum):
    PENDING = "pending"
    RUNNING = "running"  # or suspended
    ENDED = "ended"
    UNKNOWN = "unknown"
    ABSENT = "absent"  # the batch system does not know it


@dataclass(frozen=True)
class PodRequest:
    image: str
    arch: str
    template: str = ""  # a file on the bridge
    selector: Sequence[tuple[str, str]] = ()
    tolerations: Sequence[tuple[str, str, str]] = ()  # each with its key, value and effect
    gpu_resource: str = ""
    disk_mb: int = 0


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
    memory_mb: int = 0  # on each node. If 0, the batch system's default.
    pod: PodRequest | None = None
    least_seconds: float = 0.0  # to which the batch system may cut `seconds`, if it then starts sooner


@dataclass(frozen=True)
class BatchId:
    id: str
    cluster: str = ""


@dataclass(frozen=True)
class ListedJob:
    """A figure that the batch system does not give is 0."""

    batch_id: BatchId
    name: str
    state: BatchState
    word: str  # the batch system's own name for the state
    reason: str = ""  # why it waits, in the batch system's words
    expected_start: float = 0.0  # of one that waits
    # What it really holds, on all its nodes together, once it has started:
    nodes: int = 0
    cores: int = 0
    gpus: int = 0
    suspended: bool = False
    ending: bool = False  # the batch system is clearing up after it
    ran: bool | None = None  # whether one that has ended was ever started
    cancelled: bool = False  # it was ended from outside, as by an operator or by preemption
    hidden: bool = False  # the listing lacks it, and it had to be asked for by its id


@dataclass(frozen=True)
class NodeGroup:
    """Nodes that are alike."""

    count: int
    cpus: int  # as the batch system counts them, which may be hardware threads
    memory_mb: int  # 0 if unknown
    gpus: int
    threads_per_core: int = 1


@dataclass(frozen=True)
class Partition:
    """What a request could get. A limit that is not set, or not known, is 0."""

    name: str
    groups: Sequence[NodeGroup]  # the most numerous first. It is empty if there is no such partition or node.
    max_seconds: float = 0.0
    default_memory_mb: int = 0  # of a node, for a request that names no memory


@dataclass(frozen=True)
class Downtime:
    """A time into which an allocation must not reach, or it will wait until the end."""

    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Holding:
    """What a running allocation has."""

    hosts: Sequence[str]
    head: str  # the one of them that cannot be given back
    cores: int


class Resizer(Protocol):
    def holding(self, batch_id: BatchId) -> Holding | None:
        """None if the allocation does not run."""

    def keep(self, batch_id: BatchId, hosts: Sequence[str]) -> None:
        """Give all its other nodes back."""


class Mailbox(Protocol):
    """The part of a Storage that orders and reports need. Paths are those of a rendezvous directory."""

    def list(self, folder: str, limit: int) -> dict[str, int]: ...

    def read_files(self, sizes: Mapping[str, int]) -> dict[str, bytes]: ...

    def write_files(self, files: Mapping[str, bytes]) -> dict[str, OSError]: ...

    def remove(self, paths: Sequence[str]) -> None: ...

    def close(self) -> None: ...


class Backend(Protocol):
    """Allocations are known by the names that the bridge gives them, so one is found even if its id never arrived.

    A call raises LinkDown if nothing is known of its effect, and another Error if it has failed.
    """

    @property
    def mailbox(self) -> Mailbox:
        """Where the bridge leaves orders for this back end's nodes, and finds their reports."""

    @property
    def resizer(self) -> Resizer | None:
        """None if an allocation can only end whole."""

    def prepare(self) -> None:
        """Make, or repair, what nodes need in order to report."""

    def leftovers(self, known: Collection[str]) -> Collection[str]:
        """The other allocations of which there is still something to `remove`."""

    def submit(self, name: str, request: AllocationRequest, files: Mapping[str, bytes]) -> BatchId:
        """Ask for nodes, each of which gets these files and runs the agent that is among them."""

    def list(self, clusters: Collection[str], known: Mapping[str, BatchId]) -> Mapping[str, ListedJob]:
        """This bridge's allocations, by name. The cluster "" is the default one.

        One that is `known` is left out only if the batch system, asked for its id, denies having it.
        """

    def partition(self, request: AllocationRequest) -> Partition | None:
        """The nodes that this request could get, or None if that cannot be found out."""

    def downtimes(self, request: AllocationRequest) -> Sequence[Downtime] | None:
        """What would keep this request from running, now or later, in order. None if that cannot be found out."""

    def purged(self, names: Sequence[str]) -> Collection[str]:
        """Those of these waiting allocations whose files are gone, so that no node of theirs could start."""

    def describe(self, name: str) -> str:
        """A sentence on what became of an allocation whose nodes never reported, which may be NO_LOG."""

    def withdraw(self, name: str) -> None:
        """See to it that a node which starts from now on leaves at once."""

    def cancel(self, name: str, batch_id: BatchId) -> bool:
        """Returns whether the batch system now says that the allocation has ended."""

    def remove(self, name: str) -> bool:
        """Remove what an ended allocation has left. Returns False if that should be tried again."""
