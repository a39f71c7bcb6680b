"""The commands that read the ledger. test_connected.py has them for connected nodes."""

import json
import re
import subprocess
import time

import pytest
from dirq.QueueSimple import QueueSimple
from gated import Gated
from levers import held_attempts, trace_command

from condor_hooks.accounting.apel import HEADER
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import SPLIT

both_series = pytest.mark.both_series
QUEUE = "/var/spool/apel/outgoing"
KNOBS = """CONDOR_HOOKS_ACCOUNTING_VO = AcctGroup
CONDOR_HOOKS_ACCOUNTING_APEL_SITE = DEMO-GRID
CONDOR_HOOKS_ACCOUNTING_APEL_CONSTRAINT = stringListMember(AcctGroup, "busy, evicted")
CONDOR_HOOKS_SITE_DEMO_SLOT_ATTRS @=end
    ApelSpecs = [HEPscore23 = 15.2; HEPSPEC = 14.0]
    ApelScaling = 1.25
@end"""
BURN = "python3 -c 'import time\nwhile time.process_time() < 2: pass'"


@pytest.fixture(scope="module")
def jobs(pool, faults):
    """One has used two seconds of CPU time on two cores, and outlived the daemon. The other was evicted once."""
    pool.configure(KNOBS)
    pool.settle()
    wait_for("the slots' scores", lambda: [slot.get("ApelScaling") for slot in pool.slots()] == [1.25] * 2)
    commands = "accounting_group = busy\nrequest_cpus = 2\njob_machine_attrs = ApelSpecs, ApelScaling"
    busy, evicted = Gated(pool, commands, before=BURN), Gated(pool, "accounting_group = evicted", first="cn2")
    for job in (busy, evicted):
        job.running()
    evicted.job.command("condor_vacate_job")
    evicted.running(2)
    evicted.finish(starts=2)
    faults.kill_daemon()
    busy.finish()
    yield busy.job, evicted.job
    pool.configure()


def usage(pool, *options):
    return json.loads(pool.bridge.run("condor-hooks", "usage", "--json", "--period", "year", *options))


def test_core_hours_agree_with_the_schedds_history_across_a_crash(pool, jobs):
    rows = {row["vo"]: row for row in usage(pool)}
    busy, evicted, (ad,) = rows["busy"], rows["evicted"], jobs[0].history()
    assert (busy["site"], busy["attempts"], busy["wasted_core_hours"]) == ("DEMO", 1, 0)
    assert 3600 * busy["used_core_hours"] == pytest.approx(ad["RemoteUserCpu"] + ad["RemoteSysCpu"], abs=2)
    assert 2 <= 3600 * busy["used_core_hours"] < 3600 * busy["claimed_core_hours"] < 3600 * busy["allocated_core_hours"]
    # The attempt lies within the shadow's life, and holds all of the job's on the node.
    assert 3600 * busy["claimed_core_hours"] <= 2 * (ad["RemoteWallClockTime"] + 1)
    assert busy["claimed_core_hours"] > 2 * (evicted["claimed_core_hours"] - evicted["wasted_core_hours"])
    assert evicted["attempts"] == 2 and 0 < evicted["wasted_core_hours"] < evicted["claimed_core_hours"]


def test_allocated_hours_are_those_of_the_nodes_that_are_held(pool, jobs):
    until = time.time()
    since, until = (time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(until - ago)) for ago in (3, 0))
    (row,) = usage(pool, "demo", "--by", "node-type", "--since", since, "--until", until)
    assert (row["node_type"], round(3600 * row["allocated_core_hours"], 1)) == ("DEFAULT", 2 * 8 * 3)


def test_apel_gets_each_attempt_once_as_the_owner_of_its_queue(pool, jobs):
    bridge = pool.bridge
    refused = bridge.attempt("condor-hooks", "apel")
    assert refused.returncode == 1 and "APEL_DIRECTORY" in refused.stderr
    bridge.run("install", "-d", "-o", "nobody", QUEUE)
    try:
        shown = bridge.run("condor-hooks", "apel", "--dry-run")
        assert [bridge.run("condor-hooks", "apel").split()[-1] for _ in range(2)] == ["3", "0"]
        messages = [bridge.path(f"{QUEUE}/{name}").read_text() for name in QueueSimple(str(bridge.path(QUEUE)))]
        assert HEADER + "".join(message.removeprefix(HEADER) for message in messages) == shown
        assert not bridge.find(QUEUE, "!", "-user", "nobody")
        assert bridge.run("condor-hooks", "apel", "--republish", "2020-01").split()[-1] == "3"
    finally:
        bridge.run("rm", "-r", QUEUE)
    records = [dict(re.findall(r"(?m)^(\w+): (.*)", text)) for text in shown.split("%%\n")[:-1]]
    assert [record["VO"] for record in records] == ["evicted", "evicted", "busy"]
    expected = {"Site": "DEMO-GRID", "LocalUserId": "alice", "Processors": "2", "ServiceLevel": "15.2"}
    assert expected.items() <= records[-1].items()
    assert records[-1]["LocalJobId"].startswith(jobs[0].history()[0]["GlobalJobId"])


@both_series
def test_the_history_has_what_htcondor_ce_apel_reads_of_the_slot(jobs):
    scores = "MachineAttrApelSpecs0.'HEPSPEC' / 7.0", "MachineAttrApelScaling0"
    assert jobs[0].command("condor_history", "-limit", "1", "-af", *scores).split() == ["2.0", "1.25"]


