"""Jobs that a factory submits to a gateway's CE, and the fixture that starts the gateways."""

import contextlib
import json
import re
import secrets
from dataclasses import dataclass

from condor_hooks.testbed import gateways
from condor_hooks.testbed.gateways import BATCH, Gateway
from condor_hooks.testbed.host import wait_for

IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
SPOOLING = 16
# Every job says where it ran, and with which marks.
REPORT = (
    'grep -E "^(Name|Arch|AssignedGPUs|GLIDEIN_CMSSite) =" "$_CONDOR_MACHINE_AD"\n'
    'grep -E "^(Owner|RouteName|CondorHooksRoute|CondorHooksReroutedFrom) =" "$_CONDOR_JOB_AD"\n'
    "env | sed -nE 's/^(GATEWAY|MINE|CONDOR_HOOKS_REROUTED_FROM)=(.*)/\\1 = \"\\2\"/p'\n"
)


@contextlib.contextmanager
def running(pool):
    try:
        yield gateways.start(pool.rig)
    finally:
        pool.rig.heal()
        gateways.stop(pool.rig)


def knobs(**routes):
    """The configuration of routes that are given as name={"KNOB": value}."""
    lines = [
        f"CONDOR_HOOKS_ROUTE_{name}_{knob} = {value}" for name, own in routes.items() for knob, value in own.items()
    ]
    return "\n".join([f"CONDOR_HOOKS_ROUTES = {', '.join(routes)}", *lines, ""])


@dataclass
class Job:
    ce: Gateway
    folder: str
    id: str = ""

    def attempt(self, *command, stdin=""):
        """Run a tool as the submitter, who has only the token if there is one."""
        token = ["BEARER_TOKEN_FILE=token", "_condor_SEC_CLIENT_AUTHENTICATION_METHODS=SCITOKENS"]
        environment = token if self.ce.host.path(f"{self.folder}/token").exists() else []
        return self.ce.host.attempt("env", "-C", self.folder, *environment, *command, user="alice", stdin=stdin)

    def run(self, *command, stdin=""):
        done = self.attempt(*command, stdin=stdin)
        assert done.returncode == 0, done.stderr + done.stdout
        return done.stdout

    @property
    def ad(self):
        (ad,) = self.ce.ads("condor_q", self.id)
        return ad

    def copies(self):
        return self.ce.ads(*BATCH, "condor_q", "-all", "-const", f'RoutedFromJobId == "{self.id}"')

    def copy(self):
        return wait_for(f"job {self.id} to be routed", self.copies)[0]

    def wait(self, status):
        def reached():
            ad = self.ad
            spooling = ad["JobStatus"] == HELD and ad["HoldReasonCode"] == SPOOLING
            passing = spooling or ad.get("HoldCopiedFromTargetJob")  # until the held copy has been removed
            assert passing or ad["JobStatus"] in (status, IDLE, RUNNING, COMPLETED), ad.get("HoldReason")
            assert ad["JobStatus"] != COMPLETED or status == COMPLETED, "the job has run"
            done = status != COMPLETED or ad.get("Managed") == "ScheddDone"
            return ad["JobStatus"] == status and done and not spooling and ad

        return wait_for(f"status {status} of job {self.id}", reached, every=0.5)

    def result(self):
        """What the job has reported, once it has completed and its submitter has fetched the output."""
        out = self.ce.host.path(f"{self.folder}/out")
        if not out.exists() or not out.read_text():
            self.wait(COMPLETED)
            self.run("condor_transfer_data", self.id)
        return {name: json.loads(value) for name, value in re.findall(r"(?m)^(\w+) = (.*)", out.read_text())}


def prepare(ce, commands="", token=None, script="", files=None):
    job = Job(ce, f"/home/alice/{secrets.token_hex(4)}")
    description = (
        "executable = job.sh\noutput = out\nerror = err\nshould_transfer_files = yes\nrequest_memory = 100\n"
        f"leave_in_queue = JobStatus == 4\n{commands}\nqueue\n"
    )
    texts = {"job.sh": f"#!/bin/bash\n{REPORT}{script}\n", "job.sub": description, **(files or {})}
    for name, text in {**texts, **({"token": token} if token else {})}.items():
        ce.host.write(f"{job.folder}/{name}", text, 0o700)
    ce.host.run("chown", "-R", "alice:", job.folder)
    return job


def submit(ce, commands="", token=None, script="", files=None):
    job = prepare(ce, commands, token, script, files)
    job.id = job.run("condor_submit", "-terse", "-spool", "job.sub").split()[0]
    return job


def until_released(ce, name):
    """A script that waits, and the action that ends its wait."""
    return f"until [ -e /tmp/{name} ]; do sleep 0.2; done", lambda: ce.host.write(f"/tmp/{name}", "")


def wait_for_polls(ce, polls=3):
    """Until the router has looked at all idle jobs this often."""

    def count():
        return ce.router_log().count("Checking for candidate jobs")

    before = count()
    wait_for("the router's polls", lambda: count() >= before + polls)
