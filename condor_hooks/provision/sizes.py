"""Finds out how much each allocation really has, and expects the next one of its node type to have as much."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Mapping, MutableMapping, Sequence

from condor_hooks.provision.budget import price
from condor_hooks.provision.records import Allocation, LiveAllocation, Size, Terms
from condor_hooks.provision.settings import NodeType

log = logging.getLogger(__name__)
_LISTED, _REPORTED = "by the batch system", "by its nodes"


def request_key(node_type: NodeType) -> str:
    """The same for as long as the same nodes are asked for."""
    place = node_type.partition, node_type.clusters, node_type.submit_options
    return f"{node_type.id}.{zlib.crc32(ascii((*place, *node_type.size)).encode()):08x}"


def expected(node_type: NodeType, learnt: Mapping[str, Size] | None) -> Size:
    return (learnt or {}).get(request_key(node_type), node_type.size)


class SizeTracker:
    def __init__(
        self,
        site: str,
        terms: Terms,
        node_types: Mapping[str, NodeType],
        allocations: MutableMapping[str, Allocation],
        learnt: Mapping[str, Size] | None,
    ) -> None:
        self._site, self._terms, self._node_types, self._allocations = site, terms, node_types, allocations
        self._keys = {*map(request_key, node_types.values())}
        self.learnt = {key: size for key, size in (learnt or {}).items() if key in self._keys}

    def planned(self, allocation: Allocation) -> Allocation:
        """A new allocation with its expected size and its price."""
        node_type = self._node_types[allocation.node_type]
        return self.resized(allocation._replace(request=request_key(node_type)), expected(node_type, self.learnt))

    def observe(self, held: Sequence[LiveAllocation]) -> list[LiveAllocation]:
        """The same allocations, oldest first, each with the best figures that there are."""
        real = {live.name: size for live in held if (size := self._real(live))}
        for live in held:
            if live.name in real and live.allocation.request in self._keys:
                self.learnt[str(live.allocation.request)] = real[live.name]
        return [self._update(live, real.get(live.name)) for live in held]

    def _update(self, live: LiveAllocation, real: Size | None) -> LiveAllocation:
        before = live.allocation
        guess = None if before.measured or before.returned else self.learnt.get(before.request or "")
        allocation = self.resized(before, real or guess or self._size_of(before))
        if real is not None:
            allocation = allocation._replace(measured=_LISTED if live.allocated_cores else before.measured or _REPORTED)
        if allocation != before:
            self._allocations[live.name] = allocation
        if real is not None and real.cores != before.cores:
            log.info("%s: allocation %s has %d cores, and not %d", self._site, live.name, real.cores, before.cores)
        return live._replace(allocation=allocation)

    def _real(self, live: LiveAllocation) -> Size | None:
        if live.allocation.returned:  # A listing may be older than that, and the next allocation starts whole.
            return None
        was_listed, known = live.allocation.measured == _LISTED, self._size_of(live.allocation)
        if live.allocated_cores:
            size = Size(live.allocated_cores, live.allocated_nodes or known.nodes, live.allocated_gpus or known.gpus)
            # Slurm lists ever fewer nodes while a job completes.
            return Size._make(map(max, size, known)) if was_listed else size
        if live.nodes.cores and not was_listed:
            nodes = live.allocated_nodes or known.nodes
            return Size(live.nodes.cores * nodes // live.nodes.seen, nodes, known.gpus)
        return None

    def _size_of(self, allocation: Allocation) -> Size:
        node_type, gpus = self._node_types.get(allocation.node_type), allocation.gpus
        if gpus is None:
            gpus = allocation.size * node_type.node_gpus if node_type else 0
        return Size(allocation.cores, allocation.nodes or allocation.size, gpus)

    def resized(self, allocation: Allocation, size: Size) -> Allocation:
        node_type, old = self._node_types.get(allocation.node_type), allocation.price
        if old is not None and (old.unit == self._terms.unit or not self._terms.hours):
            new = price(self._terms._replace(hours=1, unit=old.unit), size, old.factor)
        else:
            new = price(self._terms, size, node_type.charge_factor if node_type else 1.0)
        return allocation._replace(cores=size.cores, nodes=size.nodes, gpus=size.gpus, price=new)
