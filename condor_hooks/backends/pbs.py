"""PBS Professional and OpenPBS."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Collection

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, ListedJob, pbs_nodes, pbs_options
from condor_hooks.backends.batch import (
    NAME_START,
    BatchJob,
    account_name,
    given_name,
    read_launcher,
    states,
    the_only,
    unanswered,
)
from condor_hooks.backends.commands import Commands, EnvironmentRules

# In state E, PBS has yet to deliver its own log into the allocation's folder.
_STATES = states({BatchState.PENDING: "Q H W T", BatchState.RUNNING: "R B E S U", BatchState.ENDED: "F X"})
_ID = re.compile(r"^(\d+\.[A-Za-z][\w.-]*)\s*$", re.MULTILINE)
_ROW = re.compile(r"^(\d+)\.[A-Za-z]\S* +\S+ +\S+ +\S+ ", re.MULTILINE)
# How qstat exits. It still prints the other jobs.
_FINISHED, _UNKNOWN = 35, 153
_DELETED, _COMPLETED = "91", "92"  # a finished job's substates
_PER_QUERY = 500


class Pbs:
    launcher = read_launcher("pbs.sh")
    environment = EnvironmentRules(needed={program: {"TZ": "UTC"} for program in ("pbs_rstat", "qstat")})
    queues_the_impossible = True
    conflicts = staticmethod(pbs_options.conflicts)
    partition = staticmethod(pbs_nodes.partition)
    downtimes = staticmethod(pbs_nodes.downtimes)

    def submit_commands(self, job: BatchJob, request: AllocationRequest) -> list[list[str]]:
        seconds = math.ceil(request.seconds)
        return [
            [
                *("qsub", "-m", "n"),
                *pbs_options.with_resources(request),
                *(["-q", request.partition] if request.partition else []),
                # PBS copies this file when the job has ended, over any that has its name.
                *("-N", job.name, "-r", "n", "-S", "/bin/sh", "-j", "oe", "-o", job.batch_log),
                *("-l", f"walltime={seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"),
                job.script,
            ]
        ]

    def submitted_id(self, output: str) -> BatchId | None:
        return the_only([BatchId(found) for found in _ID.findall(output)])

    def listing(self, run: Commands, clusters: Collection[str]) -> list[ListedJob]:
        """The table cuts names short, and the JSON is not valid when a job's environment has a backslash."""
        user = ["-u", account_name(run)]
        # PBS 18 and 19 refuse -w without -a.
        ids = _ROW.findall(run.either(["qstat", "-w", "-a", *user], ["qstat", "-w", *user]))
        return [
            job
            for start in range(0, len(ids), _PER_QUERY)
            for job in _parse(run, run("qstat", "-f", *ids[start : start + _PER_QUERY], also=(_FINISHED, _UNKNOWN)))
        ]

    def look_up(self, run: Commands, name: str, batch_id: BatchId) -> ListedJob | None:
        done = run.attempt("qstat", "-f", batch_id.id)
        if done.returncode == _UNKNOWN or "Unknown Job Id" in done.stderr:
            return None
        if done.returncode == _FINISHED or "Job has finished" in done.stderr:
            finished = ListedJob(batch_id, name, BatchState.ENDED, "F")
            return next(iter(_parse(run, run.optional("qstat", "-x", "-f", batch_id.id) or "", name)), finished)
        return next(iter(_parse(run, done.stdout, name)), unanswered(name, batch_id))

    def resizer(self, run: Commands) -> None:
        """A job can only end whole."""

    def cancel_command(self, batch_id: BatchId) -> list[str]:
        return ["qdel", batch_id.id]


def _parse(run: Commands, output: str, sought: str = "") -> list[ListedJob]:
    found = pbs_nodes.records(output, r"Job Id: (\d+\.[\w.-]+)")
    for attributes in found.values() if sought else ():
        attributes["Job_Name"] = given_name(sought, attributes.get("Job_Name", ""), attributes.get("Output_Path", ""))
    return [_job(run, BatchId(number), attributes) for number, attributes in found.items()]


def _job(run: Commands, batch_id: BatchId, attributes: pbs_nodes.Attributes) -> ListedJob:
    word = attributes.get("job_state", "")
    state = _STATES.get(word, BatchState.UNKNOWN)
    if word == "M" and attributes.get("substate") == _COMPLETED:  # at the server to which it was moved
        return ListedJob(batch_id, attributes.get("Job_Name", ""), BatchState.ENDED, word)
    job = ListedJob(batch_id, attributes.get("Job_Name", ""), state, word)
    if state is BatchState.PENDING:
        start = attributes.get("estimated.start_time") or attributes.get("Execution_Time", "")
        reason = attributes.get("comment", "held" if word == "H" else "").removeprefix("Not Running: ")
        return dataclasses.replace(job, reason=reason, expected_start=pbs_nodes.moment(start) if run.environment else 0)
    if state is BatchState.ENDED:
        return dataclasses.replace(job, ran="stime" in attributes, cancelled=attributes.get("substate") == _DELETED)
    asked = (attributes.get(f"Resource_List.{name}", "") for name in ("nodect", "ncpus", "ngpus"))
    nodes, cores, gpus = (int(text) if text.isdecimal() else 0 for text in asked)
    nodes = len({host.partition("/")[0] for host in attributes.get("exec_host", "").split("+") if host}) or nodes
    if NAME_START in job.name and (held := pbs_nodes.held_by(run, attributes)):
        cores, gpus = held.cpus, held.gpus
    return dataclasses.replace(
        job, nodes=nodes, cores=cores, gpus=gpus, suspended=word in ("S", "U"), ending=word == "E"
    )
