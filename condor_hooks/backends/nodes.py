"""Reasoning about a batch system's nodes that does not depend on which system it is."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Set
from typing import NamedTuple

from condor_hooks.backends import AllocationRequest, Downtime, NodeGroup

YEAR = 365 * 86400  # the length of a downtime whose end nobody knows


class Reservation(NamedTuple):
    time: Downtime
    hosts: Set[str]


def grouped(nodes: Iterable[NodeGroup]) -> list[NodeGroup]:
    return [dataclasses.replace(node, count=count) for node, count in collections.Counter(nodes).most_common()]


def fitting(nodes: Mapping[str, NodeGroup], request: AllocationRequest) -> list[str]:
    """A demand that no node meets is left aside, so that whoever made it can be told what the nodes have."""
    names = [name for name, node in nodes.items() if node.gpus >= request.gpus] or [*nodes]
    return [name for name in names if nodes[name].memory_mb >= request.memory_mb] or names


def blocking(reservations: Collection[Reservation], hosts: Set[str], needed: int) -> list[Downtime]:
    """The times in which reservations, alone or together, leave too few of these hosts."""
    relevant = [reservation for reservation in reservations if reservation.hosts & hosts]
    edges = sorted({edge for time, _ in relevant for edge in (time.start, time.end)})
    downtimes: list[Downtime] = []
    for start, end in zip(edges, edges[1:]):
        active = [reservation for reservation in relevant if reservation.time.start <= start < reservation.time.end]
        if not active or len({*hosts}.difference(*(taken for _, taken in active))) >= needed:
            continue
        if downtimes and downtimes[-1].end == start:
            downtimes[-1] = dataclasses.replace(downtimes[-1], end=end)
        else:
            downtimes.append(Downtime(max(active, key=lambda other: len(other.hosts & hosts)).time.name, start, end))
    return downtimes
