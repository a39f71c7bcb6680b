"""What tests of provisioning do to the supercomputer, each undone at the end of its block."""

import contextlib
import json
import re
import time

from condor_hooks.testbed.host import wait_for


@contextlib.contextmanager
def queue_stalled(pool, partition="main"):
    pool.login.run("scontrol", "update", f"PartitionName={partition}", "State=DOWN")
    try:
        yield
    finally:
        pool.login.run("scontrol", "update", f"PartitionName={partition}", "State=UP")


@contextlib.contextmanager
def extra_file(host, path, text, mode=0o755):
    host.write(path, text, mode)
    try:
        yield
    finally:
        host.path(path).unlink()


def wrapper(pool, command, script):
    """A site's own script in front of a Slurm command, which is $real to it."""
    return extra_file(pool.login, f"/usr/local/bin/{command}", f"#!/bin/bash\nreal=/usr/bin/{command}\n{script}\n")


def cycles(pool, count):
    """Wait until the provisioner has been through this many more cycles."""
    path = pool.bridge.path("/var/lib/condor-hooks/bridge/DEMO.status")
    for _ in range(count + 1):
        now = time.time()
        wait_for("a cycle", lambda now=now: path.stat().st_mtime > now, every=0.05)


def end_idle_timeout(pool):
    """Have allocations that nothing needs go at once. If set from the start, this could prevent a first match."""
    pool.configure(pool.bridge.path("/etc/condor/config.d/99-experiment.conf").read_text(), IDLE_TIMEOUT="1s")


def from_zero_to_zero(pool, faults, allocations, commands="", **options):
    """Jobs bring allocations, and within a minute of the last job nothing is left. Returns where they ran."""
    assert not pool.allocations()
    began = time.time()
    job = pool.submit("sleep 4; hostname -s", f"request_cpus = 4\n{commands}", **options)
    job.wait(times=options["jobs"])
    wait_for("zero again", lambda: not (pool.allocations() or pool.slots() or faults.leftovers()))
    assert [one["action"] for one in pool.decisions(began)].count("submit") == allocations
    return {job.read(f"out.{number}").strip() for number in range(options["jobs"])}


def trace_command(pool):
    pool.bridge.write("/root/alice.token", pool.ap.run("condor_token_fetch", "-lifetime", "600", user="alice"), 0o600)
    return ["condor-hooks", "trace", "DEMO", "--token", "/root/alice.token"]


def held_attempts(pool, cases, site):
    """Run a job that is held for each set of submit commands. Gives the end of each one's story, and their usage."""

    def ending(job):
        story = pool.bridge.attempt("condor-hooks", "logs", job.id).stdout
        found = re.search("the attempt is over, .*?: (hold .*)", story)
        return found and found[1]

    group = f"held{time.time_ns()}"
    script = "head -c 3000000 /dev/zero >result"
    jobs = [pool.submit(script, f"accounting_group = {group}\n{commands}", site=site) for commands in cases]
    for job in jobs:
        wait_for("the hold", lambda job=job: job.command("condor_q", "-af", "JobStatus").strip() == "5")
    endings = [wait_for("the story to end in a hold", lambda job=job: ending(job)) for job in jobs]
    rows = json.loads(pool.bridge.run("condor-hooks", "usage", "--json", "--period=year", "--by=owner,group"))
    for job in jobs:
        job.command("condor_rm")
    return endings, [row for row in rows if row["group"] == group]
