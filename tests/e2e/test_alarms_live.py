"""What needs a person reaches the status and the monitor's ad, from its real cause."""

import pytest
from levers import extra_file

from condor_hooks.protocol.starter_deaths import StarterDeaths
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, HELD

QUICK = "CONDOR_HOOKS_MONITOR_INTERVAL = 0.5s\n"
WRONG = "/etc/condor/config.d/99-wrong.conf"


def alarm(pool, name, *words):
    """Wait until the status has the alarm with these words, and the collector has its name."""

    def raised():
        text = pool.status()["alarms"].get(name, "")
        return all(word in text for word in words) and text

    text = wait_for(f"the alarm {name} with {words}", raised)
    wait_for(f"{name} in the site's ad", lambda: name in advertised(pool))
    return text


def advertised(pool):
    return pool.ap.run("condor_status", "-subsystem", "CondorHooksSite", "-af", "Alarms").strip().split(",")


def cleared(pool, name):
    wait_for(f"the end of {name}", lambda: name not in advertised(pool) and name not in pool.status()["alarms"])


@pytest.mark.both_series
def test_starters_that_die_again_and_again(site):
    with extra_file(site.bridge, "/etc/condor/mistake.conf", "SLOT1_1_USER = nosuchuser\n", 0o644):
        site.configure(QUICK, STARTD_CONFIG="/etc/condor/mistake.conf")
        job = site.submit("true")
        alarm(site, "starters", "exited with status 1", "Failed to determine what user")
        site.configure()
    job.wait(reruns=True)


@pytest.mark.both_series
def test_no_starter_dies_of_what_users_get_wrong_or_order(idle):
    (slot,) = idle.slots('PartitionableSlot && CondorHooksNode == "cn1"')
    logs = idle.bridge.path(f"/var/log/condor/condor-hooks/cn1-{slot['CondorHooksAllocation']}")
    deaths, here = StarterDeaths(str(logs)), 'requirements = CondorHooksNode == "cn1"\n'
    deaths.problem(0)
    mistakes = ["transfer_input_files = gone", "transfer_output_files = gone", "executable = foreign"]
    mistakes.append("transfer_input_files = scp://alice@storage/data/gone")
    files = {"foreign": "#!/absent/interpreter\n"}
    wrong = [idle.submit("true", here + mistake, jobs=3, files=files) for mistake in mistakes]
    for jobs in wrong:
        jobs.wait(HELD, 3)
    stopped = idle.submit("sleep 600", here, jobs=3)
    stopped.wait(EXECUTE, 3)
    stopped.command("condor_vacate_job", "-fast")
    stopped.wait(EXECUTE, 6, reruns=True)
    stopped.command("condor_rm")
    wait_for("the starters' end", lambda: not idle.bridge.pids("^condor_starter"))
    assert deaths.problem(1) == ""


def test_nodes_that_stay_empty_beside_idle_jobs_and_a_slot_that_the_collector_lacks(site):
    site.configure(QUICK)
    (folder,) = site.bridge.path("/var/lib/condor-hooks/slots").glob("cn2-*")
    startd = (folder / "pid").read_text().split()[:1]
    site.ap.run("condor_off", "-fast", "-negotiator")
    site.bridge.kill("STOP", startd)
    try:
        query = 'MyType = "Query"\nTargetType = "Machine"\nRequirements = CondorHooksNode == "cn2"\n'
        site.ap.run("condor_advertise", "INVALIDATE_STARTD_ADS", "-", stdin=query)
        job = site.submit("sleep 600")
        alarm(site, "nodes", "1 node takes no jobs: the slot stays empty", "1 node takes no jobs: the collector has no")
    finally:
        site.bridge.kill("CONT", startd)
        site.ap.run("condor_on", "-negotiator")
    job.command("condor_rm")
    cleared(site, "nodes")


def test_a_token_that_only_root_can_read_is_watched(site):
    site.configure(QUICK)
    token = site.ap.run("condor_token_create", "-identity", "condor@testbed.test", "-lifetime", "600")
    with extra_file(site.bridge, "/etc/condor/tokens.d/short", token, 0o600):
        alarm(site, "token:bridge", "the token /etc/condor/tokens.d/short expires at")
    cleared(site, "token:bridge")


def test_a_site_that_was_taken_off_the_list_is_still_watched_and_steered(site):
    site.configure(QUICK)
    with extra_file(site.bridge, WRONG, "CONDOR_HOOKS_SITES =\n", 0o644):
        site.bridge.run("condor_reconfig")
        alarm(site, "configuration", "the bridge daemon and the slot supervisor and the monitor", "the site DEMO in")
        (monitor,) = site.bridge.programs("condor_hooks monitor daemon")
        site.bridge.kill("TERM", [monitor])
        wait_for("another monitor", lambda: site.bridge.programs("condor_hooks monitor daemon") not in ([], [monitor]))
        alarm(site, "configuration", "the monitor")
    site.configure(QUICK)
    cleared(site, "configuration")


@pytest.mark.both_series
def test_the_commands_do_without_a_configuration_that_htcondor_can_read(site):
    with extra_file(site.bridge, WRONG, "if\nthis is no knob\n", 0o644):
        assert site.bridge.attempt("condor_config_val", "LOG").returncode
        try:
            for command in (["pause", "DEMO"], ["usage"], ["status"]):
                done = site.bridge.attempt("condor-hooks", *command)
                assert done.returncode == 0 and "99-wrong.conf" in done.stderr, done.stderr
            assert done.stdout.startswith("DEMO: paused")
        finally:
            site.bridge.run("condor-hooks", "resume", "DEMO")
