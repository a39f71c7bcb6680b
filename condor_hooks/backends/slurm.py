"""Slurm."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Collection, Mapping

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, ListedJob, slurm_nodes, slurm_options
from condor_hooks.backends.batch import NAME_START, BatchJob, given_name, read_launcher, states, the_only, unanswered
from condor_hooks.backends.commands import Commands, EnvironmentRules
from condor_hooks.backends.slurm_nodes import fields_of, gpus_in, on
from condor_hooks.backends.slurm_resizing import SlurmResizer
from condor_hooks.common.errors import Error
from condor_hooks.ssh import LinkDown

_SUSPENDED, _CANCELLED, _REVOKED = "SUSPENDED S STOPPED ST", "CANCELLED CA PREEMPTED PR", ("REVOKED", "RV")
_STATES = states(
    {
        BatchState.PENDING: "PENDING PD CONFIGURING CF REQUEUED RQ REQUEUE_FED RF REQUEUE_HOLD RH RESV_DEL_HOLD RD "
        "SPECIAL_EXIT SE POWER_UP_NODE EXPEDITING",
        BatchState.RUNNING: f"RUNNING R RESIZING RS SIGNALING SI {_SUSPENDED}",
        BatchState.ENDED: "BOOT_FAIL BF COMPLETED CD COMPLETING CG DEADLINE DL FAILED F LAUNCH_FAILED NODE_FAIL NF "
        f"OUT_OF_MEMORY OOM STAGE_OUT SO TIMEOUT TO {_CANCELLED}",
    }
)
# Marks at both ends tell our lines from a login banner, and a whole line from one cut short.
_BRIEF = "--format=allocation:%i:%T:%j:end"
# The columns of squeue, and the names that scontrol has for them.
_DETAILS = {"StartTime": "StartTime", "NumNodes": "NumNodes", "NumCPUs": "NumCPUs", "NodeList": "NodeList"}
_DETAILS |= {
    "tres-alloc": "AllocTRES",
    "tres-per-node": "TresPerNode",
    "tres-per-job": "TresPerJob",
    "tres-per-task": "TresPerTask",
    "Reason": "Reason",
}
_FULL = "--Format=UserId:0:allocation:,JobID:0:,State:0:,Name:0:end@," + ":0@,".join(_DETAILS) + ":0@end"
_LINE = re.compile(r"allocation:(\d+):([^:\n]+):([^:\n]*):end(?:@(.*)@end)?")
_SPOKEN_ID = re.compile(r"Submitted batch job (\d+)(?: on cluster ([\w.-]+))?")
_BARE_ID = re.compile(r"^(\d+)(?:;([\w.-]+))?\s*$", re.MULTILINE)
_FORGOTTEN = "Invalid job id specified"
_FILTERS = r"(SQUEUE|SCANCEL|SCONTROL|SINFO)_\w+|SLURM_(CLUSTERS|JSON|YAML)"
# A profile may choose the account, the partition and the like. The others break an allocation, or clash with options.
_HARMFUL = (
    r"SBATCH_(ARRAY_INX|INPUT|REQUEUE|SIGNAL|WAIT)"
    r"|SLURM_(CPUS_PER|GPUS|JOB_?ID|MEM_PER|NPROCS|NTASKS|TRES)\w*"
)


class Slurm:
    launcher = read_launcher("slurm.sh")
    environment = EnvironmentRules(
        {**dict.fromkeys(["scancel", "scontrol", "sinfo", "squeue"], _FILTERS), "sbatch": _HARMFUL},
        # Any other form of a time is in a zone that Slurm does not name.
        {program: {"SLURM_TIME_FORMAT": "%s"} for program in ("scontrol", "squeue")},
        {"--gres=.*gpu": r"SBATCH_(GPUS(_PER_\w+)?|TRES_PER_TASK)"},
    )
    queues_the_impossible = False
    conflicts = staticmethod(slurm_options.conflicts)
    partition = staticmethod(slurm_nodes.partition)
    downtimes = staticmethod(slurm_nodes.downtimes)

    def submit_commands(self, job: BatchJob, request: AllocationRequest) -> list[list[str]]:
        # Of two values for an option sbatch takes the last: the site may change those before its own.
        return [
            [
                *("sbatch", "--exclusive", "--no-kill"),
                *([f"--time-min={math.ceil(request.least_seconds / 60)}"] if request.least_seconds else []),
                *request.options,
                *slurm_options.resources(request),
                *([f"--partition={request.partition}"] if request.partition else []),
                *on(request.cluster),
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

    def listing(self, run: Commands, clusters: Collection[str]) -> list[ListedJob]:
        """One cluster at a time, since squeue hides the failure of one among several."""
        # A job that is listed twice keeps the name of its cluster.
        jobs = [job for cluster in sorted({*clusters} - {""}) for job in _squeue(run, cluster)]
        jobs += _default_listing(run) if "" in clusters else []
        # In a federation every cluster has a copy of a job, and all are revoked but the one that runs.
        real = [job for job in jobs if job.word not in _REVOKED]
        if {job.name for job in jobs} - {job.name for job in real}:
            real += [job for job in _squeue(run, "", "--federation") if job.word not in _REVOKED]
        listed = {job.name for job in real}
        return real + [job for job in jobs if job.name not in listed]

    def look_up(self, run: Commands, name: str, batch_id: BatchId) -> ListedJob | None:
        """squeue prints nothing for a job that a filter hides, and fails for one that Slurm has forgotten."""
        done = run.attempt(*_squeue_command(batch_id.cluster, f"{_BRIEF}:%Z", f"--jobs={batch_id.id}"))
        if _FORGOTTEN in done.stderr + done.stdout:
            return None
        for job in _parse(run, done.stdout, batch_id.cluster):
            if job.batch_id == batch_id and name in given_name(name, job.name, done.stdout):
                return dataclasses.replace(job, name=name)
        done = run.attempt("scontrol", *on(batch_id.cluster), "--oneliner", "show", "job", batch_id.id)
        if _FORGOTTEN in done.stderr + done.stdout:
            return None
        fields = fields_of(done.stdout[done.stdout.find("JobId=") :])
        if "JobState" not in fields or fields.get("JobId") != batch_id.id:
            return unanswered(name, batch_id)
        name = given_name(name, fields.get("JobName", name), fields.get("WorkDir", ""))
        return _job(run, batch_id, name, fields["JobState"], fields)

    def resizer(self, run: Commands) -> SlurmResizer:
        return SlurmResizer(run)

    def cancel_command(self, batch_id: BatchId) -> list[str]:
        return ["scancel", *on(batch_id.cluster), batch_id.id]


def _default_listing(run: Commands) -> list[ListedJob]:
    """The profile may send sbatch to other clusters than the login host's own, which then need not answer."""
    named = run.environment.get("SLURM_CLUSTERS") or run.environment.get("SBATCH_CLUSTERS", "")
    clusters, jobs, errors = sorted({"", *named.split(",")} - {"all"}, reverse=True), [], []
    for cluster in clusters:
        try:
            jobs += _squeue(run, cluster)
        except LinkDown:
            raise
        except Error as error:
            errors.append(error)
    if len(errors) == len(clusters):
        raise errors[0]
    return jobs


