"""What all slots of a node type have in common, whether split, connected or only planned."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Mapping
from importlib import resources

from condor_hooks import __version__
from condor_hooks.common import inputs
from condor_hooks.common.text import assignment, quoted
from condor_hooks.condor import file_lists, images
from condor_hooks.images import references
from condor_hooks.protocol.capabilities import LIFE_CYCLE
from condor_hooks.protocol.messages import UNCONFINED, Resources
from condor_hooks.provision.records import WorkloadKind
from condor_hooks.provision.settings import REQUEST, NodeType

CONFINEMENT = "CondorHooksConfinement"  # The attribute that names the node's mechanism.
# Whether all the services that the job needs work on a split node. The slot must have both of its attributes, as
# the negotiator of HTCondor 23 makes an error of ?: after a slot's own string.
SERVED = "stringListISubsetMatch(TARGET.WantServices ?: CondorHooksDefaultServices, CondorHooksServices)"
NOT_INTERACTIVE = "TARGET.InteractiveJob =!= true"
AGENT_CAPABILITIES = "CondorHooksAgentCapabilities"
HAS_ROOM = "CondorHooksHasRoom"  # Whether the job fits beside what runs on a split node outside its slot.
# Whether the node's agent, which may be older than the bridge, can do what the job needs.
_AGENT_ABLE = (
    f"(stringListMember({quoted(LIFE_CYCLE)}, {AGENT_CAPABILITIES}) =?= true || TARGET.WantFTOnCheckpoint =!= true && "
    "(TARGET.PreCmd ?: TARGET.PostCmd ?: TARGET.ContainerTargetDir ?: TARGET.JobSuccessExitCode "
    "?: TARGET.JobSuccessExitSignal) is undefined)"
)
# HOLD_POLICY comes after all else that sets a startd's policy.
_COMMON, _CLAUSES, HOLD_POLICY = (
    (resources.files(__package__) / name).read_text() for name in ("slot.conf", "splittable.conf", "hold.conf")
)
_FEATURES = " && ".join(line for line in _CLAUSES.splitlines() if line and not line.startswith("#"))
SPLITTABLE = f"{_FEATURES} && {file_lists.FIT}"  # What keeps from a split slot the jobs that cannot run there.
# The knobs of a node type that have no effect on what a node says of itself.
_POLICY = re.compile(
    r"nodes|(backfill_)?lifetime|drain_period|policy|(max_)?allocations|max_cores|idle_timeout|scout.+|ramp_threshold|site_name"
    r"|start|max_lost_time|shrink|(export_)?run_time|max_queue_wait|charge.*|unconfined_owners"
)


def attributes(site: str, node_type: NodeType, site_name: str) -> dict[str, str]:
    entry = {"GLIDEIN_Entry_Name": node_type.id, "GLIDEIN_Name": site, "GLIDEIN_Factory": site_name}
    return {
        "GLIDEIN_CMSSite": quoted(site_name),
        "GLIDEIN_Site": quoted(site_name),
        # By these a frontend finds the slots that it has asked for.
        **({name: quoted(text) for name, text in entry.items()} if node_type.policy == REQUEST else {}),
        **dict(node_type.slot_attrs),
        "CondorHooksSite": quoted(site),
        "CondorHooksNodeType": quoted(node_type.id),
        # A job with checkpoints goes on in the next allocation.
        "CondorHooksRunTime": f"ifThenElse(TARGET.WantFTOnCheckpoint =?= true, 0, {node_type.run_time})",
    }


def own_configuration(node_type: NodeType) -> str:
    """The text of the STARTD_CONFIG, if there is one that can be read."""
    with contextlib.suppress(OSError):
        return inputs.read_text(node_type.startd_config)
    return ""


def own_include(node_type: NodeType) -> str:
    """What brings the STARTD_CONFIG into a file on the bridge. HTCondor refuses to include a byte-order mark."""
    with contextlib.suppress(OSError):
        if inputs.has_mark(node_type.startd_config):
            return own_configuration(node_type) + "\n\n"  # Its last line may end in a backslash.
    return f"include : {node_type.startd_config}\n" if node_type.startd_config else ""


def setup(node_type: NodeType) -> str:
    """A hash of all that may change what a new slot advertises."""
    knobs = {name: value for name, value in vars(node_type).items() if not _POLICY.fullmatch(name)}
    return hashlib.sha256(ascii((__version__, knobs, own_configuration(node_type))).encode()).hexdigest()[:16]


def has_image(node_type: NodeType) -> str:
    """Whether a split slot can give the image that the job asks for, by a name or by a URL."""
    return f"{images.start_clause(dict(node_type.images))} && {references.start_clause(node_type.registries)}"


def has_room(reserved: Resources) -> str:
    """The value of HAS_ROOM for a slot that must leave so much unclaimed."""
    amounts = zip(("Cpus", "Memory", "GPUs"), reserved)
    clauses = [f"(TARGET.Request{name} ?: 0) <= max({{0, MY.{name} - {amount}}})" for name, amount in amounts if amount]
    return f"MY.DynamicSlot =?= true || {' && '.join(clauses)}" if clauses else "true"


def confined_or_named(node_type: NodeType, prefix: str = "") -> str:
    """Whether the node confines its jobs, or the job's owner may do without. `prefix` is that of Owner and User."""
    clauses = [f"{CONFINEMENT} =!= {quoted(UNCONFINED)}"]
    for attribute, has_domain in (("Owner", False), ("User", True)):
        if names := [name for name in node_type.unconfined_owners if ("@" in name) == has_domain]:
            clauses.append(f"stringListMember(TARGET.{prefix}{attribute}, {quoted(','.join(names))}) =?= true")
    return f"({' || '.join(clauses)})"


def owner_prefix(workload: WorkloadKind) -> str:
    """In a private pool all jobs belong to the account, and their own owners are in other attributes."""
    return "CondorHooks" if workload.exports else ""


def configuration(node_type: NodeType, workload: WorkloadKind, published: Mapping[str, object]) -> str:
    """A startd's slot and policy. An attribute whose value is None is given one elsewhere."""
    in_time = "time() < GLIDEIN_ToRetire && (CondorHooksRunTime ?: 0) <= GLIDEIN_ToDie - time()"
    clauses = [
        "CondorHooksReady",
        *([_FEATURES, file_lists.START, _AGENT_ABLE, SERVED, has_image(node_type)] if workload.slots_on_bridge else []),
        *([f"MY.{HAS_ROOM} =!= false"] if workload.slots_on_bridge else []),
        in_time,
        *([] if node_type.ssh_to_job else [NOT_INTERACTIVE]),
        confined_or_named(node_type, owner_prefix(workload)),
        f"({node_type.start})",
    ]
    published = published if node_type.ssh_to_job else {**published, "HasSshd": False}
    knobs = {**published, "STARTD_ATTRS": " ".join(published), "START": " && ".join(clauses)}
    if not node_type.ssh_to_job:
        knobs["ENABLE_SSH_TO_JOB"] = False
    return _COMMON + "".join(assignment(name, value) for name, value in knobs.items() if value is not None)
