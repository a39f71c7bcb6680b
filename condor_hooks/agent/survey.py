"""What the agent finds out as it starts: the node's container runtime, and how jobs can be confined."""

import contextlib
import os
import tempfile
from typing import Dict, List, Tuple, Type

from condor_hooks.agent import processes, prologue, self_test
from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.description import describe, find_container_runtime
from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.isolation.account import account_paths
from condor_hooks.agent.isolation.choice import choose
from condor_hooks.agent.isolation.confinement import Confinement, Room, Unconfined
from condor_hooks.agent.isolation.visibility import TEMPORARY, ViewBuilder
from condor_hooks.common.environment import prepare_further
from condor_hooks.common.files import read_end, remove_tree
from condor_hooks.common.text import native
from condor_hooks.protocol import layout
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import AgentSettings, Description

_REHEARSAL_TIME = 120  # The node must still report in time. Its self-test then names a prologue that hangs.


def survey(directory: str, node: NodeId, scratch: str, settings: AgentSettings) -> Tuple[NodeContext, Description]:
    """The caller must adopt orphans."""
    runtime, private = find_container_runtime(settings.container_runtime), account_paths(directory, scratch)
    private += [layout.POD_SECRET] if settings.pod else []
    mechanism, problem = choose(scratch, private, runtime or "")
    lines = native(settings.startd.prologue if settings.startd else settings.prologue or "")
    has_containers = runtime is not None
    if lines:
        prologue.module_system()  # once, and not in each job's runner
    if lines and not settings.container_runtime and (runtime is None or mechanism is Unconfined):
        # Jobs may have changed what the prologue reads. So it runs outside a confinement only if it does so anyway.
        where = mechanism if settings.startd is None else Unconfined
        test = self_test.shipped(os.path.join(directory, node.allocation))
        patience = min(_REHEARSAL_TIME, test.timeout) if test else _REHEARSAL_TIME
        added = _rehearse(lines, where, scratch, private, settings.binds or [], patience)
        found = prologue.runtime_among(added)
        has_containers = has_containers or found is not None
        if found is not None and where is Unconfined:
            for name in added:
                prepare_further(os.environ, name, prologue.extended(os.environ, added)[name])
            runtime, (mechanism, problem) = found, choose(scratch, private, found)
    trusted = prologue.trusted_paths(read_end(os.path.join(directory, node.allocation, layout.START_SCRIPT)))
    context = NodeContext(directory, node, scratch, settings, runtime, mechanism, private, trusted)
    os.mkdir(context.bin)
    description = describe(scratch, has_containers)
    if settings.pod is not None:
        disk_kb = min(description.disk_kb, settings.pod.disk_mb << 10 or description.disk_kb)
        description = description._replace(cpus=settings.pod.cpus, memory_mb=settings.pod.memory_mb, disk_kb=disk_kb)
    return context, description._replace(confinement=mechanism.NAME, confinement_problem=problem[:500] or None)


def _rehearse(
    lines: str, mechanism: Type[Confinement], scratch: str, private: List[str], binds: List[str], patience: float
) -> Dict[str, str]:
    own, work = tempfile.mkdtemp(dir=scratch), tempfile.mkdtemp(dir=scratch)
    try:
        with contextlib.suppress(NodeError, OSError):
            builder = ViewBuilder(private)
            for target in TEMPORARY:
                builder.add(tempfile.mkdtemp(dir=work), target, writable=True)
            builder.add_binds(map(native, binds), at_targets=True)
            builder.add(work, writable=True)
            return prologue.rehearse(lines, mechanism(Room(builder.view(), own, 16)), work, patience)
        return {}
    finally:
        processes.kill_descendants()
        remove_tree(own)
        remove_tree(work)
