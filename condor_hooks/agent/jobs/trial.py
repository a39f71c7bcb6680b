"""A split node's self-test: a job of the node's own, which goes the whole way of a user's.

It passes through the shared folder and the scratch space, and runs confined, after the prologue, in the default image.
"""

import contextlib
import os
import secrets
import tempfile
from typing import List

from condor_hooks.agent import self_test
from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.errors import NodeError, ServiceError
from condor_hooks.agent.jobs.runner import JobRunner, Share
from condor_hooks.agent.pipe import readable, start_child
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.common.files import read_end, remove_tree, write_atomically
from condor_hooks.protocol import archive
from condor_hooks.protocol.archive import Archive, Member
from condor_hooks.protocol.messages import (
    EXITED,
    SCRATCH,
    SIGNALLED,
    Blob,
    Description,
    Job,
    Order,
    Outcome,
    Progress,
    SelfTest,
)

_OUTPUT = "_condor_stdout"
_PLACES = {
    **dict.fromkeys(("_CONDOR_SCRATCH_DIR", "_CONDOR_JOB_IWD", "TMPDIR", "TEMP", "TMP"), SCRATCH),
    **dict.fromkeys(("APPTAINER_CACHEDIR", "SINGULARITY_CACHEDIR"), SCRATCH),
    "_CONDOR_JOB_AD": SCRATCH + "/.job.ad",
    "_CONDOR_MACHINE_AD": SCRATCH + "/.machine.ad",
}


def run(context: NodeContext, node: Description, share: Share, gpus: List[str], test: SelfTest) -> None:
    """Raises a NodeError that says what is wrong. The caller must adopt orphans."""
    attempt = secrets.token_hex(12)
    source, result = context.shared(context.node.input(attempt)), context.shared(context.node.output(attempt))
    with contextlib.ExitStack() as made:
        for path in (source, result, os.path.join(context.scratch, attempt)):
            made.callback(remove_tree, path)
        packed = _input(node, gpus, test)
        try:
            write_atomically(source, packed.chunks())
        except OSError as error:
            raise NodeError("Cannot write to the shared filesystem: %s" % error) from None
        outcome = _outcome(context, attempt, Order(packed.blob), share)
        if outcome.service:
            raise ServiceError(outcome.service, outcome.reason)
        if outcome.kind not in (EXITED, SIGNALLED) or outcome.output is None:
            raise NodeError(outcome.reason)
        printed = _printed(result, outcome.output, context.scratch)
        if outcome.code:
            code = outcome.code if outcome.kind == EXITED else -outcome.code
            raise NodeError(self_test.failure(test.script, code, printed))


def _input(node: Description, gpus: List[str], test: SelfTest) -> Archive:
    variables = {**_PLACES, **self_test.VARIABLES, **(test.supplies.environment if test.supplies else {})}
    if gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    job = Job(
        executable=SCRATCH + "/" + self_test.PROGRAM,
        arguments=[],
        environment=variables,
        stdin="",
        stdout=_OUTPUT,
        stderr=_OUTPUT,
        append=False,
        outputs=[],
        output_on_stop=False,
        credentials=[],
        kill_signal="SIGTERM",
        core_size=0,
        memory_mb=node.memory_mb,
        disk_kb=1024,
        image="",
        policy=test.policy,
        supplies=test.supplies,
        gpus=gpus or None,
    )
    sizes = node.cpus, node.memory_mb, len(gpus)
    files = {
        ".job.ad": b"RequestCpus = %d\nRequestMemory = %d\nRequestGPUs = %d\n" % sizes,
        ".machine.ad": b"Cpus = %d\nMemory = %d\nGPUs = %d\n" % sizes,
        **self_test.files(test.script),
    }
    return Archive(codec.seal(job), [Member(name, 0o755, len(data), data) for name, data in files.items()])


def _outcome(context: NodeContext, attempt: str, order: Order, share: Share) -> Outcome:
    """Returns once the runner has cleaned up."""
    _, runner = start_child(lambda agent: JobRunner(context, attempt, order, agent, share).run(), Progress)
    outcome = None
    with contextlib.suppress(EOFError):
        while True:
            readable([runner], 60)
            for progress in runner.receive():
                outcome = progress.outcome or outcome
    if outcome is None:
        raise NodeError("The process that watched the trial job was killed")
    return outcome


def _printed(path: str, blob: Blob, scratch: str) -> str:
    with tempfile.TemporaryDirectory(dir=scratch) as folder, open(path, "rb") as source:
        try:
            archive.extract(source.read, blob, folder, max_files=blob.size)
        except Refused as error:
            raise NodeError("The shared filesystem has altered a file: %s" % error) from None
        return read_end(os.path.join(folder, _OUTPUT), 2000)
