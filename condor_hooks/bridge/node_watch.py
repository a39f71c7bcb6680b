"""Notices allocated nodes that take no jobs, and starters that keep dying.

A node that reports and calls itself ready proves nothing, so the pool is asked too. That happens only while a node
is empty, and only for the status: no decision rests on it.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from condor_hooks.common.errors import Error
from condor_hooks.condor.pool import Pool
from condor_hooks.config.settings import Site
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Resources
from condor_hooks.protocol.starter_deaths import StarterDeaths
from condor_hooks.provision.demand import Bin, Demand, SlotKind, gpu_reserve
from condor_hooks.provision.loop import Queues
from condor_hooks.provision.records import Allocation
from condor_hooks.provision.settings import VACUUM

_MAX_PROBLEMS = 5
_UNLISTED = "the collector has no slot for the node: see CondorHooksSlotsLog and the startd's log"
_UNMATCHED = "the slot stays empty, though idle jobs match: run `condor-hooks why JOB`, and check the negotiator"


class WatchedNode(NamedTuple):
    id: NodeId
    allocation: Allocation
    size: Resources
    left: float  # the seconds for which a job could run
    is_empty: bool
    is_excused: bool  # it drains or tests itself, or another alarm says why it takes no jobs
    problem: str  # why it takes no jobs
    starter_problem: str | None  # None if its startd is on the bridge

    @property
    def kind(self) -> SlotKind:
        return SlotKind(self.allocation.node_type, self.allocation.site_name)


class NodeWatch:
    def __init__(self, site: Site, pool: Pool, queues: Queues, logs: Path) -> None:
        """`logs` has a folder for each split slot."""
        self._site, self._pool, self._queues, self._logs = site, pool, queues, logs
        # With the usual heartbeat, that is two of the negotiator's usual cycles.
        self._patience = max(30.0, 6 * site.heartbeat_interval)
        self._deaths: dict[NodeId, StarterDeaths] = {}
        self._empty_since: dict[NodeId, float] = {}
        self._unused_since: dict[NodeId, float] = {}
        self._pool_says: dict[NodeId, str] = {}
        self._asked = float("-inf")
        self._demand: Demand | None = None
        self.unused: dict[str, int] = {}  # how many nodes have taken no jobs for too long, by reason
        self.starter_problems: dict[str, str] = {}  # by host

    def update(self, nodes: Sequence[WatchedNode], now: float, time_of_day: float) -> None:
        self._follow_starters(nodes, now)
        open_nodes = [node for node in nodes if not node.is_excused]
        empty = [node for node in open_nodes if node.is_empty and not node.problem]
        self._empty_since = {node.id: self._empty_since.get(node.id, now) for node in empty}
        suspects = [node for node in empty if now - self._empty_since[node.id] >= self._patience / 3]
        if suspects and now - self._asked >= self._patience / 3:
            self._asked, self._pool_says = now, self._ask_pool(suspects, time_of_day)
        self._pool_says = {node.id: self._pool_says.get(node.id, "") for node in suspects}
        reasons = {node.id: why for node in open_nodes if (why := node.problem or self._pool_says.get(node.id))}
        self._unused_since = {node: self._unused_since.get(node, now) for node in reasons}
        lasting = (why for node, why in reasons.items() if now - self._unused_since[node] >= self._patience)
        self.unused = dict(collections.Counter(lasting).most_common(_MAX_PROBLEMS))

    def _follow_starters(self, nodes: Sequence[WatchedNode], now: float) -> None:
        split = [node.id for node in nodes if node.starter_problem is None]
        self._deaths = {node: self._deaths.get(node) or StarterDeaths(str(self._logs / str(node))) for node in split}
        problems = {node.id.host: node.starter_problem or "" for node in nodes}
        problems.update({node.host: deaths.problem(now) for node, deaths in self._deaths.items()})
        self.starter_problems = {host: problem for host, problem in sorted(problems.items()) if problem}

    def _ask_pool(self, nodes: Sequence[WatchedNode], time_of_day: float) -> dict[NodeId, str]:
        """The policy vacuum is for pools that cannot be read, so there it is no problem if this one cannot."""
        asking = [node for node in nodes if self._site.node_type(node.kind.node_type).policy != VACUUM]
        try:
            ours = f'PartitionableSlot && CondorHooksSite == "{self._site.id}"'
            listed = {NodeId(*row) for row in self._pool.slot_values(ours, "CondorHooksAllocation", "CondorHooksNode")}
        except Error as error:
            return {node.id: f"the slot is empty, and the collector cannot be read: {error}" for node in asking}
        if running := {node.id.allocation: node.allocation for node in asking if node.id in listed}:
            with contextlib.suppress(Error):
                self._demand = self._queues.look(time_of_day, {node.kind for node in asking}, running) or self._demand
        says = {node.id: _UNMATCHED for node in asking if self._has_work(node)}
        return says | {node.id: _UNLISTED for node in nodes if node.id not in listed}

    def _has_work(self, node: WatchedNode) -> bool:
        reserved = gpu_reserve(self._site.node_type(node.kind.node_type), node.size)
        room = Bin(node.id.allocation, node.kind, [*node.size], node.left, reserved)
        return self._demand is not None and any(room.fill(shape, 1) for shape in self._demand.jobs)
