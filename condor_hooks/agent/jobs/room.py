"""What one split job is confined to."""

import os
import sys
from typing import List, Optional

from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.isolation.confinement import Room, Unconfined
from condor_hooks.agent.isolation.view import WHOLE_NODE
from condor_hooks.agent.isolation.visibility import CVMFS, ViewBuilder
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.services.cvmfs import CvmfsMount
from condor_hooks.agent.xrootd.endpoint import HOSTS
from condor_hooks.common.text import native
from condor_hooks.protocol.messages import Job


def room_for(job: Job, sandbox: Sandbox, context: NodeContext, cvmfs: Optional[CvmfsMount]) -> Room:
    runtime, policy = context.container_runtime or "", job.policy
    room = Room(WHOLE_NODE, sandbox.confinement, job.memory_mb, runtime, cvmfs.holder if cvmfs else 0)
    if context.mechanism is Unconfined:
        return room
    builder = ViewBuilder(context.private)
    for target, folder in sandbox.temporary.items():
        builder.add(folder, target, writable=True)
    builder.add_binds(map(native, policy.binds), at_targets=not (job.image or policy.default_image))
    for folder in (sandbox.scratch, sandbox.work):
        builder.add(folder, writable=True)
    # Each mirror has a variable, also one that the job has not asked to wait for.
    variables = job.supplies.environment if job.supplies else {}
    for path in (context.bin, *filter(os.path.isabs, map(native, variables.values()))):
        builder.add(path)
        builder.protect(path)
    for path in (*_site_software(job), *context.trusted):
        builder.protect(path)
    if job.xrootd:
        builder.add(sandbox.hosts_file, HOSTS)
    if cvmfs is not None:
        builder.add_mount(CVMFS, cvmfs.mount)
    builder.add_software(native(policy.default_image))
    if job.image_size is not None:
        builder.add_software(native(job.image))
    for program in (runtime, native(policy.starter), sys.executable):
        builder.add_program(program)
    return room._replace(view=builder.view())


def _site_software(job: Job) -> List[str]:
    """What runs outside the confinement, or serves other jobs, and may lie in a folder that BINDS makes writable."""
    cvmfs = job.supplies.cvmfs if job.supplies else None
    shared = [os.path.dirname(cvmfs.cvmfsexec), os.path.dirname(cvmfs.replicas), cvmfs.tree] if cvmfs else []
    return [sys.prefix, sys.base_prefix, *map(native, shared)]
