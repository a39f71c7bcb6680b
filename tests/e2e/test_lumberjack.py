"""Batches that the bridge takes to the isolated nodes and back, with real schedds at both ends."""

import json

import pytest
from checking import check, failures
from levers import cycles, queue_stalled, trace_command
from probes import HOME

from condor_hooks.testbed import batches
from condor_hooks.testbed.batches import EXPORT
from condor_hooks.testbed.boot import NODES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import ABORTED, EXECUTE, HELD, RENDEZVOUS, TERMINATED

GATE = "/gpfs/projects/demo/lumberjack-gate"
WAITS = f"until [ -e {GATE} ]; do sleep 0.5; done"
SEND = 'transfer_output_remaps = "made = kept/renamed; tree/deep/b = scp://storage/data/lumberjack-out"'
DAG_NODE = f"""executable = step.sh\narguments = $(JOB)\nshould_transfer_files = yes\n+DESIRED_Sites = "{EXPORT}"
transfer_input_files = chain\nqueue\n"""


@pytest.fixture
def export(empty, faults):
    batches.configure(empty)
    yield empty
    empty.login.path(GATE).unlink(missing_ok=True)
    empty.ap.attempt("condor_rm", "-all")
    folders = [*empty.login.path(RENDEZVOUS).glob("*/batches"), empty.ap.path("/var/lib/condor-hooks/lumberjack")]
    wait_for("the batches' files to go", lambda: not [path for folder in folders for path in folder.glob("[0-9a-f]*")])
    wait_for("the batches to end", lambda: not (empty.status()["batches"] or empty.allocations()))


def away(pool):
    return {*pool.ap.run("condor_q", "-all", "-constraint", 'Managed == "External"', "-af:j", "Owner").split()[::2]}


def running(pool, pattern="job.sh"):
    return {node for node in NODES if pool.rig[node].pids(f"^/bin/bash .*{pattern}")}


