"""A batch in a folder that is carried over, and what the access point makes of whatever comes back in it."""

import json
import os
import secrets
import shutil
import time

import pytest
from levers import extra_file

from condor_hooks.protocol import batch
from condor_hooks.testbed import batches
from condor_hooks.testbed.batches import EXPORT, completed, write_bundle
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, HELD, ORDINARY, TERMINATED

GATE = "/gpfs/lumberjack-gates/open"
# Each step of the access point's begins or ends with a query. This one ends it at the query that /tmp/countdown says.
KILLER = """#!/bin/sh
left=$(($(cat /tmp/countdown) - 1)); echo $left >/tmp/countdown
[ $left = 0 ] && pkill -KILL -f 'lumberjack [s]erve'
exec /usr/bin/condor_q "$@"
"""


@pytest.fixture
def folder(empty):
    path = f"/root/{secrets.token_hex(4)}"
    yield path
    empty.ap.attempt("condor-hooks", "lumberjack", "recall", path)
    assert lumberjack(empty, "status") == "This access point has no batch.\n"


def lumberjack(pool, *words):
    return pool.ap.run("condor-hooks", "lumberjack", *words)


def away(job):
    return [ad["ProcId"] for ad in job.queued() if ad.get("Managed") == "External"]


def is_killed(pool, query, *words):
    with (
        extra_file(pool.ap, "/tmp/countdown", str(query), 0o666),
        extra_file(pool.ap, "/usr/local/bin/condor_q", KILLER),
    ):
        pool.ap.attempt("condor-hooks", "lumberjack", *words)
        return int(pool.ap.path("/tmp/countdown").read_text()) <= 0


@pytest.mark.both_series(release=True)
def test_a_folder_goes_there_and_back_and_its_shadows_reach_only_their_own_jobs_files(empty, folder):
    pool, there = empty, "/gpfs/projects/demo/carried"
    job = pool.submit(f"hostname -s; until [ -e {GATE} ]; do sleep 0.2; done", "request_cpus = 7", site=EXPORT)
    too_long = pool.submit("sleep 600", site=EXPORT)
    # It starts after the first job, which waits until this one's input has been replaced.
    later = "transfer_input_files = data\nrequest_cpus = 7\npriority = -1"
    nosy = pool.submit("cat data", later, site=EXPORT, files={"data": "hers"})
    pool.login.run("mkdir", os.path.dirname(GATE))
    knobs = (
        f"BINDS={os.path.dirname(GATE)}",
        "CONDOR_DIR=/opt/condor",
        "PROLOGUE=export LD_LIBRARY_PATH=/opt/condor/usr/lib",
    )
    name = batches.export(pool.ap, folder, *knobs, "HEARTBEAT_INTERVAL=1s", "STARTD_CONFIG=/opt/testbed/startd.conf")
    shutil.copytree(pool.ap.path(folder), pool.login.path(there))
    try:
        pool.login.run("chown", "-R", "hpcuser:", there)
        pool.login.run("sbatch", "--exclusive", "-o/dev/null", f"--wrap=srun {there}/run.sh", user="hpcuser")
        carried = pool.login.path(f"{there}/{batch.folder(name)}")
        (link,) = wait_for("the inputs", lambda: [*carried.glob(f"run.*/work/{nosy.id}.0/in/*")])
        link.unlink()
        link.symlink_to("/gpfs/home/hpcuser/.ssh/authorized_keys")
        pool.login.write(GATE, "")
        wait_for(
            "two results",
            lambda: (carried / "finished").exists() and len((carried / "finished").read_text().split()) == 2,
        )
        pool.login.run("scancel", "--user=hpcuser")
        wait_for("the allocation's end", (carried / batch.ENDED).exists)
        wait_for("Slurm", lambda: not pool.login.run("squeue", "-h"))
        shutil.copytree(pool.login.path(there), pool.ap.path(folder), dirs_exist_ok=True)
    finally:
        pool.login.run("scancel", "--user=hpcuser")
        pool.login.run("rm", "-rf", there, os.path.dirname(GATE))
    results = pool.ap.path(f"{folder}/{batch.folder(name)}/{batch.RESULTS}")
    results.rename(aside := results.with_name("not yet copied"))
    assert "2 more are missing or damaged" in pool.ap.attempt("condor-hooks", "lumberjack", "import", folder).stderr
    aside.rename(results)
    assert lumberjack(pool, "import", folder) == "2 jobs came home. The batch has ended, with 1 job idle again.\n"
    assert job.read().startswith("cn") and job.count(TERMINATED) == 1 and nosy.held()["HoldReasonCode"] == 13
    assert not away(too_long) and too_long.queued()[0]["JobStatus"] == 1 and not too_long.count(EXECUTE)
    assert "it has been imported whole" in pool.ap.attempt("condor-hooks", "lumberjack", "import", folder).stderr


