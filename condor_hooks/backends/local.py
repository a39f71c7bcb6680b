"""No batch system: an allocation is a process on the login host. The agent keeps the time limit."""

from __future__ import annotations

import re
from collections.abc import Collection

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, Downtime, ListedJob
from condor_hooks.backends.batch import BatchJob, read_launcher, unanswered
from condor_hooks.backends.commands import Commands, EnvironmentRules

_PROCESS = re.compile(r"(?<!\d)(\d+) +/bin/sh [^\n]* allocation:([\w-]+):end")


class Local:
    launcher = read_launcher("local.sh")
    environment = EnvironmentRules({"ps": "CMD_ENV|PS_PERSONALITY"})
    queues_the_impossible = False

    def submit_commands(self, job: BatchJob, request: AllocationRequest) -> list[list[str]]:
        return [["setsid", "--fork", "/bin/sh", job.script, f"allocation:{job.name}:end"]]

    def submitted_id(self, output: str) -> BatchId | None:
        return None

    def conflicts(self, request: AllocationRequest) -> list[str]:
        return []

    def listing(self, run: Commands, clusters: Collection[str]) -> list[ListedJob]:
        # The header keeps a banner's last digits from running into the first process id.
        return _parse(run("ps", "-x", "-ww", "-o", "pid,args"))

    def look_up(self, run: Commands, name: str, batch_id: BatchId) -> ListedJob | None:
        output = run.attempt("ps", "-p", batch_id.id, "-ww", "-o", "pid,args").stdout
        return next(iter(_parse(output)), None) if "PID" in output else unanswered(name, batch_id)

    def resizer(self, run: Commands) -> None:
        """A job can only end whole."""

    def cancel_command(self, batch_id: BatchId) -> list[str]:
        return ["kill", batch_id.id]

    def partition(self, run: Commands, request: AllocationRequest) -> None:
        return None

    def downtimes(self, run: Commands, request: AllocationRequest) -> list[Downtime]:
        return []


def _parse(output: str) -> list[ListedJob]:
    return [ListedJob(BatchId(pid), name, BatchState.RUNNING, "running") for pid, name in _PROCESS.findall(output)]
