"""What all slots of a node type have in common, whether split, connected or only planned."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib import resources

from condor_hooks.condor.config import assignment
from condor_hooks.gpu.slot import keeps_cores
from condor_hooks.protocol.readiness import quoted
from condor_hooks.provision.records import WorkloadKind
from condor_hooks.provision.settings import NodeType

# Whether all the services that the job needs work on a split node. The slot must have both of its attributes, as
# the negotiator of HTCondor 23 makes an error of ?: after a slot's own string.
SERVED = "stringListISubsetMatch(TARGET.WantServices ?: CondorHooksDefaultServices, CondorHooksServices)"


def attributes(site: str, node_type: NodeType, site_name: str) -> dict[str, str]:
    return {
        "GLIDEIN_CMSSite": quoted(site_name),
        "GLIDEIN_Site": quoted(site_name),
        **dict(node_type.slot_attrs),
        "CondorHooksSite": quoted(site),
        "CondorHooksNodeType": quoted(node_type.id),
        "CondorHooksRunTime": node_type.run_time,
    }


def configuration(node_type: NodeType, workload: WorkloadKind, published: Mapping[str, object]) -> str:
    """A startd's slot and policy. An attribute whose value is None is given one elsewhere."""
    in_time = "time() < GLIDEIN_ToRetire && (CondorHooksRunTime ?: 0) <= GLIDEIN_ToDie - time()"
    clauses = [
        "CondorHooksReady",
        *([splittable(), SERVED] if workload.slots_on_bridge else []),
        in_time,
        f"({node_type.start})",
    ]
    knobs = {**published, "STARTD_ATTRS": " ".join(published), "START": " && ".join(clauses)}
    if node_type.node_gpus and not workload.slots_on_bridge:  # a split node describes its own
        knobs["START"] = " && ".join([*clauses, keeps_cores(node_type.gpu_reserved_cpus)])
        knobs["MACHINE_RESOURCE_GPUs"] = ", ".join(f"CUDA{number}" for number in range(node_type.node_gpus))
        knobs["ENVIRONMENT_FOR_AssignedGPUs"] = "CUDA_VISIBLE_DEVICES"  # for which it keeps only the digits
    common = (resources.files("condor_hooks.provision") / "slot.conf").read_text()
    return common + "".join(assignment(name, value) for name, value in knobs.items() if value is not None)


@functools.cache
def splittable() -> str:
    """The clauses that keep from a split slot the jobs that cannot run there."""
    lines = (resources.files("condor_hooks.provision") / "splittable.conf").read_text().splitlines()
    return " && ".join(line for line in lines if line and not line.startswith("#"))
