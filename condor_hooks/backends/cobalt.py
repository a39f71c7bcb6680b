"""Cobalt."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, Downtime, ListedJob, Partition
from condor_hooks.backends.batch import BatchJob, account_name, read_launcher, states, the_only
from condor_hooks.backends.commands import Commands, EnvironmentRules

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
    environment = EnvironmentRules()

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

    def listing(self, run: Commands, clusters: Collection[str]) -> list[ListedJob]:
        output = run("qstat", "-l", "-u", account_name(run), "--header", "JobID:JobName:State")
        return [
            ListedJob(BatchId(number), name, _STATES.get(word, BatchState.UNKNOWN), word)
            for number, name, word in _JOB.findall(output)
        ]

    def cancel_command(self, batch_id: BatchId) -> list[str]:
        return ["qdel", batch_id.id]

    def partition(self, run: Commands, request: AllocationRequest) -> Partition | None:
        return None

    def downtimes(self, run: Commands, request: AllocationRequest) -> Sequence[Downtime] | None:
        return None

    def conflicts(self, request: AllocationRequest) -> list[str]:
        return []

    def look_up(self, run: Commands, name: str, batch_id: BatchId) -> ListedJob | None:
        return next((job for job in self.listing(run, [""]) if job.batch_id == batch_id), None)
