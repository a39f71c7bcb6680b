"""What a connected node needs to start its startd."""

from __future__ import annotations

import re
from importlib import resources

from condor_hooks.common import inputs
from condor_hooks.common.errors import Error
from condor_hooks.common.text import assignment, quoted
from condor_hooks.config.settings import Site
from condor_hooks.protocol.gpu_slot import keeps_room
from condor_hooks.protocol.messages import AgentSettings, Resources, StartdSettings
from condor_hooks.provision import slot
from condor_hooks.provision.settings import NodeType

_COMMON, _CONFINEMENT, _GPUS, _POD = (
    (resources.files(__package__) / name).read_text()
    for name in ("startd.conf", "confinement.conf", "gpus.conf", "pod.conf")
)
_OWN_GPUS = re.compile(r"(?im)^\s*(MACHINE_RESOURCE_(INVENTORY_)?GPUs\s*=|use\s+feature\s*:.*\bGPUs\b)")
_SET_BY_THE_AGENT = ("CondorHooksNode", "CondorHooksBatchId", "GLIDEIN_ToRetire", "GLIDEIN_ToDie")


def startd(site: Site, node_type: NodeType, allocation: str, pool: str) -> StartdSettings:
    """`pool` is the configuration by which it joins its pool."""
    attributes = {
        **slot.attributes(site.id, node_type, node_type.site_name),
        "CondorHooksAllocation": quoted(allocation),
        **dict.fromkeys(_SET_BY_THE_AGENT),
    }
    try:
        own = inputs.read_text(node_type.startd_config) if node_type.startd_config else ""
    except OSError as error:
        raise Error(f"cannot read the STARTD_CONFIG {node_type.startd_config}: {error.strerror}") from None
    is_surveyed = bool(node_type.node_gpus) and not _OWN_GPUS.search(own)
    parts = [
        _COMMON,
        pool,
        slot.configuration(node_type, node_type.workload, attributes),
        _GPUS if is_surveyed else _own_gpus(node_type),
        own + "\n\n",  # Its last line may end in a backslash.
        assignment(
            "CONDOR_HOOKS_CONFINED_OR_NAMED", slot.confined_or_named(node_type, slot.owner_prefix(node_type.workload))
        ),
        _CONFINEMENT,
        _POD if site.has_pods else "",
        slot.HOLD_POLICY,
    ]
    return StartdSettings(
        configuration="".join(parts),
        condor_dir=node_type.condor_dir,
        image=node_type.startd_image,
        binds=list(node_type.binds),
        prologue=node_type.prologue,
        slot=Resources(node_type.cpus, node_type.memory >> 20),
        drain=node_type.drain_period,
        idle_timeout=node_type.idle_timeout if not node_type.allocations else site.lease,
        enforce_memory=site.enforce_memory,
        enforce_disk=site.enforce_disk,
        private=[site.signing_key, site.token_directory],
        gpu_prefix=node_type.gpu_prefix if is_surveyed else None,
        gpu_reserved_cpus=node_type.gpu_reserved_cpus if is_surveyed else None,
    )


def agent_settings(settings: AgentSettings, node_type: NodeType, startd: StartdSettings) -> AgentSettings:
    return settings._replace(startd=startd, gpus=None if startd.gpu_prefix is None else node_type.gpu_trials)


def _own_gpus(node_type: NodeType) -> str:
    """For devices that the STARTD_CONFIG declares, such as those of another maker."""
    if not node_type.node_gpus:
        return ""
    room = f"START = ($(START)) && {keeps_room(node_type.gpu_reserved_cpus)}\n"
    return room + "ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES\n"
