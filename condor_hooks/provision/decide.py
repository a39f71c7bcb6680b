"""One cycle's decisions for a site. Nothing here does I/O or reads a clock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from condor_hooks.backends import BatchState
from condor_hooks.provision import demand as packer
from condor_hooks.provision import downtime, early_end, policies
from condor_hooks.provision.allowance import Allowance, outlasts_grant, over_budget
from condor_hooks.provision.demand import Demand, kind_of
from condor_hooks.provision.plan import Plan
from condor_hooks.provision.records import CANCEL, DRAIN, DRAINING, END, RUNNING, LiveAllocation, Situation, Throttle
from condor_hooks.provision.settings import DEMAND, Limits, NodeType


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
    policies.follow(plan, allowance, node_types, situation, held, active, demand)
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
        plan.note_futility(live, demand)
    return True


def _keep(
    plan: Plan, limits: Limits, node_types: Mapping[str, NodeType], situation: Situation, held: Sequence[LiveAllocation]
) -> list[LiveAllocation]:
    """Drain or end what must go whatever the policy, and return the rest."""
    uncovered = over_budget(limits, node_types, situation)
    active = []
    for live in held:
        allocation, node_type = live.allocation, node_types.get(live.allocation.node_type)
        if situation.order == DRAINING:
            plan.add(DRAIN, live, "the site is draining")
        elif node_type is None:
            plan.add(DRAIN, live, "its node type is not in NODE_TYPES")
        elif allocation.workload.exports != node_type.workload.exports:
            plan.add(DRAIN, live, "LUMBERJACK has changed for its node type")
        elif live.nodes.outdated:
            plan.add(DRAIN, live, "its agent is too old to confine jobs")
        elif live.name in uncovered:
            plan.add(DRAIN, live, uncovered[live.name])
        elif live.nodes.seen and situation.now >= live.nodes.dies - allocation.drain:
            plan.add(DRAIN, live, "its DRAIN_PERIOD has begun")
        elif allocation.workload.has_token and _outwaits_its_token(live, node_type, situation.now):
            plan.add(DRAIN, live, "it has waited for longer than MAX_QUEUE_WAIT, so its token would expire")
        elif reason := early_end.reason(live, node_type, situation):
            plan.add(CANCEL, live, reason)
        else:
            active.append(live)

    # A cap can have been lowered.
    allowance, surplus = Allowance(limits, node_types, situation, [live.allocation for live in active]), set()
    for live in sorted(active, key=policies.worth)[::-1]:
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
