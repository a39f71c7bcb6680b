"""A job that runs until the test lets it finish."""

import re
import secrets

from condor_hooks.protocol.layout import NodeId
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import HELD, RENDEZVOUS, TERMINATED

ROOT = f"{RENDEZVOUS}/bridge.testbed.test.DEMO"
# Like many real jobs, it exits with 0 when it is told to stop.
SCRIPT = """trap 'exit 0' TERM
{before}
hostname -s >>{marks}.starts
until [ -e {marks}.gate -o -e {marks}.gate.$(hostname -s) ]; do sleep 0.1; done
{then}
echo done on $(hostname -s)"""


def first_on(node):
    if node is None:
        return ""
    return f'requirements = CondorHooksNode == "{node}" || (NumShadowStarts > 0) =?= true'


def node_and_phase(job):
    return job.command("condor_q", "-af", "ChirpCondorHooksNode", "ChirpCondorHooksPhase").strip()


class Gated:
    def __init__(self, pool, commands="", then="", first="cn1", before="", **options):
        self.pool, self.marks = pool, f"/gpfs/projects/demo/{secrets.token_hex(4)}"
        commands = f"{first_on(first)}\n{commands}"
        self.job = pool.submit(
            SCRIPT.format(marks=self.marks, before=before.format(marks=self.marks), then=then), commands, **options
        )

    @property
    def starts(self):
        path = self.pool.login.path(f"{self.marks}.starts")
        return path.read_text().split() if path.exists() else []

    def running(self, times=1):
        """Wait for a start, and return its node."""
        wait_for(f"start {times} of job {self.job.id}", lambda: len(self.starts) >= times, every=0.05)
        return self.starts[times - 1]

    def shows(self, node, phase):
        wait_for(f"the phase {phase} on {node}", lambda: node_and_phase(self.job) == f"{node} {phase}")

    def open(self, node=""):
        self.pool.login.write(f"{self.marks}.gate{node and '.'}{node}", "")

    def attempt(self):
        """The node and the id of the latest attempt."""
        pattern = rf"#{self.job.id}\.0#\d+ begins on (\w+)-(\w+) as attempt (\w+)"
        host, allocation, attempt = re.findall(pattern, self.pool.bridge_log())[-1]
        return NodeId(allocation, host), attempt

    def finish(self, starts=1):
        """The job completes once, with the output of its last start, and was never held."""
        self.open()
        self.job.wait(reruns=starts != 1)
        assert self.job.read() == f"done on {self.starts[-1]}\n"
        assert (self.job.history()[0]["ExitCode"], self.job.count(TERMINATED), self.job.count(HELD)) == (0, 1, 0)
        assert starts is None or len(self.starts) == starts
