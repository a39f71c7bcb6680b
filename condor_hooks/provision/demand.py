"""The policy demand: pack the idle jobs into the nodes that exist or are coming, and ask for the rest."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from condor_hooks.protocol.messages import Resources, usable
from condor_hooks.provision.records import LiveAllocation
from condor_hooks.provision.settings import NodeType


class SlotKind(NamedTuple):
    """Slots that the same jobs match."""

    node_type: str
    site_name: str


class JobShape(NamedTuple):
    """Idle jobs that are alike to the provisioner."""

    size: Resources
    run_time: float
    kinds: frozenset[SlotKind]
    may_wait: bool = False  # they have been idle for less than MAX_JOB_WAIT


@dataclass(frozen=True)
class Demand:
    jobs: Mapping[JobShape, int]
    unseen: Sequence[str] = ()  # why there may be more
    left_out: Sequence[str] = ()  # the same, where it has been so for too long to wait
    elsewhere: Sequence[str] = ()  # which sites the jobs that are not counted are left to
    services: Mapping[str, str] = field(default_factory=dict)  # what the slots were taken to say of these

    def count(self, kind: SlotKind, longest: float = math.inf) -> int:
        return sum(number for shape, number in self.jobs.items() if kind in shape.kinds and shape.run_time <= longest)


@dataclass
class Bin:
    """The free part of one node."""

    allocation: str  # empty for one that is yet to be submitted
    kind: SlotKind
    free: list[int]
    left: float
    reserved: Resources  # for each free GPU. Only jobs with GPUs can have it

    def room(self, shape: JobShape) -> int:
        """How many such jobs fit."""
        if self.kind not in shape.kinds or shape.run_time > self.left:
            return 0
        room = room_for(shape.size, Resources(*self.free), self.reserved) if self.free[2] else self.free
        return max(0, min(free // need for free, need in zip(room, shape.size) if need))

    def fill(self, shape: JobShape, jobs: int) -> int:
        """Place as many as fit, and return that number."""
        if placed := min(jobs, self.room(shape)):
            self.free = [free - placed * need for free, need in zip(self.free, shape.size)]
        return placed


class Later(Protocol):
    """The room that comes free as jobs end."""

    def take(self, shape: JobShape, jobs: int) -> int: ...

    def add_new(self, node_type: NodeType, lifetime: float) -> None: ...


@dataclass
class Packing:
    needed: set[str] = field(default_factory=set)  # allocations that got a job
    wanted: list[tuple[NodeType, float, JobShape]] = field(default_factory=list)  # each with its lifetime and first job
    unplaced: collections.Counter[str] = field(default_factory=collections.Counter)  # jobs, by node type
    longest: dict[str, float] = field(default_factory=dict)  # by node type, of the jobs in its new allocations

    def note(self, node: Bin, shape: JobShape) -> None:
        if node.allocation:
            self.needed.add(node.allocation)
        else:
            self.longest[node.kind.node_type] = max(shape.run_time, self.longest.get(node.kind.node_type, 0))


def longest_job(lifetime: float) -> float:
    """What a new allocation can be trusted to have left once its slot is up and the negotiator has come round."""
    return usable(lifetime) - min(600, lifetime / 20)


def lifetime_for(run_time: float) -> float:
    """One whose `longest_job` is at least so long."""
    return min(run_time + 660, run_time / 0.85) + 1


def gpu_reserve(node_type: NodeType, slot: Resources) -> Resources:
    """What a slot of this size keeps for each idle GPU."""
    cores = node_type.gpu_reserved_cpus
    return Resources(cores, cores * slot.memory_mb // max(slot.cpus, 1))


def room_for(job: Resources, free: Resources, reserved: Resources) -> Resources:
    """What the slot's START leaves to such a job."""
    idle = 0 if job.gpus else max(free.gpus, 0)
    return Resources._make(have - idle * kept for have, kept in zip(free, reserved))


def is_for_gpu_jobs(node_type: NodeType, node_types: Iterable[NodeType]) -> bool:
    """Whether this type has GPUs, and the site has cheaper nodes for the jobs that need none."""
    return bool(node_type.node_gpus and node_type.gpu_reserved_cpus) and any(
        other.max_allocations and not other.node_gpus
        for other in node_types
        if (other.node_arch, other.site_name) == (node_type.node_arch, node_type.site_name)
    )