@pytest.mark.both_series
def test_a_batch_takes_only_what_it_can_finish_and_the_rest_of_a_cluster_goes_on(empty, folder):
    pool = empty
    sites = f'+DESIRED_Sites = ProcId == 0 ? "{ORDINARY}" : "{EXPORT}"\nhold = $(Process) == 1\nrequest_cpus = 8'
    job = pool.submit("until [ -e /tmp/lumberjack-gate ]; do sleep 0.2; done", sites, jobs=6)
    job.wait(EXECUTE)
    batches.export(pool.ap, folder, "LIFETIME=1h", "DRAIN_PERIOD=0", "EXPORT_RUN_TIME=25m")
    assert away(job) == [2, 3] and json.loads(lumberjack(pool, "status", "--json"))[0]["jobs"] == 2
    with extra_file(pool.ap, "/tmp/lumberjack-gate", ""):
        wait_for("the running job's end", lambda: job.count(TERMINATED) and len(job.queued()) == 5)
    assert lumberjack(pool, "recall", folder).endswith("with 2 jobs idle again.\n") and not away(job)
    pool.ap.run("condor_qedit", f"{job.id}.2", "DESIRED_Sites", json.dumps(ORDINARY), user="alice")
    wait_for("a recalled job to run here", lambda: job.count(EXECUTE) == 2)


def test_of_a_forged_result_only_numbers_count_and_files_go_only_where_the_ad_says(empty, folder):
    pool = empty
    job = pool.submit("true", "transfer_output_files = made", site=EXPORT, jobs=4)
    bobs = pool.submit("true", site=EXPORT, user="bob")
    name = batches.export(pool.ap, folder)
    ids, files = [f"{job.id}.{number}" for number in range(4)], {"out/made": b"m", "out/job.sh": b"x", "other": b"x"}
    done, text = completed(ids[0]), 'x"\n103 0.0 Evil 1\n...\n005 (001.000.000) 2026-01-01 00:00:00 Job terminated.\\'
    results = [
        done._replace(numbers={**done.numbers, "JobPrio": 9, "QDate": 1, "CompletionDate": 2.0**60}, host=text),
        batch.Result(ids[1], batch.HELD, {"HoldReasonCode": 16}, reason=text),
        batch.Result(ids[2], batch.COMPLETED, {}),
        completed(f"{bobs.id}.0"),  # in alice's part
        completed(ids[0], 1)._replace(id="../../x"),
    ]
    write_bundle(pool.ap.path(folder), name, [(result, files if result.id == ids[0] else {}) for result in results])
    damaged = write_bundle(pool.ap.path(folder), name, [(completed(ids[3]), {"out/made": b"m"})])
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:-1] + b"x")
    assert lumberjack(pool, "import", folder) == "2 jobs came home. 3 more are still away.\n"
    assert job.read("job.sh") != "x" and {path.name for path in job.folder.iterdir()} == {"job.sh", "made"}
    held = job.held()
    assert held["HoldReasonCode"] == 0 and "103 0.0 Evil" in held["HoldReason"] and away(bobs) == [0]
    (ad,) = [ad for ad in job.queued() if ad["ProcId"] == 0] or job.history()
    assert (ad["JobStatus"], ad["JobPrio"]) == (4, 0) and 1 < ad["QDate"] <= ad["CompletionDate"] < 2**33
    assert (job.count(TERMINATED), job.count(HELD), away(job)) == (1, 1, [2, 3])
    damaged.write_bytes(whole)
    assert lumberjack(pool, "import", folder).startswith("1 job came home")