@pytest.mark.both_series
def test_two_owners_jobs_run_on_two_nodes_and_come_home_as_they_finish(export):
    pool, storage = export, export.rig["storage"]
    batches.configure(pool, TYPE_EXPORT_NODES=2, TYPE_EXPORT_MAX_ALLOCATIONS=1, MIN_IDLE_TIME=0)
    storage.write("/data/lumberjack-in", "by url\n")
    pool.bridge.run("condor-hooks", "pause", "DEMO")
    cycles(pool, 1)  # A cycle from before the pause would make a batch of the first jobs alone.

    def submit(script, commands="", **options):
        return pool.submit(script, commands, site=EXPORT, **options)

    inputs = "transfer_input_files = é a, folder, flat/, scp://storage/data/lumberjack-in\ninput = stdin\n"
    script = 'cat - "é a" folder/f g lumberjack-in; echo e >&2; mkdir -p tree/deep; echo m | tee made tree/{a,deep/b} x'
    files = {"é a": "a\n", "folder/f": "f\n", "flat/g": "g\n", "stdin": "in\n"}
    whole = submit(f"{script} >/dev/null; exit 3", f"{inputs}transfer_output_files = made, tree\n{SEND}", files=files)
    nested = "preserve_relative_paths = true\ntransfer_input_files = d/e/f\ntransfer_output_files = d/o"
    kept = submit("cp d/e/f d/o", nested, files={"d/e/f": "f\n"})
    signalled = pool.submit("kill -KILL $$", "+WantLumberjack = true", site="nowhere", user="bob")
    retried = submit("! grep -q '^NumJobCompletions = 0' $_CONDOR_JOB_AD", "max_retries = 2")
    no_output, no_input = submit("true", "transfer_output_files = none"), submit("true", "transfer_input_files = gone")
    given_up = submit("sleep 600", "periodic_remove = JobStatus == 2")
    doors = f"cat {HOME}/.ssh/authorized_keys {RENDEZVOUS}/*/batches/*/run.*/token; ls {RENDEZVOUS}/*/batches; id -un"
    confined = submit(doors, user="bob")
    wide = [submit(f"hostname -s; {WAITS}", "request_cpus = 7", user=user) for user in ("alice", "bob")]
    refused = submit("true", "want_io_proxy = true")
    pool.bridge.run("condor-hooks", "resume", "DEMO")

    for job in (whole, kept, signalled, retried, confined):
        job.wait()
    assert (whole.read(), whole.read("err")) == ("in\na\nf\ng\nby url\n", "e\n")
    assert whole.read("kept/renamed") == whole.read("tree/a") == storage.path("/data/lumberjack-out").read_text()
    assert not (whole.folder / "x").exists() and kept.read("d/o") == "f\n" and confined.read() == "hpcuser\n"
    assert (confined.folder / "out").stat().st_uid == pool.ap.path("/home/bob").stat().st_uid
    assert [job.events(TERMINATED)[0].get("ReturnValue") for job in (whole, retried)] == [3, 0]
    assert signalled.events(TERMINATED)[0]["TerminatedBySignal"] == 9
    no_output.wait(HELD), no_input.wait(HELD), given_up.wait(ABORTED)
    assert [job.held()["HoldReasonCode"] for job in (no_output, no_input)] == [12, 13]
    assert "none" in no_output.held()["HoldReason"] and "gone" in no_input.held()["HoldReason"]

    wait_for("a job on each node", lambda: running(pool) == {*NODES})
    assert away(pool) == {f"{job.id}.0" for job in wide}
    assert f"runs at DEMO: it is exported to {EXPORT}" in pool.bridge.run("condor-hooks", "why", wide[0].id)
    assert "an export requires TARGET.WantIOProxy" in pool.bridge.run("condor-hooks", "why", refused.id)
    cpf = pool.ap.run("condor-hooks", "monitor", "path", "jobs.cpf").strip()
    assert f"{EXPORT} exported" in " ".join(wide[0].command("condor_q", "-print-format", cpf).split())
    wait_for("the status", lambda: [(b["jobs"], b["paused"]) for b in pool.status()["batches"].values()] == [(10, 2)])
    assert_the_pool_is_closed(pool)
    pool.login.write(GATE, "")
    for job in wide:
        job.wait()
    assert {job.read().strip() for job in wide} == {*NODES}
    (ad,) = retried.history()
    assert (ad["ExitCode"], ad["NumJobStarts"], ad["Owner"], ad["Iwd"]) == (0, 2, "alice", retried.iwd)
    assert ad["RemoteWallClockTime"] >= 0 and ad["CondorHooksExportedTo"] == EXPORT
    assert [job.count(TERMINATED) for job in (whole, retried, *wide)] == [1] * 4
    assert (given_up.count(ABORTED), no_output.count(HELD), refused.count(EXECUTE)) == (1, 1, 0)
    wait_for("the ledger", lambda: "exited 0" in pool.bridge.attempt("condor-hooks", "logs", wide[1].id).stdout)


def assert_the_pool_is_closed(pool):
    """To another user of the centre, who has HTCondor's tools and can see the ports."""
    (pulse,) = pool.login.path(RENDEZVOUS).glob("*/batches/*/run.*/pulse")
    collector = json.loads(pulse.read_text().partition("\n")[2])["collector"]
    status = ["env", "CONDOR_CONFIG=ONLY_ENV", "condor_status", "-pool", collector, "-af", "Name"]
    stranger = pool.rig["cn3"].attempt(*status, user="daemon")
    assert stranger.returncode and not stranger.stdout and "AUTHENTICATE" in stranger.stderr, stranger.stderr


