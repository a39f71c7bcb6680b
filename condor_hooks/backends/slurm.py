"""Slurm."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, ListedJob
from condor_hooks.backends.batch import BatchJob, RunCommand, read_launcher, states, the_only

_STATES = states(
    {
        BatchState.PENDING: "PENDING PD CONFIGURING CF REQUEUED RQ REQUEUE_FED RF REQUEUE_HOLD RH RESV_DEL_HOLD RD",
        BatchState.RUNNING: "RUNNING R RESIZING RS SIGNALING SI",
        BatchState.ENDED: "BOOT_FAIL BF CANCELLED CA COMPLETED CD COMPLETING CG DEADLINE DL FAILED F NODE_FAIL NF "
        "OUT_OF_MEMORY OOM PREEMPTED PR STAGE_OUT SO TIMEOUT TO",
    }
)
# Marks at both ends tell our lines from a login banner, and a whole line from one cut short.
_FORMAT = "allocation:%i:%T:%j:end"
_LINE = re.compile(r"allocation:(\d+):([^:\n]+):([^:\n]*):end")
_SPOKEN_ID = re.compile(r"Submitted batch job (\d+)(?: on cluster ([\w.-]+))?")
_BARE_ID = re.compile(r"^(\d+)(?:;([\w.-]+))?\s*$", re.MULTILINE)


class Slurm:
    launcher = read_launcher("slurm.sh")

    def submit_commands(self, job: BatchJob, request: AllocationRequest) -> list[list[str]]:
        # Of two values for an option sbatch takes the last: the site may change those before its own.
        return [
            [
                *("sbatch", "--exclusive", "--no-kill"),
                *([f"--gres=gpu:{request.gpus}"] if request.gpus else []),
                *request.options,
                *([f"--partition={request.partition}"] if request.partition else []),
                *_on(request.cluster),
                f"--job-name={job.name}",
                f"--nodes={request.nodes}",
                f"--time={math.ceil(request.seconds / 60)}",
                f"--chdir={job.folder}",
                f"--output={job.log.replace('%', '%%')}",
                "--no-requeue",
                job.script,
            ]
        ]

    def submitted_id(self, output: str) -> BatchId | None:
        return the_only([BatchId(*found) for found in _SPOKEN_ID.findall(output) or _BARE_ID.findall(output)])

    def listing(self, run: RunCommand, clusters: Collection[str]) -> list[ListedJob]:
        """One cluster at a time, since squeue hides the failure of one among several."""
        command = ["squeue", "--me", "--all", "--noheader", "--states=all", f"--format={_FORMAT}"]
        return [
            ListedJob(BatchId(number, cluster), name, _STATES.get(word.partition(" ")[0], BatchState.UNKNOWN), word)
            for cluster in sorted(clusters)
            for number, word, name in _LINE.findall(run(*command, *_on(cluster)))
        ]

    def cancel_command(self, batch_id: BatchId) -> list[str]:
        return ["scancel", *_on(batch_id.cluster), batch_id.id]


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []
