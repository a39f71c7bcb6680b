"""A job's inputs from URLs, on their way from the staging area to its scratch directory."""

import os

from condor_hooks.agent.description import free_bytes
from condor_hooks.agent.errors import JobError, NodeError
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.jobs.staging_area import StagingArea, Wait
from condor_hooks.agent.limits.scratch import FULL
from condor_hooks.common.errors import Damaged
from condor_hooks.protocol.life_cycle import OUT_OF_RESOURCES, OVER_DISK
from condor_hooks.protocol.messages import Job


def stage_in(job: Job, sandbox: Sandbox, staging: StagingArea, scratch: str, wait: Wait) -> None:
    """Replace the stand-in of each input from a URL with what the transfer queue has fetched."""
    inputs = job.routes.inputs if job.routes else {}
    size = sum(fetched.size for fetched in inputs.values())
    if size > max(job.disk_kb * 1024, free_bytes(scratch) - FULL):
        reason = "The inputs from URLs, %d MiB, do not fit on the node. Raise request_disk." % (size >> 20)
        raise JobError(reason, OUT_OF_RESOURCES, OVER_DISK)
    for name, fetched in inputs.items():
        path = sandbox.path(name)
        mode = os.stat(path).st_mode  # The starter has made an executable's stand-in executable.
        try:
            staging.get(fetched, os.fsencode(path), wait)
        except Damaged as error:
            raise NodeError("The input %s did not arrive whole: %s" % (name, error)) from None
        os.chmod(path, mode)