@pytest.mark.both_series
def test_a_dag_goes_on_after_an_allocation_that_had_no_link_from_its_start_to_its_end(export, faults):
    pool = export
    dag = "JOB a node.sub\nJOB b node.sub\nPARENT a CHILD b\n"
    iwd = pool.prepare({"x.dag": dag, "node.sub": DAG_NODE, "step.sh": '#!/bin/sh\necho "$1" >>chain\n', "chain": ""})
    with queue_stalled(pool):
        pool.ap.run(
            "env", "-C", iwd, "_condor_DAGMAN_USER_LOG_SCAN_INTERVAL=1", "condor_submit_dag", "x.dag", user="alice"
        )
        wait_for("the batch", lambda: [*pool.login.path(RENDEZVOUS).glob("*/batches/*/index")])
        cut = faults.cut_link()
        cut.__enter__()
    try:
        wait_for("the allocation's end", lambda: [*pool.login.path(RENDEZVOUS).glob("*/batches/*/ended")])
        wait_for("Slurm", lambda: not pool.allocations())
        assert away(pool) and pool.ap.path(f"{iwd}/chain").read_text() == ""
    finally:
        cut.__exit__(None, None, None)
    log = pool.ap.path(f"{iwd}/x.dag.dagman.out")
    wait_for("DAGMan's end", lambda: "EXITING WITH STATUS" in log.read_text())
    assert "EXITING WITH STATUS 0" in log.read_text() and pool.ap.path(f"{iwd}/chain").read_text() == "a\nb\n"
    assert not [node_type for node_type in pool.status()["node_types"] if node_type["hindrance"]]


@pytest.mark.both_series(release=True)
def test_jobs_that_are_held_removed_lost_or_recalled_are_stopped_and_the_rest_completes_once(export, faults):
    pool = export
    jobs = pool.submit(
        f"(exec -a /bin/bash\\ job$1 sleep 600) & {WAITS}", "arguments = $(Process)", site=EXPORT, jobs=3
    )
    wait_for("the jobs", lambda: all(running(pool, f"job{number}") for number in range(3)))
    for tool, number in (("condor_hold", 0), ("condor_rm", 1)):
        pool.ap.run(tool, f"{jobs.id}.{number}", user="alice")
    wait_for("two to stop", lambda: not running(pool, "job[01]"))
    wait_for("the removed one to go", lambda: len(jobs.queued()) == 2)
    assert running(pool, "job2") and away(pool) == {f"{jobs.id}.2"}

    def copies():
        return {(node, pid) for node in NODES for pid in pool.rig[node].pids("^/bin/bash .*job2")}

    def replaced(how):
        before, earlier = pool.allocations(), copies()
        how()
        wait_for("another allocation", lambda: {*before}.isdisjoint(pool.allocations()) and copies() - earlier)

    (node,) = running(pool, "job2")
    replaced(lambda: faults.cancel_allocation(node))
    (batch,) = [
        one for one in json.loads(pool.ap.run("condor-hooks", "lumberjack", "status", "--json")) if one["paused"]
    ]
    replaced(lambda: pool.ap.run("condor-hooks", "lumberjack", "recall", batch["name"]))
    faults.kill_daemon()
    pool.login.write(GATE, "")
    wait_for("the last job", lambda: jobs.count(TERMINATED))
    assert [[event["Proc"] for event in jobs.events(kind)] for kind in (HELD, ABORTED, TERMINATED)] == [[0], [1], [2]]


@pytest.mark.both_series
def test_a_job_whose_output_finds_the_shared_filesystem_full_runs_again(export, faults):
    pool = export
    job = pool.submit(f"{WAITS}; head -c 1000000 /dev/zero >made", site=EXPORT)
    (node,) = wait_for("the job", lambda: running(pool))
    (queue,) = pool.rig[node].path("/scratch").glob("*/pool/spool/job_queue.log")
    with faults.full_shared_filesystem():
        pool.login.write(GATE, "")
        wait_for("the failed transfer", lambda: "No space left on device" in queue.read_text())
    job.wait()
    assert (job.count(HELD), len(job.read("made"))) == (0, 1000000)


def test_check_and_trace_cover_the_access_point_and_the_nodes(export):
    pool = export
    lines = check(pool, "--node", "--type", "EXPORT")
    assert not failures(lines) and any("exports the jobs of ap.testbed.test" in line for line in lines)
    said = pool.bridge.run(*trace_command(pool), "--node-type", "EXPORT")
    assert "its output is right, and it ran on cn" in said and "exited 0" in said
    batches.configure(pool, TYPE_EXPORT_SITE_NAME="T3_OTHER")
    (failure,) = failures(check(pool))
    assert "exports no jobs to T3_OTHER" in failure
