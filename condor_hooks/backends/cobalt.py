"""Cobalt."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, ListedJob
from condor_hooks.backends.batch import BatchJob, RunCommand, account_name, read_launcher, states, the_only

_STATES = states(
    {
        BatchState.PENDING: "queued starting user_hold admin_hold dep_hold maxrun_hold",
        BatchState.RUNNING: "running",
        BatchState.ENDED: "exiting killing done",
    }
)
_ID = re.compile(r"^(\d+)\s*$", re.MULTILINE)
_JOB = re.compile(r"JobID: (\d+)\s*\n +JobName *: (\S+)\s*\n +State *: (\w+)\s*\n")


class Cobalt:
    launcher = read_launcher("cobalt.sh")

    def submit_commands(self, job: BatchJob, request: AllocationRequest) -> list[list[str]]:
        return [
            ["chmod", "700", job.script],
            [
                "qsub",
                *request.options,
                *(["-q", request.partition] if request.partition else []),
                *("--mode", "script", "--jobname", job.name),
                *("-n", str(request.nodes), "-t", str(math.ceil(request.seconds / 60))),
                *("--cwd", job.folder, "-o", job.log, "-e", job.log),
                *("--debuglog", f"{job.log}.cobalt", job.script),
            ],
        ]

    def submitted_id(self, output: str) -> BatchId | None:
        return the_only([BatchId(found) for found in _ID.findall(output)])

    def listing(self, run: RunCommand, clusters: Collection[str]) -> list[ListedJob]:
        output = run("qstat", "-l", "-u", account_name(run), "--header", "JobID:JobName:State")
        return [
            ListedJob(BatchId(number), name, _STATES.get(word, BatchState.UNKNOWN), word)
            for number, name, word in _JOB.findall(output)
        ]

    def cancel_command(self, batch_id: BatchId) -> list[str]:
        return ["qdel", batch_id.id]
