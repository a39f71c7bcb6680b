"""Gives the empty nodes of an allocation back while its other nodes work.

An idle node is first closed to jobs, and leaves by itself. Only a node that has left is given back, so none has a job.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping

from condor_hooks.backends import Backend, BatchId, BatchState, Holding, Resizer
from condor_hooks.common.errors import Error
from condor_hooks.provision.budget import Budget, part_name
from condor_hooks.provision.records import SHRINK, Allocation, Decision, LiveAllocation, Size
from condor_hooks.provision.settings import DEMAND, VACUUM, NodeType
from condor_hooks.provision.sizes import SizeTracker
from condor_hooks.ssh import LinkDown

log = logging.getLogger(__name__)
_REFUSAL_PAUSE = 3600  # A node that is closed and cannot be given back is paid for in vain.


def idle_hosts(live: LiveAllocation, node_type: NodeType) -> set[str]:
    """Those that the policy would release if each were an allocation. One without any job goes whole."""
    if node_type.policy not in (DEMAND, VACUUM) or node_type.allocations or not live.nodes.busy:
        return set()
    return {host for host, seconds in (live.nodes.idle_hosts or {}).items() if seconds >= node_type.idle_timeout}


class Shrinker:
    def __init__(
        self,
        site: str,
        node_types: Mapping[str, NodeType],
        backend: Backend,
        allocations: MutableMapping[str, Allocation],
        budget: Budget,
        sizes: SizeTracker,
        record: Callable[[Decision], None],
        clock: Callable[[], float],
    ) -> None:
        self._site, self._node_types, self._backend, self._allocations = site, node_types, backend, allocations
        self._budget, self._sizes, self._record, self._clock = budget, sizes, record, clock
        self._holdings: dict[str, Holding] = {}
        self._refusals: dict[str, tuple[float, str]] = {}  # by node type, the last one's time and words

    def note(self, node_type: str) -> str:
        """Why no node is given back."""
        when, words = self._refusals.get(node_type, (0.0, ""))
        return f"it cannot SHRINK: {words}" if words and abs(self._clock() - when) < _REFUSAL_PAUSE else ""

    def tend(self, held: Collection[LiveAllocation]) -> None:
        self._holdings = {live.name: self._holdings[live.name] for live in held if live.name in self._holdings}
        for live in held:
            node_type = self._node_types.get(live.allocation.node_type)
            if node_type is None or not node_type.shrink or not self._may_shrink(live) or self.note(node_type.id):
                continue
            try:
                if (resizer := self._backend.resizer) is not None:
                    self._tend(resizer, live, idle_hosts(live, node_type), {*(live.nodes.gone_hosts or ())})
            except LinkDown:
                raise
            except Error as error:
                self._refusals[node_type.id] = self._clock(), str(error)
                log.warning("%s: allocation %s cannot give nodes back: %s", self._site, live.name, error)

    def _may_shrink(self, live: LiveAllocation) -> bool:
        allocation = self._allocations.get(live.name)
        if allocation is None or allocation.ended or allocation.workload.exports:
            return False
        return live.state == BatchState.RUNNING and not live.suspended and live.nodes.alive > 0

    def _tend(self, resizer: Resizer, live: LiveAllocation, idle: set[str], gone: set[str]) -> None:
        name, known = live.name, self._holdings.get(live.name)
        idle -= {*(live.allocation.closed_hosts or ())}
        if not (_spare(known, idle | gone) if known else idle | gone):
            return
        if (holding := self._look(resizer, name)) is None:
            return
        if closing := _spare(holding, idle):
            allocation, hosts = self._allocations[name], [*map(_short, closing)]
            self._allocations[name] = allocation._replace(closed_hosts=[*(allocation.closed_hosts or ()), *hosts])
            log.info("%s: allocation %s closes its idle nodes %s", self._site, name, ", ".join(hosts))
        if leaving := _spare(holding, gone):
            resizer.keep(_batch_id(live.allocation), [host for host in holding.hosts if host not in leaving])
            if _spare(self._look(resizer, name), gone):
                raise Error(f"the batch system accepts a shorter list of nodes, but keeps {', '.join(leaving)}")

    def _look(self, resizer: Resizer, name: str) -> Holding | None:
        """What the batch system says now. Nodes that it no longer lists are charged, whoever has removed them."""
        allocation = self._allocations[name]
        if (holding := resizer.holding(_batch_id(allocation))) is None:
            return None
        nodes, had = len(holding.hosts), allocation.nodes or allocation.size
        if nodes < had:
            cores, gpus = min(holding.cores, allocation.cores), allocation.gpus or 0
            kept = Size(cores, nodes, gpus * nodes // had)
            given = Size(allocation.cores - cores, had - nodes, gpus - kept.gpus)
            # The charge comes first, and its name makes it count once if a crash has this repeated.
            charge = self._sizes.resized(allocation, given).charge(allocation.started, self._clock())
            self._budget.add(part_name(name, had), charge)
            returned = (allocation.returned or 0) + given.nodes
            self._allocations[name] = self._sizes.resized(allocation, kept)._replace(returned=returned)
            reason = f"it gives back {given.nodes} of its {had} nodes, and keeps {cores} cores"
            self._record(Decision(SHRINK, allocation.node_type, name, reason))
        self._holdings[name] = holding
        return holding


def _spare(holding: Holding | None, hosts: Iterable[str]) -> list[str]:
    """Those of these that the batch system could take, by its own names."""
    wanted = {*hosts}
    return [host for host in holding.hosts if host != holding.head and _short(host) in wanted] if holding else []


def _short(host: str) -> str:
    return host.partition(".")[0]


def _batch_id(allocation: Allocation) -> BatchId:
    return BatchId(allocation.batch_id, allocation.cluster)
