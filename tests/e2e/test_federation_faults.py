"""A peer that is full, down, or shown an expired token."""

import pytest
import routed
from routed import COMPLETED, RUNNING, submit
from test_federation import TOKEN, federate

from condor_hooks.testbed.gateways import BATCH, SITES
from condor_hooks.testbed.host import wait_for

ONLY_AT_HOME = 'requirements = TARGET.Machine == "ce.testbed.test"'


@pytest.fixture(scope="module")
def sites(pool):
    with routed.running(pool) as both:
        yield both


@pytest.fixture(autouse=True)
def healed(pool):
    yield
    pool.rig.heal()


def submissions(gateway):
    return {ad["ClusterId"] for ad in (*gateway.ads("condor_q", "-all"), *gateway.ads("condor_history"))}


def ran_at_home_after_all(job):
    result = job.result()
    assert job.ad["ChirpCondorHooksSentTo"] == "peer.testbed.test"
    return result["GATEWAY"] == "ce" and "CONDOR_HOOKS_REROUTED_FROM" not in result


@pytest.mark.both_series(release=True)
def test_jobs_run_at_home_while_the_peer_is_down_and_go_there_again_when_it_is_back(pool, sites):
    ce, peer = sites
    federate(ce, peer, wait="60s", lease="60s")  # The jobs that are to run at the peer must start within the wait.
    script = '[ "$GATEWAY" = ce ] || sleep 600'
    running = submit(ce, token=ce.token(), script=script)
    wait, finish_at_the_peer = routed.until_released(peer, "cut")
    twice = submit(ce, token=ce.token(), script=f'[ "$GATEWAY" = ce ] || {{ {wait}; touch /tmp/finished; }}')
    unmatched = submit(ce, ONLY_AT_HOME, ce.token())
    running.wait(RUNNING), twice.wait(RUNNING)
    pool.rig.cut("ce", "peer")
    finish_at_the_peer()
    wait_for("a result at the peer", peer.host.path("/tmp/finished").exists)
    late = submit(ce, token=ce.token())
    assert ran_at_home_after_all(late) and ran_at_home_after_all(running) and ran_at_home_after_all(unmatched)
    assert ran_at_home_after_all(twice)
    wait_for("the lease to end the peer's copy", lambda: not peer.host.pids("^sleep 600"))

    pool.rig.heal()
    assert submit(ce, token=ce.token()).result()["GATEWAY"] == "peer"
    ce.host.path(f"{twice.folder}/out").unlink()
    assert twice.result()["GATEWAY"] == "ce" and twice.ad["JobStatus"] == COMPLETED


@pytest.mark.release
def test_a_job_that_the_peer_has_no_room_for_runs_at_home(sites):
    ce, peer = sites
    federate(ce, peer, wait="30s")
    job = submit(ce, ONLY_AT_HOME, ce.token())
    there = "RoutedFromJobId isnt undefined && JobStatus == 1"
    wait_for("the peer to have it", lambda: peer.ads(*BATCH, "condor_q", "-all", "-const", there))
    assert ran_at_home_after_all(job)
    wait_for("the peer's copy to go", lambda: not peer.ads(*BATCH, "condor_q", "-all", "-const", there))


def test_a_job_whose_copy_is_held_runs_at_home_once_the_schedd_has_removed_that(sites):
    ce, peer = sites
    federate(ce, peer)
    slow = ce.host.path("/etc/condor-batch/config.d/90-slow.conf")
    slow.write_text("PERIODIC_EXPR_INTERVAL = 15\n")
    ce.host.run(*BATCH, "condor_reconfig")
    try:
        job = submit(ce, ONLY_AT_HOME, ce.token())
        copy = job.copy()
        ce.host.run(*BATCH, "condor_hold", str(copy["ClusterId"]))
        assert ran_at_home_after_all(job)
    finally:
        slow.unlink()
        ce.host.run(*BATCH, "condor_reconfig")


def test_an_expired_token_is_reported_and_its_jobs_run_at_home(sites):
    ce, peer = sites
    federate(ce, peer, wait="5s", lease="60s")
    assert "The routes are good" in ce.host.run("condor-hooks", "routes", "check")
    ce.host.write(TOKEN, peer.token(SITES, lifetime=-3600), 0o600)
    assert f"{TOKEN} expired at" in ce.host.attempt("condor-hooks", "routes", "check").stderr
    ce.host.run("condor_restart", "-daemon", "schedd")
    query = ("condor_status", "-schedd", "-af", "CondorHooksTokenProblem")
    wait_for("the schedd's report", lambda: ce.host.run(*query).startswith(f"{TOKEN} expired at"))
    before = submissions(peer)
    assert ran_at_home_after_all(submit(ce, token=ce.token()))
    assert submissions(peer) <= before
