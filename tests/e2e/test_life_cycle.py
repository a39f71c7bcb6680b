"""Jobs that are stopped, held or moved while they run, on an ordinary slot and on a split slot."""

import json
import re

import pytest
from differential import Case, files_of, submit

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import ABORTED, EVICTED, EXECUTE, HELD, ORDINARY, RENDEZVOUS, SPLIT, TERMINATED

# Its exit code is the number of the signal that it gets.
TRAPPING = 'for s in TERM HUP USR1 USR2; do trap "exit $(kill -l $s)" $s; done; echo up; while sleep 0.2; do :; done'
GROWING = """echo $(grep "^Memory " .machine.ad)
! grep -qx 'Memory = 128' .machine.ad || python3 -c 'import time; x = b"x" * (300 << 20); time.sleep(99)'"""
# It makes two checkpoints, spoils its files, and waits to be moved. The next run shows what it has been given.
SAVING = """n=$(cat state 2>/dev/null || echo 0); echo run $n
if grep -q '^Moved = ' .job.ad; then
    find . -type f ! -path './.*' ! -name '_*' ! -name job.sh | sort | xargs grep .
    mkdir -p work; echo last >work/n; echo r >result; exit
fi
mkdir -p work/sub; echo $n | tee work/n work/sub/m junk result >/dev/null
echo $((n + 1)) >state; [ $n = 2 ] || exit 85
trap '' ${IGNORED:-USR1}; echo waiting; while sleep 0.2; do :; done"""
CHECKPOINTS = {
    "all changed files": "",
    "named files": "transfer_checkpoint_files = state, work",
    "the outputs": "transfer_output_files = state, work",
    "named files and outputs": "transfer_checkpoint_files = state, work/sub/m\ntransfer_output_files = result, work/n",
    "with their paths": "transfer_checkpoint_files = state, work/sub/m\ntransfer_output_files = result\n"
    "preserve_relative_paths = true",
}


def showing(job, text):
    wait_for(f"job {job.id} to print {text!r}", lambda: job.count(EXECUTE) and text in (job.tail() or ""))


def events(job):
    """Without those whose number depends on timing: image sizes, transfers, notes and changes of phase."""
    return [number for number in re.findall(r"(?m)^(\d{3}) \(", job.log) if number not in ("006", "008", "033", "040")]


def outcomes(pool, job):
    """A hook does not wait long for the daemon, so the job's own log can be ahead of the bridge's."""
    pattern = rf"#{job.id}\.0#\d+ ends on \S+ (\w+)"
    return wait_for(f"the end of job {job.id} in the bridge's log", lambda: re.findall(pattern, pool.bridge_log()))


@pytest.mark.both_series(release=True)
def test_a_job_that_is_stopped_gets_the_same_signal_and_keeps_its_own_exit_status(idle):
    once = '\n+DESIRED_Sites = NumJobStarts == 0 ? "{}" : "nowhere"'
    cases = [
        ("condor_rm", TRAPPING, "remove_kill_sig = SIGUSR1\nkill_sig = SIGHUP", ABORTED, ("ExitCode", 10)),
        ("condor_hold", TRAPPING, "hold_kill_sig = SIGUSR2", HELD, ("ExitCode", 15)),
        ("condor_vacate_job", TRAPPING, "kill_sig = 1", EVICTED, ("ExitCode", 1)),
        ("condor_hold", "echo up; exec sleep 600", "kill_sig = SIGINT", HELD, ("ExitSignal", 2)),
    ]
    pairs = [
        [idle.submit(script, commands + once.format(site), site=site) for site in (ORDINARY, SPLIT)]
        for _, script, commands, *_ in cases
    ]
    for (tool, *_), pair in zip(cases, pairs):
        for job in pair:
            showing(job, "up")
            job.command(tool)
    for (_, _, _, event, (name, value)), pair in zip(cases, pairs):
        for job in pair:
            job.wait(event)
            wait_for(f"{name} of {job.id}", lambda: (job.queued() or job.history())[0].get(name) == value)  # noqa: B023
        assert events(pair[1]) == events(pair[0]) and files_of(pair[1]) == files_of(pair[0])


@pytest.mark.both_series
def test_a_job_over_its_memory_or_its_disk_has_the_codes_that_release_policies_know(idle, series):
    code = 21 if series == 23 else 34
    more = "request_memory = NumJobStarts > 0 ? 512 : 128\n"
    more += f"periodic_release = HoldReasonCode == {code} && HoldReasonSubCode == 102"
    released = idle.submit(GROWING, more)
    retried = idle.submit(GROWING, "request_memory = 128\nretry_request_memory = 512") if series > 23 else None
    full = idle.submit("head -c 60M /dev/zero >big; sleep 99", "request_disk = 10MB")
    bystander = idle.submit("sleep 12")
    for job, subcode in ((released, 102), (full, 104)):
        job.wait(HELD)
        (event,) = job.events(HELD)
        assert (event["HoldReasonCode"], event["HoldReasonSubCode"]) == (code, subcode)
        assert "Raise request_" in event["HoldReason"] and outcomes(idle, job)[0] == "hold"
    idle.ap.attempt("condor_release", released.id)  # The schedd evaluates the policy only once a minute.
    for job in filter(None, (released, retried)):
        wait_for("the second run", lambda: job.count(TERMINATED))  # noqa: B023
        assert job.read() == "Memory = 512\n"
    bystander.wait()


