"""One cycle's decisions for a site. Nothing here does I/O or reads a clock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from condor_hooks.backends import BatchState
from condor_hooks.provision import demand as packer
from condor_hooks.provision import downtime, vacuum
from condor_hooks.provision.allowance import Allowance, outlasts_grant, over_budget
from condor_hooks.provision.demand import Demand, SlotKind, kind_of
from condor_hooks.provision.plan import Plan
from condor_hooks.provision.records import CANCEL, DRAIN, DRAINING, END, RUNNING, LiveAllocation, Situation, Throttle
from condor_hooks.provision.settings import DEMAND, FIXED, VACUUM, Limits, NodeType


def decide(limits: Limits, node_types: Mapping[str, NodeType], situation: Situation, demand: Demand | None) -> Plan:
    """`demand` is None in a cycle that has not read the queues."""
    gaps = {name: gap for name, gap in (situation.gaps or {}).items() if name in node_types}
    closed = {name: Throttle(0, downtime.note(gap)) for name, gap in gaps.items() if not gap.lifetime}
    situation = situation._replace(hindrances={**situation.hindrances, **closed})
    plan = _decide(limits, downtime.shortened(node_types, gaps), situation, demand)
    for name, gap in gaps.items():
        if gap.lifetime:
            plan.explain(name, downtime.note(gap))
    return plan


def _decide(limits: Limits, node_types: Mapping[str, NodeType], situation: Situation, demand: Demand | None) -> Plan:
    plan = Plan()
    if any(live.nodes.beating and live.state == BatchState.ABSENT for live in situation.held):
        for live in (live for live in situation.held if live.state == BatchState.ENDED):
            plan.add(END, live, _ending(live))
        plan.notes = dict.fromkeys(node_types, "the batch system's listing lacks allocations whose nodes still report")
        plan.trusted = False
        return plan

    held = [live for live in situation.held if not _ends(plan, live, demand)]
    for live in [live for live in held if outlasts_grant(limits, live, situation.now)]:
        plan.add(CANCEL, live, "the grant has reached its BUDGET_END")
        held.remove(live)
    # One that is cancelled counts against the caps until the next cycle.
    ended = {decision.allocation for decision in plan.decisions if decision.action == END}
    counted = [live.allocation for live in situation.held if live.name not in ended]
    active = _keep(plan, limits, node_types, situation, [live for live in held if not live.allocation.draining])
    active = _unstick(plan, node_types, situation, active, demand)
    allowance = Allowance(limits, node_types, situation, counted)
    plan.refusals = allowance.refusals
    kept: list[LiveAllocation] = []
    new: list[packer.Bin] = []
    for node_type in node_types.values():
        own = sorted((live for live in active if live.allocation.node_type == node_type.id), key=_worth)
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
    return plan


def _ending(live: LiveAllocation) -> str:
    return f"the batch system reports {live.word}" if live.word else "the batch system no longer lists it"


def _ends(plan: Plan, live: LiveAllocation, demand: Demand | None) -> bool:
    nodes, draining = live.nodes, live.allocation.draining
    if live.state == BatchState.ENDED or live.missing:
        plan.add(END, live, _ending(live))
    elif live.ending and live.state != BatchState.ABSENT:
        plan.add(CANCEL, live, live.ending)
    elif live.state == BatchState.ABSENT or nodes.alive:
        return False
    elif live.overdue or nodes.seen >= live.allocation.size:
        plan.add(CANCEL, live, "all of its nodes are gone" if nodes.seen else "none of its nodes reported")
    elif draining and live.state == BatchState.PENDING:
        # It was withdrawn before this listing, so it takes no job even if it starts before the cancellation arrives.
        plan.add(CANCEL, live, draining)
    else:
        return False
    if not draining:
        _note_futility(plan, live, demand)
    return True


def _note_futility(plan: Plan, live: LiveAllocation, demand: Demand | None) -> None:
    if live.nodes.seen and not live.nodes.worked and demand is not None and demand.count(kind_of(live)):
        plan.futile.add(live.name)


def _worth(live: LiveAllocation) -> tuple[bool, bool]:
    return not live.nodes.busy, not live.nodes.alive


def _keep(
    plan: Plan, limits: Limits, node_types: Mapping[str, NodeType], situation: Situation, held: Sequence[LiveAllocation]
) -> list[LiveAllocation]:
    """Drain what must go whatever the policy, and return the rest."""
    uncovered = over_budget(limits, node_types, situation)
    active = []
    for live in held:
        allocation, node_type = live.allocation, node_types.get(live.allocation.node_type)
        if situation.order == DRAINING:
            plan.add(DRAIN, live, "the site is draining")
        elif node_type is None:
            plan.add(DRAIN, live, "its node type is not in NODE_TYPES")
        elif live.nodes.outdated:
            plan.add(DRAIN, live, "its agent is too old to confine jobs")
        elif live.name in uncovered:
            plan.add(DRAIN, live, uncovered[live.name])
        elif live.nodes.seen and situation.now >= live.nodes.dies - allocation.drain:
            plan.add(DRAIN, live, "its DRAIN_PERIOD has begun")
        elif allocation.workload.has_token and _outwaits_its_token(live, node_type, situation.now):
            plan.add(DRAIN, live, "it has waited for longer than MAX_QUEUE_WAIT, so its token would expire")
        else:
            active.append(live)

    # A cap can have been lowered.
    allowance, surplus = Allowance(limits, node_types, situation, [live.allocation for live in active]), set()
    for live in sorted(active, key=_worth)[::-1]:
        if cap := allowance.exceeded(node_types[live.allocation.node_type]):
            plan.add(DRAIN, live, cap)
            allowance.give_back(live.allocation)
            surplus.add(live.name)
    return [live for live in active if live.name not in surplus]


def _unstick(
    plan: Plan,
    node_types: Mapping[str, NodeType],
    situation: Situation,
    active: Sequence[LiveAllocation],
    demand: Demand | None,
) -> list[LiveAllocation]:
    """Withdraw those that wait behind a downtime, and return the rest. One stays if nothing would follow it."""
    withdrawn = set()
    for live, gap in downtime.stuck(situation._replace(held=[*active])):
        node_type, throttle = node_types[live.allocation.node_type], situation.hindrances.get(live.allocation.node_type)
        is_wanted = node_type.policy != DEMAND or node_type.allocations
        if not is_wanted and demand is not None:
            is_wanted = demand.count(kind_of(live), longest=packer.longest_job(gap.lifetime))
        if is_wanted and situation.order == RUNNING and (throttle is None or throttle.submissions):
            plan.add(DRAIN, live, f"it cannot end {downtime.before(gap)}, so a shorter one replaces it")
            withdrawn.add(live.name)
    return [live for live in active if live.name not in withdrawn]


def _outwaits_its_token(live: LiveAllocation, node_type: NodeType, now: float) -> bool:
    """The token was made under the MAX_QUEUE_WAIT of its time, which may have been shorter."""
    allocation = live.allocation
    too_late = allocation.token_expires is not None and now + allocation.lifetime > allocation.token_expires
    return live.state == BatchState.PENDING and (too_late or now - allocation.submitted > node_type.max_queue_wait)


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
            _note_futility(plan, live, demand)
        else:
            kept.append(live)
    return kept


def _submit(plan: Plan, allowance: Allowance, node_type: NodeType, count: int, reason: str) -> list[float]:
    lifetimes: list[float] = []
    while len(lifetimes) < count and (lifetime := allowance.take(node_type)):
        plan.submit(node_type, lifetime, reason)
        lifetimes.append(lifetime)
    return lifetimes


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
    followers = [node_type for node_type in node_types.values() if node_type.policy == DEMAND]
    bins = [*packer.bins(active, node_types, situation.slots, situation.now), *new]
    packing = packer.pack(demand, bins, followers, situation.slots, allowance.take)
    idle = {node_type.id: demand.count(SlotKind(node_type.id, node_type.site_name)) for node_type in followers}
    for node_type, lifetime, shape in packing.wanted:
        size = "Cpus {}, Memory {}".format(*shape.size) + (f", GPUs {shape.size.gpus}" if shape.size.gpus else "")
        plan.submit(node_type, lifetime, f"{_matching(idle[node_type.id])}, and no node has room for {size}")

    plan.spare = set() if demand.unseen else {live.name for live in active if not _uses_gpus(live)} - packing.needed
    for node_type in followers:
        own = sorted((live for live in active if live.allocation.node_type == node_type.id), key=_worth)
        for_gpu_jobs = packer.is_for_gpu_jobs(node_type, node_types.values())
        for live in own[node_type.allocations :]:
            if live.name not in plan.spare or live.spare_for < node_type.idle_timeout:
                continue
            if not live.nodes.worked and not live.nodes.busy:
                plan.add(DRAIN, live, f"no idle job has needed it for {live.spare_for:.0f} s")
                _note_futility(plan, live, demand)
            elif for_gpu_jobs and live.nodes.busy and not idle[node_type.id]:
                plan.add(DRAIN, live, f"no job has needed its GPUs for {live.spare_for:.0f} s")
        note = _matching(idle[node_type.id])
        if packing.unplaced[node_type.id]:
            note += f", and there is no room for {packing.unplaced[node_type.id]}: {allowance.refusals[node_type.id]}"
        if too_long := _too_long(demand, node_type, situation):
            note += f", of which {too_long} would not end in time"
            plan.refusals.setdefault(node_type.id, downtime.note((situation.gaps or {})[node_type.id]))
        elif idle[node_type.id] and not packing.unplaced[node_type.id]:
            note += ", and the nodes that run or are awaited have room"
        plan.notes[node_type.id] = "; ".join([note, *demand.unseen, *demand.left_out])


def _too_long(demand: Demand, node_type: NodeType, situation: Situation) -> int:
    """The idle jobs that only a downtime keeps out of a new allocation."""
    if node_type.id not in (situation.gaps or {}):
        return 0
    kind = SlotKind(node_type.id, node_type.site_name)
    return demand.count(kind) - demand.count(kind, longest=packer.longest_job(node_type.lifetime))


def _uses_gpus(live: LiveAllocation) -> bool:
    """A node that takes no jobs just now does not show what its jobs use."""
    unknown = live.nodes.busy and len(live.nodes.rooms) < live.nodes.alive
    return unknown or any(used.gpus for _, used in live.nodes.rooms)


def _matching(jobs: int) -> str:
    return "1 idle job matches" if jobs == 1 else f"{jobs} idle jobs match"