@both_series
def test_logs_tells_each_attempt_from_both_sides_in_order(pool, jobs):
    busy, evicted = (pool.bridge.run("condor-hooks", "logs", job.id + ".0") for job in jobs)
    in_order = [
        r"bridge +attempt \w+ begins with 1 core on cn2 of DEMO",
        "node +the input is unpacked, and the job starts",
        "bridge +the starter tells the job to stop",
        "node +the job has ended",
        "the attempt is over, .*: stopped",
        r"attempt \w+ begins",
        "node +the output is on the shared filesystem",
        "the attempt is over, .*: exited 0",
    ]
    assert re.search(r"(.|\n)*".join(in_order), evicted)
    assert "Configuration read" in busy
    whole = pool.bridge.run("condor-hooks", "logs", "--starter", jobs[0].id)
    assert re.findall(r"starter  Starting .* with ID: ([0-9.]+)", whole) == [f"{jobs[0].id}.0"]
    assert whole.index("the job has ended") < whole.index("starter  Process exited")


@pytest.mark.parametrize(
    ("words", "user", "problem"),
    [
        ("logs 999999.0", "root", "no attempt at the job 999999.0"),
        ("usage NOWHERE", "root", "has never served 'NOWHERE'"),
        ("usage", "nobody", "run this as root"),
        ("trace DEMO --token /nonexistent", "root", "cannot read the token"),
        ("trace DEMO --token /etc/hostname --node-type big", "root", "no node type 'BIG'"),
        ("trace DEMO --token /etc/hostname", "root", "condor_submit failed"),
    ],
)
def test_a_mistake_gets_one_line(pool, words, user, problem):
    done = pool.bridge.attempt("runuser", "-u", user, "--", "condor-hooks", *words.split())
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and problem in done.stderr


@both_series
def test_an_attempt_that_ends_in_a_hold_is_wasted_and_its_story_says_why(idle):
    idle.rig["storage"].run("install", "-d", "-m", "555", "/data/closed")
    cases = {
        "transfer_output_files = absent": "absent",
        "transfer_output_files = result\noutput_destination = scp://storage/data/closed/x": "closed",
        'transfer_output_files = result\ntransfer_output_remaps = "result=/root/result"': "Permission denied",
        "max_transfer_output_mb = 1": "output failed",
        "executable = /nonexistent/program\ntransfer_executable = false": "/nonexistent/program",
    }
    endings, (row,) = held_attempts(idle, cases, SPLIT)
    assert [said in ending for said, ending in zip(cases.values(), endings)] == [True] * 5, endings
    assert (row["owner"], row["attempts"]) == ("alice", 5) and row["wasted_core_hours"] == row["claimed_core_hours"] > 0


def traces(pool):
    return pool.ap.run("condor_q", "-all", "-constraint", 'JobBatchName == "condor-hooks-trace"', "-af", "ClusterId")


@pytest.mark.both_series(release=True)
def test_a_trace_times_each_step_of_a_real_job_and_leaves_nothing(idle):
    lines = idle.bridge.run(*trace_command(idle)).splitlines()[1:]
    steps = [(float(line[:9]), float(line[9:18]), line[31:]) for line in lines if "waiting" not in line]
    in_order = "is in the queue.*has a slot.*begins with.*the job starts.*exited 0.*has completed.*ran on cn[12]"
    assert re.search(in_order, " ".join(text for _, _, text in steps))
    assert steps[-1][0] == pytest.approx(sum(step for _, step, _ in steps), abs=0.1) and steps[-1][0] > 0
    wait_for("the job to leave the queue", lambda: not traces(idle))
    assert not [*idle.bridge.path("/var/lib/condor-hooks/bridge").glob("trace.*")]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--append", "request_cpus = 99", "--timeout", "2s"], "stuck after 2 s, waiting for a match"),
        (["--append", "on_exit_hold = true"], "is held: .*OnExitHold"),
        (["--append", "executable = /bin/false"], "has ended with exit code 1"),
    ],
)
def test_a_trace_says_where_its_job_is_stuck_and_removes_it(idle, options, problem):
    done = idle.bridge.attempt(*trace_command(idle), *options)
    assert done.returncode == 1 and re.search(problem, done.stderr)
    wait_for("the job to leave the queue", lambda: not traces(idle))


def test_a_trace_that_is_interrupted_removes_its_job(idle):
    command = idle.bridge.argv([*trace_command(idle), "--append", "request_cpus = 99"])
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trace:
        assert any("is in the queue" in line for line in trace.stdout)
        idle.bridge.kill("TERM", idle.bridge.pids("python.* trace DEMO"))
        assert trace.wait() == 130
    wait_for("the job to leave the queue", lambda: not traces(idle))


def test_a_trace_says_why_there_is_no_node(site):
    def said():
        return site.bridge.attempt(*trace_command(site), "--node-type", "more", "--timeout", "1s").stderr

    site.bridge.run("condor-hooks", "pause", "DEMO")
    try:
        site.configure(NODE_TYPES="DEFAULT, MORE", TYPE_MORE_ALLOCATIONS=1, MAX_ALLOCATIONS=3)
        site.wait_for_note("paused", "MORE")
        assert re.search("waiting for an allocation to be submitted: MORE: .*paused", said())
    finally:
        site.bridge.run("condor-hooks", "resume", "DEMO")
    wait_for("a third allocation", lambda: "pending" in [held["state"] for held in site.status()["allocations"]])
    assert re.search(r"waiting for the batch system: its job \d+ is pending", said())
    site.configure()
    wait_for("it to go", lambda: len(site.allocations()) == len(site.status()["allocations"]) == 2)