def test_an_output_that_the_starter_cannot_return_is_a_hold_in_the_ledger(idle):
    for job in [idle.submit("true", "transfer_output_files = absent"), idle.submit("touch a; chmod 0 a")]:
        job.wait(HELD)
        assert outcomes(idle, job) == ["hold"]


def saving(pool, commands, node=""):
    commands = f"checkpoint_exit_code = 85\n+MaxWallTimeMins = 100000\n{commands}"
    return submit(pool, Case(SAVING, commands), node)


def move(job, site):
    job.command("condor_qedit", "Moved", "true")
    job.command("condor_qedit", "DESIRED_Sites", json.dumps(site))
    job.command("condor_qedit", "Requirements", "true")


@pytest.mark.both_series
def test_a_job_goes_on_from_its_last_checkpoint_on_either_kind_of_slot(idle, site):
    site.configure("MachineMaxVacateTime = 60")  # Half of this would outlast the stubborn job's own vacate time.
    ways = (("", ORDINARY), ("cn1", ORDINARY), ("", SPLIT), ("cn2", SPLIT))
    jobs = {name: [saving(idle, CHECKPOINTS[name], node) for node, _ in ways] for name in CHECKPOINTS}
    stubborn = saving(idle, "environment = IGNORED=TERM\njob_max_vacate_time = 20", "cn2")
    for job, (_, where) in [pair for group in jobs.values() for pair in zip(group, ways)] + [(stubborn, ways[1])]:
        showing(job, "waiting")
        move(job, where)
        job.command("condor_vacate_job")
    for name, (ordinary, *others) in jobs.items():
        for job in (ordinary, *others):
            job.wait(reruns=True)
        assert ordinary.read().startswith("run 0\nrun 1\nrun 2\n") and "./state:2\n" in ordinary.read(), name
        for job in others:
            expected = files_of(ordinary)
            if job is others[0] and "transfer_output_files" not in CHECKPOINTS[name]:  # docs/jobs.md says why.
                expected = {file: expected[file] for file in ("job.sh", "out", "result")}
            assert files_of(job) == expected, f"{name}, job {job.id}"
            assert events(job) == events(ordinary)
    stubborn.wait(reruns=True)
    assert stubborn.read() == jobs["all changed files"][0].read()


@pytest.mark.both_series
def test_a_job_that_is_retried_goes_on_from_its_last_checkpoint_and_one_that_always_fails_ends(idle):
    commands = "checkpoint_exit_code = 85\ntransfer_checkpoint_files = state\nmax_retries = 1"
    saves = "[ -e saved ] || { echo x >>state; touch saved; exit 85; }\n"
    flaky = [idle.submit(saves + "[ $(wc -l <state) = 2 ]", commands, site=site) for site in (ORDINARY, SPLIT)]
    hopeless = idle.submit(saves + "exit 3", commands)
    for job, code in zip((*flaky, hopeless), (0, 0, 3)):
        wait_for("the job's end", lambda job=job: not job.queued())
        assert job.history()[0]["ExitCode"] == code


@pytest.mark.both_series(release=True)
def test_a_checkpoint_survives_a_hold_and_the_end_of_the_allocation(idle):
    held, lost = (saving(idle, CHECKPOINTS["named files"], node) for node in ("cn1", "cn2"))
    for job in (held, lost):
        showing(job, "waiting")
        move(job, ORDINARY)
    held.command("condor_hold")
    held.wait(HELD)
    held.command("condor_release")
    idle.renew_allocations()
    for job in (held, lost):
        wait_for("the job's end", lambda: job.count(TERMINATED))  # noqa: B023
        assert job.read() == "run 0\nrun 1\nrun 2\n./state:2\n./work/n:1\n./work/sub/m:1\n"


@pytest.mark.both_series
def test_a_slot_advertises_nothing_that_it_lacks_and_jobs_with_common_input_run(idle, series):
    lacking = ("HasTDP", "HasMPI", "HasTransferInputRemaps", "HasJobNetworking", "HasCommonFilesTransfer")
    assert not [name for slot in idle.slots() for name in lacking if slot.get(name)]
    if series > 23:
        files = {"shared": "a" * (1 << 20), "tree/b": "b", "own": "c"}
        commands = "transfer_common_input = shared, tree/\ntransfer_input_files = own"
        jobs = idle.submit("wc -c <shared; cat b own", commands, files=files, jobs=3)
        jobs.wait(times=3)
        assert [jobs.read(f"out.{number}") for number in range(3)] == [f"{1 << 20}\nbc"] * 3
        sent = re.findall(rf"#{jobs.id}\.\d#\d+ is sent: (\d+) bytes", idle.bridge_log())
        assert [int(size) < 1 << 20 for size in sent] == [True] * 3
        assert len([*idle.login.path(RENDEZVOUS).glob("*/cache/*.tar")]) == 1
