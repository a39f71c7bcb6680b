"""How many allocations each policy wants, and which it lets go. Nothing here does I/O or reads a clock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from condor_hooks.provision import batches, downtime, requested, vacuum
from condor_hooks.provision import demand as packer
from condor_hooks.provision.allowance import Allowance
from condor_hooks.provision.demand import Demand, SlotKind
from condor_hooks.provision.plan import Plan
from condor_hooks.provision.records import DRAIN, LiveAllocation, Situation
from condor_hooks.provision.settings import DEMAND, FIXED, REQUEST, VACUUM, NodeType
from condor_hooks.provision.turnover import Turnover


def worth(live: LiveAllocation) -> tuple[bool, bool]:
    return not live.nodes.busy, not live.nodes.alive


def follow(
    plan: Plan,
    allowance: Allowance,
    node_types: Mapping[str, NodeType],
    situation: Situation,
    held: Sequence[LiveAllocation],
    active: Sequence[LiveAllocation],
    demand: Demand | None,
) -> None:
    """`held` are the allocations that go on, and `active` those of them that nothing else makes drain."""
    kept: list[LiveAllocation] = []
    new: list[packer.Bin] = []
    for node_type in node_types.values():
        own = sorted((live for live in active if live.allocation.node_type == node_type.id), key=worth)
        if node_type.workload.exports:
            batches.follow(plan, allowance, node_type, own, demand)
            continue
        if node_type.policy == REQUEST:
            following, lifetimes = _follow_requests(plan, allowance, node_type, situation, own)
            kept += following
            new += [
                node for time in lifetimes for node in packer.new_bins(node_type, situation.slots[node_type.id], time)
            ]
            continue
        own = own[: node_type.allocations] + _release(plan, node_type, own[node_type.allocations :], demand)
        kept += own
        reason = f"ALLOCATIONS is {node_type.allocations}"
        lifetimes = _submit(plan, allowance, node_type, node_type.allocations - len(own), reason)
        for lifetime in lifetimes:
            new += packer.new_bins(node_type, situation.slots[node_type.id], lifetime)
        if node_type.policy == VACUUM:
            only_gpus = packer.is_for_gpu_jobs(node_type, node_types.values())
            _follow_use(plan, allowance, node_type, situation, held, own, len(lifetimes), only_gpus)
        elif node_type.policy == FIXED:
            plan.notes[node_type.id] = allowance.refusals.get(node_type.id, reason)
    if demand is not None:
        names = {live.name for live in kept}
        _follow_demand(
            plan, allowance, node_types, situation, [live for live in held if live.name in names], new, demand
        )


def _release(
    plan: Plan, node_type: NodeType, held: Sequence[LiveAllocation], demand: Demand | None
) -> list[LiveAllocation]:
    """Of the allocations beyond ALLOCATIONS, drain the empty ones, and return the rest."""
    kept = []
    for live in held:
        if node_type.policy == FIXED:
            plan.add(DRAIN, live, f"ALLOCATIONS is {node_type.allocations}")
        # Whether it was futile shows only in a cycle that has read the queues.
        elif (
            live.nodes.alive
            and not live.nodes.busy
            and live.nodes.idle_for >= node_type.idle_timeout
            and (live.nodes.worked or demand is not None or node_type.policy != DEMAND)
        ):
            plan.add(DRAIN, live, f"it has had no job for {live.nodes.idle_for:.0f} s")
            plan.expired.add(node_type.id)
            plan.note_futility(live, demand)
        else:
            kept.append(live)
    return kept


def _submit(plan: Plan, allowance: Allowance, node_type: NodeType, count: int, reason: str) -> list[float]:
    lifetimes: list[float] = []
    while len(lifetimes) < count and (lifetime := allowance.take(node_type)):
        plan.submit(node_type, lifetime, reason)
        lifetimes.append(lifetime)
    return lifetimes


def _follow_requests(
    plan: Plan, allowance: Allowance, node_type: NodeType, situation: Situation, own: Sequence[LiveAllocation]
) -> tuple[list[LiveAllocation], list[float]]:
    """Returns the allocations that go on, and the lifetimes of the new ones."""
    asked = requested.wanted(situation.requests or (), node_type.id)
    floor = max(node_type.allocations, asked.held)
    further = _release(plan, node_type, own[floor:], None)
    for live in requested.excess(further, asked):
        plan.add(DRAIN, live, asked.reason)
        further.remove(live)
    reason = f"ALLOCATIONS is {floor}" if floor > asked.held else asked.reason
    lifetimes = _submit(plan, allowance, node_type, floor - len(own), reason)
    lifetimes += _submit(plan, allowance, node_type, requested.lacking(further, asked), asked.reason)
    plan.notes[node_type.id] = ", but ".join(filter(None, (asked.reason, allowance.refusals.get(node_type.id))))
    return [*own[:floor], *further], lifetimes


def _follow_use(
    plan: Plan,
    allowance: Allowance,
    node_type: NodeType,
    situation: Situation,
    held: Sequence[LiveAllocation],
    active: Sequence[LiveAllocation],
    submitted: int,
    only_gpus: bool,
) -> None:
    names = {live.name for live in active}
    retiring = sum(
        live.allocation.node_type == node_type.id and live.name not in names and live.nodes.busy for live in held
    )
    expired = situation.now if node_type.id in plan.expired else situation.expired.get(node_type.id, float("-inf"))
    count, reason = vacuum.awaited(node_type, active, retiring, situation.now - expired, only_gpus)
    if node_type.id in plan.expired and not count:
        for live in (live for live in active[node_type.allocations :] if not live.nodes.seen):
            plan.add(DRAIN, live, "another allocation has found no work")
    waiting = submitted + sum(not live.nodes.seen for live in active)
    _submit(plan, allowance, node_type, count - waiting, reason)
    enough = f"{max(count, waiting)} wait in the batch queue" if count else reason
    plan.notes[node_type.id] = allowance.refusals.get(node_type.id, enough)


def _follow_demand(
    plan: Plan,
    allowance: Allowance,
    node_types: Mapping[str, NodeType],
    situation: Situation,
    active: Sequence[LiveAllocation],
    new: Sequence[packer.Bin],
    demand: Demand,
) -> None:
    followers = [
        node_type for node_type in node_types.values() if node_type.policy == DEMAND and not node_type.workload.exports
    ]
    bins = [*packer.bins(active, node_types, situation.slots, situation.now), *new]
    later = Turnover(allowance.max_job_wait, node_types, situation, active)
    packing = packer.pack(demand, bins, followers, situation.slots, allowance.take, later)
    plan.unplaced = {kind.id: 0 if allowance.is_only_paced(kind) else packing.unplaced[kind.id] for kind in followers}
    idle = {node_type.id: demand.count(SlotKind(node_type.id, node_type.site_name)) for node_type in followers}
    plan.longest_jobs = packing.longest
    for node_type, lifetime, shape in packing.wanted:
        size = "Cpus {}, Memory {}".format(*shape.size) + (f", GPUs {shape.size.gpus}" if shape.size.gpus else "")
        plan.submit(node_type, lifetime, f"{_matching(idle[node_type.id])}, and no node has room for {size}")

    plan.spare = set() if demand.unseen else {live.name for live in active if not _uses_gpus(live)} - packing.needed
    for node_type in followers:
        own = sorted((live for live in active if live.allocation.node_type == node_type.id), key=worth)
        for_gpu_jobs = packer.is_for_gpu_jobs(node_type, node_types.values())
        for live in own[node_type.allocations :]:
            if live.name not in plan.spare or live.spare_for < node_type.idle_timeout:
                continue
            if not live.nodes.worked and not live.nodes.busy:
                plan.add(DRAIN, live, f"no idle job has needed it for {live.spare_for:.0f} s")
                plan.note_futility(live, demand)
            elif for_gpu_jobs and live.nodes.busy and not idle[node_type.id]:
                plan.add(DRAIN, live, f"no job has needed its GPUs for {live.spare_for:.0f} s")
        note = _matching(idle[node_type.id])
        if packing.unplaced[node_type.id]:
            note += f", and there is no room for {packing.unplaced[node_type.id]}: {allowance.refusals[node_type.id]}"
        gap = (situation.gaps or {}).get(node_type.id)
        if gap and (too_long := _too_long(demand, node_type)):
            note += f", and {too_long} would not end in time"
            plan.refusals.setdefault(node_type.id, downtime.note(gap))
        elif idle[node_type.id] and not packing.unplaced[node_type.id]:
            note += ", and the nodes that run or are awaited have room"
            note += f", for {later.taken[node_type.id]} only within MAX_JOB_WAIT" if later.taken[node_type.id] else ""
        plan.notes[node_type.id] = "; ".join([note, *demand.elsewhere, *demand.unseen, *demand.left_out])


def _too_long(demand: Demand, node_type: NodeType) -> int:
    """The idle jobs that would outlast a new allocation."""
    kind = SlotKind(node_type.id, node_type.site_name)
    return demand.count(kind) - demand.count(kind, longest=packer.longest_job(node_type.lifetime))


def _uses_gpus(live: LiveAllocation) -> bool:
    """A node that takes no jobs just now does not show what its jobs use."""
    unknown = live.nodes.busy and len(live.nodes.rooms) < live.nodes.alive
    return unknown or any(used.gpus for _, used in live.nodes.rooms)


def _matching(jobs: int) -> str:
    return "1 idle job matches" if jobs == 1 else f"{jobs} idle jobs match"