def kind_of(live: LiveAllocation) -> SlotKind:
    return SlotKind(live.allocation.node_type, live.allocation.site_name)


def bins(
    active: Iterable[LiveAllocation], node_types: Mapping[str, NodeType], slots: Mapping[str, Resources], now: float
) -> list[Bin]:
    """In the order in which jobs should take them: running nodes, fullest first, and then the longest awaited."""
    running, coming = [], []
    for live in active:
        certain = live.allocation.least_lifetime or live.allocation.lifetime
        left = live.nodes.dies - now if live.nodes.seen else longest_job(certain)
        left = left if live.deadline is None else min(left, live.deadline - now)
        reserved = gpu_reserve(node_types[live.allocation.node_type], slots[live.allocation.node_type])
        # Idle jobs are not counted by user. Those of a pod's only user take its room within MIN_IDLE_TIME.
        for room in () if live.nodes.has_only_user else live.nodes.rooms:
            running.append(Bin(live.name, kind_of(live), [total - used for total, used in zip(*room)], left, reserved))
        # A node that has never been fit for a job is waited for. Another of its type would be no fitter.
        unfit = 0 if live.nodes.worked else live.nodes.alive - len(live.nodes.rooms)
        for _ in range(unfit + (0 if live.overdue else live.allocation.size - live.nodes.seen)):
            coming.append(Bin(live.name, kind_of(live), [*slots[live.allocation.node_type]], left, reserved))
    return [*sorted((node for node in running if node.free[0] > 0), key=lambda node: node.free), *coming]


def new_bins(node_type: NodeType, slot: Resources, lifetime: float) -> list[Bin]:
    kind, reserved = SlotKind(node_type.id, node_type.site_name), gpu_reserve(node_type, slot)
    return [Bin("", kind, [*slot], longest_job(lifetime), reserved) for _ in range(node_type.nodes)]


def pack(
    demand: Demand,
    open_bins: list[Bin],
    node_types: Sequence[NodeType],
    slots: Mapping[str, Resources],
    take: Callable[[NodeType, float], float],
    later: Later,
) -> Packing:
    """First fit, hardest jobs first. New allocations are of the first node type for which `take` gives a lifetime."""
    packing = Packing()
    empty = [(node_type, new_bins(node_type, slots[node_type.id], node_type.lifetime)[0]) for node_type in node_types]
    # The nodes with at least so many free cores. They serve the next shapes too, until a job is placed.
    roomy: list[Bin] = []
    roomy_for, most_memory = -1, 0
    for shape in sorted(demand.jobs, key=_hardness):
        jobs, (cpus, memory, _), run_time = demand.jobs[shape], shape.size, shape.run_time
        if cpus != roomy_for:
            roomy, roomy_for = [node for node in open_bins if node.free[0] >= cpus], cpus
            most_memory = max((node.free[1] for node in roomy), default=0)
        for node in roomy if memory <= most_memory else ():
            # Most of a busy site's nodes fail these tests, which cost a twentieth of `fill`.
            if node.free[1] >= memory and node.left >= run_time and (placed := node.fill(shape, jobs)):
                packing.note(node, shape)
                jobs -= placed
                if not jobs:
                    break
        jobs -= later.take(shape, jobs)
        fitting = [node_type for node_type, node in empty if node.room(shape)]
        for node_type in fitting:
            while jobs and (lifetime := take(node_type, shape.run_time)):
                packing.wanted.append((node_type, lifetime, shape))
                for node in new_bins(node_type, slots[node_type.id], lifetime):
                    jobs -= node.fill(shape, jobs)
                    packing.note(node, shape)
                    open_bins.append(node)
                later.add_new(node_type, lifetime)
                jobs -= later.take(shape, jobs)
        for node_type in fitting:
            packing.unplaced[node_type.id] += jobs
        if jobs < demand.jobs[shape]:
            roomy_for = -1
    return packing


def _hardness(shape: JobShape) -> tuple[object, ...]:
    size = shape.size
    return (
        shape.may_wait,
        -size.gpus,
        len(shape.kinds),
        -size.cpus,
        -size.memory_mb,
        -shape.run_time,
        sorted(shape.kinds),
    )
