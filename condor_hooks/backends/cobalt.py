"""Cobalt. It gives out whole nodes, and has no way to ask for memory or to tell what a node has."""

from __future__ import annotations

import calendar
import math
import re
import time
from collections.abc import Collection

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, ListedJob
from condor_hooks.backends.batch import BatchJob, account_name, read_launcher, states, the_only, unanswered
from condor_hooks.backends.commands import Commands, EnvironmentRules

_HOLDS = "user_hold admin_hold dep_hold dep_fail maxrun_hold preempted"
_STATES = states(
    {
        BatchState.PENDING: f"queued starting {_HOLDS}",
        BatchState.RUNNING: "running preempting",
        BatchState.ENDED: "exiting killing done",
    }
)
_ID = re.compile(r"^(\d+)\s*$", re.MULTILINE)
_HEADER = "JobID:JobName:State"
# The ids are aligned to the right.
_JOB = re.compile(
    r"JobID: +(\d+)\s*\n +JobName *: (\S+)\s*\n +State *: (\w+) *\r?\n"
    r"(?: +Nodes *: (\d+)\s*\n)?(?: +Est_Start_Time *: (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d))?"
)
_COMPLAINT = re.compile(r"\b(error|fail(ed|ure)?|fatal|fault)\b", re.IGNORECASE)
_OVERRIDDEN = {
    "-n --nodecount": "set NODES instead",
    "-t --time": "set LIFETIME instead",
    "--jobname": "the bridge finds its allocations by their names",
    "--mode": "an allocation is a script",
    "--cwd": "an allocation starts in its own folder",
    "-o --output -e --error --debuglog": "the bridge reads an allocation's log in that allocation's folder",
}
_HARMFUL = {"-h --held": "keeps each allocation from starting", "-I --interactive": "asks for a terminal"}


class Cobalt:
    launcher = read_launcher("cobalt.sh")
    environment = EnvironmentRules(needed={"qstat": {"TZ": "UTC"}})
    queues_the_impossible = False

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

    def conflicts(self, request: AllocationRequest) -> list[str]:
        given = [found[0] for word in request.options if (found := re.match(r"--[\w-]+|-\w", word))]
        overridden = {**_OVERRIDDEN, **({"-q --queue": "PARTITION is set too"} if request.partition else {})}
        effects = {**{names: f"has no effect: {why}" for names, why in overridden.items()}, **_HARMFUL}
        return [f"{name} {effect}" for name in given for names, effect in effects.items() if name in names.split()]

    def submitted_id(self, output: str) -> BatchId | None:
        return the_only([BatchId(found) for found in _ID.findall(output)])

    def listing(self, run: Commands, clusters: Collection[str]) -> list[ListedJob]:
        command = ["qstat", "-l", "-u", account_name(run), "--header"]
        return _parse(run, run.either([*command, f"{_HEADER}:Nodes:Est_Start_Time"], [*command, _HEADER]))

    def look_up(self, run: Commands, name: str, batch_id: BatchId) -> ListedJob | None:
        """qstat exits 1 both for an id that it does not know and when it fails, but only then says why."""
        done = run.attempt("qstat", "-l", "--header", _HEADER, batch_id.id)
        if done.returncode == 1:
            complaints = {*filter(_COMPLAINT.search, done.stderr.splitlines())}
            if not complaints or complaints <= {*run.attempt("id").stderr.splitlines()}:  # the profile's own
                return None
        return next((job for job in _parse(run, done.stdout) if job.batch_id == batch_id), unanswered(name, batch_id))

    def resizer(self, run: Commands) -> None:
        """A job can only end whole."""

    def cancel_command(self, batch_id: BatchId) -> list[str]:
        return ["qdel", batch_id.id]

    def partition(self, run: Commands, request: AllocationRequest) -> None:
        return None

    def downtimes(self, run: Commands, request: AllocationRequest) -> None:
        return None


def _parse(run: Commands, output: str) -> list[ListedJob]:
    jobs = []
    for number, name, word, nodes, start in _JOB.findall(output):
        state = _STATES.get(word, BatchState.UNKNOWN)
        expected = start and run.environment and state is BatchState.PENDING
        jobs.append(
            ListedJob(
                BatchId(number),
                name,
                state,
                word,
                reason=word if word in _HOLDS.split() else "",
                expected_start=calendar.timegm(time.strptime(start, "%Y-%m-%d %H:%M:%S")) if expected else 0,
                nodes=int(nodes or 0) if state is BatchState.RUNNING else 0,
            )
        )
    return jobs
