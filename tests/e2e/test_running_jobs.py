"""What a user can see of a job while it runs, and do to it, on both kinds of slot."""

import itertools
import resource

import pytest
from apps import copy_htcondor
from gated import Gated, node_and_phase
from levers import extra_file

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import ABORTED, EVICTED, HELD, ORDINARY, SPLIT

both_series = pytest.mark.both_series
# The ordinary slot only shows that a test asks for what HTCondor itself does.
both_slots = pytest.mark.parametrize(
    "where",
    [
        pytest.param(ORDINARY, id="ordinary", marks=both_series(release=True)),
        pytest.param(SPLIT, id="split", marks=both_series),
    ],
)
WITNESS = {ORDINARY: "/tmp", SPLIT: "/gpfs/projects/demo"}  # a folder that outlasts the job
BURN = "python3 -c 'import time; x = b\"x\" * (200 << 20)\nwhile time.process_time() < 3: pass\ntime.sleep({})'"


def witness(pool, where, job):
    return (pool.ap if where == ORDINARY else pool.login).path(f"{WITNESS[where]}/job.{job.id}")


def submit_witnessed(pool, where, script, commands=""):
    """The script finds the witness file's name in $1, and touches it when it is ready."""
    job = pool.submit(script, f"arguments = {WITNESS[where]}/job.$(Cluster)\n{commands}", site=where)
    wait_for("the job to be ready", witness(pool, where, job).exists)
    return job


def processes(pool, pattern):
    return [pid for name in ("ap", "cn1", "cn2") for pid in pool.rig[name].pids(pattern)]


@both_slots
@pytest.mark.parametrize(
    ("tool", "event", "kill_sig"),
    [("condor_rm", ABORTED, ""), ("condor_hold", HELD, "SIGUSR1"), ("condor_vacate_job", EVICTED, "SIGINT")],
)
def test_stopping_a_job_delivers_its_signal_and_then_kills_its_tree(idle, where, tool, event, kill_sig):
    script = (
        'for name in TERM USR1 INT; do trap "echo SIG$name >>$1; exit 0" $name; done\n'
        '(trap "" TERM USR1 INT; setsid sleep 7001 & exec sleep 7002) &\n'
        'touch "$1"; wait'
    )
    once = "requirements = NumJobStarts =?= 0 || JobStatus == 2"
    job = submit_witnessed(idle, where, script, f"kill_sig = {kill_sig}\n{once}")
    wait_for("the job's children", lambda: len(processes(idle, "^sleep 700[12]")) == 2)
    job.command(tool)
    job.wait(event)
    wait_for("the job's tree to end", lambda: not processes(idle, "^sleep 700[12]"))
    assert witness(idle, where, job).read_text() == (kill_sig or "SIGTERM") + "\n"


@both_slots
def test_a_job_that_ignores_its_signal_is_killed_after_its_vacate_time(idle, where):
    script = 'trap "echo got >>$1" TERM; touch "$1"; while true; do sleep 0.1; done # stubborn'
    job = submit_witnessed(idle, where, script, "job_max_vacate_time = 12")
    job.command("condor_rm")
    job.wait(ABORTED)
    wait_for("the job to end", lambda: not processes(idle, "job.sh /"))
    assert witness(idle, where, job).read_text() == "got\n"


@both_series
def test_an_evicted_job_finds_what_it_saved(idle):
    script = (
        "if [ -e saved ]; then echo resumed from $(cat saved); echo e >&2; exit; fi\n"
        "trap 'echo 41 >saved; echo saving; exit 1' TERM; echo began; sleep 600 & sleep 7; touch \"$1\"; wait"
    )
    jobs = {}
    for erase, where in itertools.product((True, False), (ORDINARY, SPLIT)):
        commands = "when_to_transfer_output = ON_EXIT_OR_EVICT\nshould_transfer_files = YES\n"
        commands += f"erase_output_and_error_on_restart = {erase}\narguments = {WITNESS[where]}/job.$(Cluster)"
        jobs[erase, where] = idle.submit(script, commands, site=where)
    for (_, where), job in jobs.items():
        wait_for("the job to be ready", witness(idle, where, job).exists)
        job.command("condor_vacate_job")
    seen = {}
    for case, job in jobs.items():
        job.wait(reruns=True)
        seen[case] = job.read(), sorted(path.name for path in job.folder.iterdir())
    for erase, kept in ((True, ""), (False, "began\nsaving\n")):
        assert seen[erase, ORDINARY] == seen[erase, SPLIT]
        assert seen[erase, SPLIT][0] == kept + "resumed from 41\n"


