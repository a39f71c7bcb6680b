"""No batch system: an allocation is a process on the login host. The agent keeps the time limit."""

from __future__ import annotations

import re
from collections.abc import Collection

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, ListedJob
from condor_hooks.backends.batch import BatchJob, RunCommand, read_launcher

_PROCESS = re.compile(r"(?<!\d)(\d+) +/bin/sh [^\n]* allocation:([\w-]+):end")


class Local:
    launcher = read_launcher("local.sh")

    def submit_commands(self, job: BatchJob, request: AllocationRequest) -> list[list[str]]:
        return [["setsid", "--fork", "/bin/sh", job.script, f"allocation:{job.name}:end"]]

    def submitted_id(self, output: str) -> BatchId | None:
        return None

    def listing(self, run: RunCommand, clusters: Collection[str]) -> list[ListedJob]:
        # The header keeps a banner's last digits from running into the first process id.
        processes = _PROCESS.findall(run("ps", "-x", "-ww", "-o", "pid,args"))
        return [ListedJob(BatchId(pid), name, BatchState.RUNNING, "running") for pid, name in processes]

    def cancel_command(self, batch_id: BatchId) -> list[str]:
        return ["kill", batch_id.id]
