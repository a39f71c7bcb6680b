"""Jobs as the stand-in for the schedd keeps them."""

import re
import secrets
import time

import classad2
from processes import wait_for

# What a job's log would show.
EXECUTE, EVICTED, TERMINATED, ABORTED, HELD = "execute", "evicted", "terminated", "aborted", "held"
_AD = {
    "JobUniverse": 5,
    "Owner": "alice",
    "Cmd": "job.sh",
    "Out": "out",
    "Err": "err",
    "Iwd": "/home/alice",
    "RequestCpus": 1,
    "RequestMemory": 128,
    "RequestDisk": 1024,
    "Requirements": True,
    "DESIRED_Sites": "DEMO",
}
# A job's sandbox lies in its node's scratch folder, so its place says where it really runs.
_NODE = "NODE=${PWD#*/scratch/}; NODE=${NODE%%/*}"
# Like many real jobs, it exits with 0 when it is told to stop.
_GATED = """trap 'exit 0' TERM
{before}
echo $NODE >>{marks}.starts
until [ -e {marks}.gate -o -e {marks}.gate.$NODE ]; do sleep 0.1; done
{then}
echo done on $NODE"""


def format_ad(attributes):
    return "".join(
        f"{name} = {classad2.quote(value) if isinstance(value, str) else value}\n" for name, value in attributes.items()
    )


def parse_ad(text):
    ad = classad2.parseOne(text.strip() or "Empty = true", classad2.ParserType.Old)
    return {name: ad.eval(name) for name in ad if name != "Empty"}


class Job:
    """A bash script, which finds its node's name in $NODE. `files` are its input, and `attributes` go into its ad.

    Its first run is on the node `first`, if that is given. With `hold` it waits for `release`.
    """

    def __init__(self, bridge, script, files=None, first=None, hold=False, cluster=None, **attributes):
        self.bridge, self.first, self.is_idle = bridge, first, not hold
        number = next(bridge.pool.job_numbers)
        self.id = f"{cluster}.{number}" if cluster else f"{number}.0"
        self.folder = bridge.folder / "jobs" / self.id  # has the input, and gets the output
        self.inputs = {"job.sh": f"#!/bin/bash\n{_NODE}\n{script}\n", **(files or {})}
        for name, content in self.inputs.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        (self.folder / "job.sh").chmod(0o755)
        self.ad = {**_AD, "GlobalJobId": f"ap.loopback.test#{self.id}#{int(time.time())}", **attributes}
        if "RequestDisk" not in attributes:  # HTCondor's default request follows the usage, and is no limit.
            self.ad.setdefault("DiskUsage", self.ad["RequestDisk"])
        self.events, self.nodes = [], []  # and the node of each run
        self.result = {}  # what the hook told the starter at the end of the last run
        self.chirps = {}  # the expressions that the hook has set through the starter
        self.notes, self.vacate_reason = [], ""  # the generic events in its log, and why it last was given back
        self.hold_reason, self.hold_codes, self.despite_problem = "", (6, 0), False
        self.is_leaving = self.is_cut_off = False
        self.next = None  # the only node that it matches
        self.elsewhere = ""  # a slot of another site in which it runs
        self.starter = None  # of the latest run
        bridge.pool.jobs.append(self)

    @property
    def place(self):
        """Its JobStatus and RemoteHost."""
        if self.elsewhere or (self.starter and not self.is_idle):
            return f"2 {self.elsewhere or f'slot1_1@{self.starter.node.name}@bridge'}"
        return "1 undefined"

    def count(self, event):
        return self.events.count(event)

    def wait(self, event=TERMINATED, times=1, reruns=False):
        """Wait for an event, and fail at once if the job ends, is held or is unexpectedly evicted instead."""
        last = {TERMINATED, HELD, ABORTED, *([] if reruns or event == EVICTED else [EVICTED])}
        wait_for(lambda: self.count(event) >= times or last & {*self.events}, f"job {self.id} to be {event}")
        assert self.count(event) >= times, f"job {self.id} was not {event}: {self.events} {self.hold_reason}"
        return self

    def read(self, name="out"):
        return (self.folder / name).read_text(encoding="utf-8")

    def release(self, despite_problem=False):
        """A match can be made just before a startd hears of its slot's problem."""
        self.despite_problem, self.is_idle = despite_problem, True

    def vacate(self):
        self.starter.stop(EVICTED)

    def remove(self):
        self.is_idle, self.is_leaving = False, True
        if self.starter is not None and self.starter.is_alive():
            self.starter.stop(ABORTED)
        else:
            self.events.append(ABORTED)

    def attempt(self):
        """The allocation, the node and the id of the latest attempt."""
        pattern = rf"#{re.escape(self.id)}#\d+ begins on (\w+)-(\w+) as attempt (\w+)"
        node, allocation, attempt = wait_for(lambda: re.findall(pattern, self.bridge.log()), "an attempt")[-1]
        return allocation, node, attempt

    def archive(self, suffix):
        """Where the latest attempt's input ("in") or output ("out") lies on the shared filesystem."""
        allocation, node, attempt = self.attempt()
        return self.bridge.rendezvous / allocation / f"{node}.data" / f"{attempt}.{suffix}"


class GatedJob(Job):
    """A job that runs until the test lets it finish."""

    def __init__(self, bridge, then="", before="", **options):
        self.marks = bridge.folder / "jobs" / secrets.token_hex(4)
        super().__init__(bridge, _GATED.format(marks=self.marks, before=before, then=then), **options)

    @property
    def starts(self):
        """The nodes on which its script has begun."""
        path = self.marks.with_suffix(".starts")
        return path.read_text().split() if path.exists() else []

    def running(self, times=1):
        """Wait for a start, and return its node."""
        wait_for(lambda: len(self.starts) >= times, f"start {times} of job {self.id}")
        return self.starts[times - 1]

    def open(self, node=""):
        self.marks.with_suffix(f".gate.{node}" if node else ".gate").touch()

    def finish(self, starts=1):
        """The job completes once, with the output of its last start, and was never held."""
        self.open()
        self.wait(reruns=starts != 1)
        assert self.read() == f"done on {self.starts[-1]}\n"
        assert (self.result["ExitCode"], self.count(TERMINATED), self.count(HELD)) == (0, 1, 0)
        assert starts is None or len(self.starts) == starts