@both_slots
def test_usage_is_the_jobs_own_while_it_runs_and_when_it_has_ended(idle, where):
    # Two processes at once, one of them detached, and a third that has ended before anyone looked.
    script = f'(setsid {BURN.format(600)} &); {BURN.format(600)} & touch "$1"; until [ -s "$1" ]; do sleep 0.2; done'
    job = submit_witnessed(idle, where, script, "request_memory = 1000")

    def cpu(ad):
        return ad["RemoteUserCpu"] + ad["RemoteSysCpu"]

    if where == SPLIT:  # without cgroups, an ordinary starter can lose sight of the detached one
        wait_for("live usage", lambda: [ad for ad in job.queued() if cpu(ad) >= 5 and ad["ResidentSetSize"] > 400000])
    wait_for("live usage", lambda: [ad for ad in job.queued() if cpu(ad) >= 2 and ad["ResidentSetSize"] > 200000])
    assert int(job.command("condor_q", "-af", "MemoryUsage")) >= 200
    witness(idle, where, job).write_text("end")
    job.wait()
    (ad,) = job.history()
    assert (5 if where == SPLIT else 2) <= cpu(ad) < 12
    assert 200 << 10 < ad["ResidentSetSize"] < 600 << 10


@both_series
def test_the_starter_may_open_two_descriptors_for_every_update_in_an_allocations_life(idle):
    Gated(idle).running()
    (starter,) = idle.bridge.programs("^condor_starter")
    limit = idle.bridge.run("grep", "open files", f"/proc/{starter}/limits").split()[3]
    updates = 8 * 3600 // 2
    assert int(limit) >= min(2 * updates, resource.getrlimit(resource.RLIMIT_NOFILE)[1])

    def leaked():
        return idle.bridge.run("ls", "-l", f"/proc/{starter}/fd").count(".job.ad.out")

    wait_for("the leak that this guards against", lambda: leaked() >= 2)


@both_slots
def test_condor_tail_shows_both_streams_and_the_result_is_whole(idle, where):
    script = (
        "seq 20000; printf '%s\\n' 'a\\n $x é'; echo oops >&2; touch \"$1\"; until [ -s \"$1\" ]; do sleep 0.2; done"
    )
    job = submit_witnessed(idle, where, script)
    wait_for("stdout", lambda: (job.tail() or "").endswith("19999\n20000\na\\n $x é\n"))
    assert wait_for("stderr", lambda: job.tail("-no-stdout", "-stderr")) == "oops\n"
    witness(idle, where, job).write_text("end")
    job.wait()
    assert job.read() == "".join(f"{number}\n" for number in range(1, 20001)) + "a\\n $x é\n"


@both_slots
def test_chirped_attributes_reach_the_queue(idle, where):
    script = (
        "PATH=$PATH:/usr/libexec/condor\n"
        "condor_chirp set_job_attr_delayed ChirpText '\"two words, a \\\\ and é\"'\n"
        "condor_chirp set_job_attr ChirpNow '1 + 1'\n"
        "condor_chirp set_job_attr_delayed Owner '\"bob\"' || echo refused\n"
        'touch "$1"; until [ -s "$1" ]; do sleep 0.2; done\n'
        "condor_chirp set_job_attr_delayed ChirpLast 3"
    )
    job = submit_witnessed(idle, where, script, "+WantIOProxy = true")
    wait_for(
        "the attributes", lambda: job.command("condor_q", "-af", "ChirpNow", "ChirpText") == "2 two words, a \\ and é\n"
    )
    witness(idle, where, job).write_text("end")
    job.wait()
    (ad,) = job.history()
    assert (ad["ChirpLast"], ad["Owner"], job.read()) == (3, "alice", "refused\n")


@both_series
def test_htcondors_own_condor_chirp_works_on_the_node(idle):
    tools = copy_htcondor(idle)
    job = idle.submit(f"{tools}/condor_chirp set_job_attr_delayed ChirpOwn '\"a b\"'")
    job.wait()
    assert job.history()[0]["ChirpOwn"] == "a b"


