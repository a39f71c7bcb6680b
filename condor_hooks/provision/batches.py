"""Which jobs can go into a Lumberjack batch, and how many allocations those need. Nothing here does I/O."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

from condor_hooks.common.text import quoted
from condor_hooks.provision.allowance import Allowance
from condor_hooks.provision.demand import Demand, SlotKind
from condor_hooks.provision.plan import Plan
from condor_hooks.provision.records import DRAIN, LiveAllocation
from condor_hooks.provision.settings import NodeType

BATCH, EXPORTED_TO = "CondorHooksBatch", "CondorHooksExportedTo"  # in the ad of a job at home
NOT_PAUSED = 'Managed =!= "External"'
_CLAUSES = (resources.files(__package__) / "exportable.conf").read_text()
EXPORTABLE = " && ".join(line for line in _CLAUSES.splitlines() if line and not line.startswith("#"))


def opted_in(site_name: str) -> str:
    return f"(stringListIMember({quoted(site_name)}, TARGET.DESIRED_Sites) =?= true || TARGET.WantLumberjack =?= true)"


def may_go(site_name: str) -> str:
    """A constraint for the schedd."""
    return f"JobStatus == 1 && {opted_in(site_name)} && {EXPORTABLE}".replace("TARGET.", "MY.")


def candidates(site_name: str) -> str:
    return f"{NOT_PAUSED} && {may_go(site_name)}"


def follow(
    plan: Plan, allowance: Allowance, node_type: NodeType, active: Sequence[LiveAllocation], demand: Demand | None
) -> None:
    """Each allocation takes its batch out of the idle jobs. Only then does it show whether another is needed."""
    kind = SlotKind(node_type.id, node_type.site_name)
    idle = demand.count(kind) if demand else 0
    for live in active:
        if live.nodes.exported and not live.nodes.paused:
            plan.add(DRAIN, live, "its batch has no jobs left")
        elif live.nodes.exported == 0 and demand is not None:
            plan.add(DRAIN, live, "no job could be exported to it")
            plan.futile.update([live.name] if idle else [])
    if demand is None:
        return
    note = "1 idle job matches" if idle == 1 else f"{idle} idle jobs match"
    if any(not live.nodes.exported for live in active):
        note += ", and an allocation has yet to get its batch"
    elif idle:
        shortest = min(shape.run_time for shape in demand.jobs if kind in shape.kinds)
        if lifetime := allowance.take(node_type, shortest):
            plan.submit(node_type, lifetime, f"{note}, for a batch")
        else:
            note += f", and there is no room for another batch: {allowance.refusals[node_type.id]}"
    plan.notes[node_type.id] = "; ".join([note, *demand.unseen, *demand.left_out])
