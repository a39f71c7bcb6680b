"""What of a job's files goes into an archive for the bridge. No process of the job may be left."""

from typing import List

from condor_hooks.agent.errors import JobError
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.common import codec
from condor_hooks.protocol.archive import Archive, Member
from condor_hooks.protocol.life_cycle import CANNOT_CHECKPOINT, OUT_OF_RESOURCES, OVER_DISK, Success
from condor_hooks.protocol.messages import Changes, Job


def after_failure(job: Job, success: Success) -> Job:
    """The job, with only those outputs that return when it has failed."""
    job = job._replace(outputs=success.failure_files)
    return job if success.failure_streams else job._replace(stdout="", stderr="")


def checkpoint(job: Job, sandbox: Sandbox) -> Archive:
    """One that is not whole must not replace the last."""
    if job.checkpointing is not None and job.checkpointing.files is not None:
        job = job._replace(outputs=job.checkpointing.files)
    members, changes = sandbox.output(job)
    missing = [] if job.outputs is None else changes.removed
    closed = [member.name for member in members if isinstance(member.source, bytes)]
    for names, problem in ((missing, "is missing"), (closed, "is not readable"), (changes.folder_links, "is a link")):
        if names:
            raise JobError("Starter failed to upload checkpoint: %a %s" % (names[0], problem), CANNOT_CHECKPOINT)
    return archive(job, Changes([]), members)


def archive(job: Job, changes: Changes, members: List[Member]) -> Archive:
    packed = Archive(codec.seal(changes), members)
    if packed.size > job.max_output:
        sizes = packed.size >> 20, job.max_output >> 20
        reason = "The output, %d MiB, exceeds the %d MiB that request_disk allows here" % sizes
        raise JobError(reason, OUT_OF_RESOURCES, OVER_DISK)
    return packed