@both_slots
def test_memory_over_the_request_holds_the_job_with_a_reason(idle, where):
    if where == ORDINARY:  # without cgroups, an ordinary slot needs HTCondor's stock policy for this
        idle.ap.write("/etc/condor/config.d/40-memory.conf", "use POLICY : HOLD_IF_MEMORY_EXCEEDED\n")
        idle.ap.run("condor_reconfig")
    try:
        job = idle.submit(
            "python3 -c 'import time; x = b\"x\" * (400 << 20); time.sleep(7003)'", "request_memory = 128", site=where
        )
        job.wait(HELD)
    finally:
        idle.ap.shell("rm -f /etc/condor/config.d/40-memory.conf; condor_reconfig")
    assert "memory" in job.held()["HoldReason"].lower()
    wait_for("the job to end", lambda: not processes(idle, "sleep.7003"))


@both_series
def test_a_new_proxy_and_token_reach_the_job_and_none_is_left_or_logged(idle, site, credentials):
    # A starter that sends an update just as its shadow brings a proxy deadlocks with it for a minute.
    site.configure(USAGE_INTERVAL=300)
    configurations = [*site.bridge.path("/var/lib/condor-hooks/slots").glob("*/condor_config")]
    wait_for("the slots' knobs", lambda: all("UPDATE_INTERVAL = 300" in path.read_text() for path in configurations))
    script = (
        'touch "$1"; for f in $X509_USER_PROXY $_CONDOR_CREDS/*; do until grep -q renewed $f; do sleep 1; done; done\n'
        "stat -c %a $X509_USER_PROXY $_CONDOR_CREDS $_CONDOR_CREDS/demo.use"
    )
    idle.ap.run("cp", "proxy.pem", "renewed.pem", user="alice")
    # A shadow reads this when it starts. The starter asks for tokens after 25 s, and the two must not meet.
    with extra_file(idle.ap, "/etc/condor/config.d/40-proxy.conf", "SHADOW_CHECKPROXY_INTERVAL = 18\n", 0o644):
        job = submit_witnessed(idle, SPLIT, script, "x509userproxy = ../renewed.pem\nuse_oauth_services = demo")
    idle.ap.shell("echo renewed-secret >>renewed.pem", user="alice")
    idle.ap.write("/var/lib/condor/oauth/alice/demo.use", '{"access_token": "renewed-secret"}', 0o600)
    job.wait()
    assert job.read() == "600\n700\n600\n"

    places = {"bridge": "/var/lib/condor-hooks /var/log/condor", "login": "/gpfs", "cn1": "/scratch", "cn2": "/scratch"}

    def copies():
        search = "grep -rlsD skip -E 'BEGIN PRIVATE KEY|(first|renewed)-secret' {} || true"
        return "".join(idle.rig[host].shell(search.format(folders)) for host, folders in places.items())

    wait_for("every copy to go", lambda: not copies(), timeout=60)


@both_series
def test_a_job_outlives_a_restart_of_its_schedd(idle):
    job = Gated(idle)
    job.running()
    wait_for("the starter to be known", lambda: job.job.tail() is not None)
    job.shows("cn1", "running")
    idle.ap.run("condor_restart", "-fast", "-schedd")
    wait_for("the reconnection", lambda: "Job reconnected" in job.job.log)
    job.shows("cn1", "running")
    job.finish()


@both_series
def test_node_and_phase_lapse_with_the_run_and_the_next_has_its_own(idle):
    job = Gated(idle, 'requirements = CondorHooksNode == ((NumShadowStarts > 0) =?= true ? "cn2" : "cn1")', first=None)
    job.shows("cn1", "running")
    job.job.command("condor_hold")
    job.job.wait(HELD)
    assert node_and_phase(job.job) == "undefined undefined"
    job.job.command("condor_release")
    seen = set()
    wait_for("the second run", lambda: seen.add(node_and_phase(job.job)) or "cn2 running" in seen, every=0.05)
    assert not [shown for shown in seen if "cn1" in shown]


def test_a_job_too_short_to_be_sampled_still_has_its_usage(idle):
    job = idle.submit("python3 -c 'x = b\"x\" * (300 << 20)'", "request_memory = 1000")
    job.wait()
    assert 300 << 10 < job.history()[0]["ResidentSetSize"] < 400 << 10