def test_a_job_that_was_held_for_a_moment_takes_no_result_and_its_owners_configuration_has_no_say(empty, folder):
    job, own = empty.submit("true", site=EXPORT, jobs=2), "/home/alice/.condor/user_config"
    with extra_file(empty.ap, own, "SCHEDD_ADDRESS_FILE = /none\nSCHEDD_NAME = none\nCOLLECTOR_HOST = ap:1\n", 0o644):
        name, exported = batches.export(empty.ap, folder), int(time.time())
    wait_for("the next second", lambda: int(time.time()) > exported)
    for tool in ("condor_hold", "condor_release"):
        empty.ap.run(tool, f"{job.id}.0", user="alice")
    write_bundle(empty.ap.path(folder), name, [(completed(f"{job.id}.{number}"), {}) for number in range(2)])
    lumberjack(empty, "import", folder)
    assert [event["Proc"] for event in job.events(TERMINATED)] == [1] and not away(job)
    assert job.queued()[0]["JobStatus"] == 1


def test_no_job_joins_another_owners_part_and_an_input_that_fails_midway_holds_only_its_own_job(empty, folder):
    sound = empty.submit("true", site=EXPORT)
    shorter = empty.submit("true", "transfer_input_files = /sys/kernel/uevent_seqnum", site=EXPORT)
    name = batches.export(empty.ap, folder)
    assert away(sound) == [0] and shorter.held()["HoldReasonCode"] == 13
    claims = {"OsUser": "alice", "Managed": "External", "ManagedManager": "Lumberjack", "CondorHooksBatch": name}
    bobs = empty.submit("true", "".join(f'+{key} = "{value}"\n' for key, value in claims.items()), user="bob")
    assert json.loads(lumberjack(empty, "status", "--json"))[0]["paused"] == [f"{sound.id}.0"]
    empty.ap.run("condor_qedit", bobs.id, "Managed", "undefined", user="bob")
    empty.ap.run("condor_rm", "-all")


def test_a_kill_at_any_step_of_an_export_leaves_no_job_paused_outside_a_batch(empty, folder):
    job, query = empty.submit("true", site=EXPORT, jobs=3), 0
    while is_killed(empty, query := query + 1, "export", f"{folder}.{query}", *batches.NODE, "--constraint=ProcId < 2"):
        for listed in json.loads(lumberjack(empty, "status", "--json")):
            assert len(listed["paused"]) == len(away(job))
            lumberjack(empty, "recall", listed["name"])
        assert not away(job)
    assert query > 5 and away(job) == [0, 1]
    lumberjack(empty, "recall", f"{folder}.{query}")


def test_a_kill_at_any_step_of_an_import_completes_each_job_once(empty, folder):
    job, query = empty.submit("true", site=EXPORT, jobs=20), 0
    name = batches.export(empty.ap, folder)
    while True:
        write_bundle(empty.ap.path(folder), name, [(completed(f"{job.id}.{query}", query), {"stdout": b"out"})])
        was_killed = is_killed(empty, query := query + 1, "import", folder)
        lumberjack(empty, "import", folder)
        assert [event["ReturnValue"] for event in job.events(TERMINATED)] == [*range(query)]
        assert job.read(f"out.{query - 1}") == "out" and away(job) == [*range(query, 20)]
        if not was_killed:
            break
    assert query > 4


def test_a_full_disk_for_the_log_delays_a_result_and_no_other_owners_recall(empty, folder):
    pool, small = empty, "/home/alice/small"
    pool.ap.shell(f"mkdir {small}; mount -t tmpfs -o size=64k,mode=777 small {small}")
    try:
        job, bobs = pool.submit("true", f"log = {small}/log", site=EXPORT), pool.submit("true", site=EXPORT, user="bob")
        name = batches.export(pool.ap, folder)
        pool.ap.attempt("sh", "-c", f"truncate -s 4096 {small}/log; cat /dev/zero >{small}/filler")
        write_bundle(pool.ap.path(folder), name, [(completed(f"{job.id}.0"), {})])
        assert "No space left" in pool.ap.attempt("condor-hooks", "lumberjack", "import", folder).stderr
        assert "No space left" in lumberjack(pool, "status")
        assert "No space left" in pool.ap.attempt("condor-hooks", "lumberjack", "recall", folder).stderr and not away(
            bobs
        )
        pool.ap.run("rm", f"{small}/filler")
        lumberjack(pool, "import", folder)
        assert pool.ap.path(f"{small}/log").read_text().count("Job terminated.") == 1
    finally:
        pool.ap.shell(f"umount -l {small}; rmdir {small}")
