"""PBS Professional and OpenPBS."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, Downtime, ListedJob, Partition
from condor_hooks.backends.batch import BatchJob, account_name, read_launcher, states, the_only
from condor_hooks.backends.commands import Commands, EnvironmentRules

# In state E, PBS has yet to deliver the log into the allocation's folder.
_STATES = states({BatchState.PENDING: "Q H W T", BatchState.RUNNING: "R B E", BatchState.ENDED: "F X"})
_ID = re.compile(r"^(\d+\.[A-Za-z][\w.-]*)\s*$", re.MULTILINE)
_ROW = re.compile(r"^(\d+)\.[A-Za-z]\S* +\S+ +\S+ +\S+ ", re.MULTILINE)
_JOB = re.compile(r"Job Id: (\d+\.[\w.-]+)\s*\n +Job_Name = (\S+)\s*\n(?:[ \t].*\n)*? +job_state = (\w+)\s*\n")
# Finished, and unknown. qstat still prints the other jobs.
_GONE = (35, 153)
_PER_QUERY = 500


class Pbs:
    launcher = read_launcher("pbs.sh")
    environment = EnvironmentRules()

    def submit_commands(self, job: BatchJob, request: AllocationRequest) -> list[list[str]]:
        seconds = math.ceil(request.seconds)
        chunk = f"ncpus={request.cpus}" + (f":ngpus={request.gpus}" if request.gpus else "")
        shape = {"select=": f"{request.nodes}:{chunk}", "place=": "scatter:excl"}
        ours = [name + value for name, value in shape.items() if not any(name in word for word in request.options)]
        return [
            [
                *("qsub", "-m", "n"),
                *(word for resource in ours for word in ("-l", resource)),
                *request.options,
                *(["-q", request.partition] if request.partition else []),
                *("-N", job.name, "-r", "n", "-S", "/bin/sh", "-j", "oe", "-o", job.log),
                *("-l", f"walltime={seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"),
                job.script,
            ]
        ]

    def submitted_id(self, output: str) -> BatchId | None:
        return the_only([BatchId(found) for found in _ID.findall(output)])

    def listing(self, run: Commands, clusters: Collection[str]) -> list[ListedJob]:
        """The table cuts names short, and the JSON is not valid when a job's environment has a backslash."""
        ids = _ROW.findall(run("qstat", "-w", "-u", account_name(run)))
        return [
            ListedJob(BatchId(number), name, _STATES.get(word, BatchState.UNKNOWN), word)
            for start in range(0, len(ids), _PER_QUERY)
            for number, name, word in _JOB.findall(run("qstat", "-f", *ids[start : start + _PER_QUERY], also=_GONE))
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