def _squeue_command(cluster: str, *options: str) -> list[str]:
    return ["squeue", "--me", "--all", "--noheader", "--states=all", *options, *on(cluster)]


def _squeue(run: Commands, cluster: str, *options: str) -> list[ListedJob]:
    full, brief = (_squeue_command(cluster, columns, *options) for columns in (_FULL, _BRIEF))
    return _parse(run, run.either(full, brief), cluster)


def _parse(run: Commands, output: str, cluster: str) -> list[ListedJob]:
    keys = _DETAILS.values()
    return [
        _job(run, BatchId(number, cluster), name, word, dict(zip(keys, rest.split("@", len(keys) - 1))))
        for number, word, name, rest in _LINE.findall(output)
    ]


def _job(run: Commands, batch_id: BatchId, name: str, word: str, details: Mapping[str, str]) -> ListedJob:
    def number(key: str) -> int:
        return int(details[key]) if details.get(key, "").isdecimal() else 0

    first = word.partition(" ")[0]
    state = _STATES.get(first, BatchState.UNKNOWN)
    job = ListedJob(batch_id, name, state, word, suspended=first in _SUSPENDED.split())
    job = dataclasses.replace(job, cancelled=first in _CANCELLED.split())
    if state is BatchState.PENDING:
        reason = details.get("Reason", "")
        return dataclasses.replace(job, reason=reason if reason != "None" else "", expected_start=number("StartTime"))
    if "NodeList" not in details or state is BatchState.UNKNOWN:
        return job
    if state is BatchState.ENDED and details["NodeList"] in ("", "(null)") and first not in ("COMPLETING", "CG"):
        return dataclasses.replace(job, ran=False)
    if state is BatchState.ENDED:  # The counts fall as the nodes are freed.
        return dataclasses.replace(job, ran=True)
    nodes, gpus = number("NumNodes"), gpus_in(details.get("AllocTRES", ""))
    asked = nodes * gpus_in(details.get("TresPerNode", "")) or gpus_in(details.get("TresPerJob", ""))
    if (asked or "gpu" in details.get("TresPerTask", "")) and not gpus and NAME_START in name:
        # squeue has the allocated GPUs only where the centre accounts for them. A whole node comes with all of its own.
        shown = run.remembered("scontrol", *on(batch_id.cluster), "--details", "show", "job", batch_id.id)
        gpus = gpus_in(fields_of(shown or "").get("JOB_GRES", ""))
    return dataclasses.replace(job, nodes=nodes, cores=number("NumCPUs"), gpus=gpus or asked)
