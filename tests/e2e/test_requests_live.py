"""Other systems ask for allocations, by ads in the collector."""

import json
import time

import pytest
from levers import cycles, extra_file, queue_stalled

from condor_hooks.testbed.host import wait_for

ENTRY = "DEFAULT@DEMO@T3_DEMO_HPC"
# The attributes with which a GlideinWMS frontend asks, less its URLs, figures and encrypted parameters.
FRONTEND = """MyType = "glideclient"
GlideinMyType = "glideclient"
Name = "1234_{entry}@cms.main"
ClientName = "cms.main"
ReqName = "{entry}"
ReqGlidein = "{entry}"
ReqIdleGlideins = {idle}
ReqMaxGlideins = {most}
ReqRemoveExcess = "{excess}"
ReqRemoveExcessMargin = 0
ReqIdleLifetime = "0"
{more}
"""


@pytest.fixture
def following(empty):
    """Both users may advertise, and the site follows alice."""
    knobs = "ALLOW_ADVERTISE_MASTER = $(ALLOW_DAEMON) alice@testbed.test bob@testbed.test\n"
    with extra_file(empty.ap, "/etc/condor/config.d/60-requesters.conf", knobs, 0o644):
        empty.ap.run("condor_reconfig", "-collector")
        empty.configure("CONDOR_HOOKS_MONITOR_INTERVAL = 2s", POLICY="request", REQUESTERS="alice@testbed.test")
        early = entry(empty).get("Edition")  # The monitor withdraws this one if the daemon's restart was slow.
        wait_for("the entry", lambda: entry(empty).get("Edition") not in (None, early))
        yield empty
    empty.ap.run("condor_reconfig", "-collector")


def entry(pool, kind="glidefactory"):
    shown = pool.ap.run("condor_status", "-any", "-json", "-constraint", f'GlideinMyType == "{kind}"')
    return json.loads(shown)[0] if shown.strip() not in ("", "[\n]") else {}


def ask(pool, idle, most, excess="NO", user="alice", more=""):
    ad = FRONTEND.format(entry=ENTRY, idle=idle, most=most, excess=excess, more=more)
    pool.ap.run("condor_advertise", "UPDATE_MASTER_AD", "-", user=user, stdin=ad)


def held(pool, count):
    wait_for(f"{count} allocations", lambda: len(pool.allocations()) == len(pool.status()["allocations"]) == count)


@pytest.mark.both_series
def test_a_named_user_holds_allocations_within_the_caps_until_the_request_is_replaced_or_expires(following):
    def request(*arguments, user="alice"):
        return following.ap.attempt("condor-hooks", "request", *arguments, user=user)

    refused = request("demo", "1", "--for", "1h", user="bob")
    assert refused.returncode and "REQUESTERS does not name bob@testbed.test" in refused.stderr
    assert "no entry of the site 'other'" in request("other", "1", "--for", "1h").stderr
    began = time.time()
    assert f"asks {ENTRY} for 5 allocations until" in request("demo", "5", "--for", "1h").stdout
    following.wait_for_note("alice@testbed.test asked for 5 to be held, but the site's MAX_ALLOCATIONS")
    slots = following.settle()
    assert {"@".join(slot[f"GLIDEIN_{part}"] for part in ("Entry_Name", "Name", "Factory")) for slot in slots} == {
        ENTRY
    }
    collector = following.bridge.run("condor_config_val", "COLLECTOR_HOST").strip().partition(":")[0]
    assert {slot["GLIDEIN_Schedd"] for slot in slots} == {f"bridge@{collector}"}
    wait_for("the entry's count", lambda: entry(following)["GlideinMonitorTotalStatusRunning"] == 2)
    assert not request("T3_DEMO_HPC", "1", "--for", "1h").returncode
    held(following, 1)
    assert not request("DEMO", "1", "--for", "5s").returncode
    held(following, 0)
    assert [decision["action"] for decision in following.decisions(began)].count("submit") == 2


@pytest.mark.both_series(release=True)
def test_a_frontend_is_followed_until_it_falls_silent_and_a_stranger_is_not(following):
    assert entry(following, "glidefactoryglobal")["PubKeyValue"].startswith("-----BEGIN PUBLIC KEY-----")
    assert (entry(following)["GLIDEIN_CPUS"], entry(following)["GLIDEIN_In_Downtime"]) == (8, "False")
    with queue_stalled(following):
        ask(following, 2, 2, user="bob", more='AuthenticatedIdentity = "alice@testbed.test"')
        following.wait_for_note("is ignored, as REQUESTERS does not name bob@testbed.test")
        assert not following.allocations()
        ask(following, 2, 5)
        held(following, 2)
        ask(following, 1, 5)
        following.wait_for_note("1 waiting, and 5 in all")
        cycles(following, 2)
        assert len(following.allocations()) == 2
        ask(following, 1, 5, "IDLE")
        held(following, 1)
        following.bridge.run("condor-hooks", "pause", "DEMO")
        wait_for("the downtime", lambda: entry(following)["GLIDEIN_In_Downtime"] == "True")
        following.configure(POLICY="request", REQUESTERS="alice@testbed.test", REQUEST_TIMEOUT="1s")
        held(following, 0)
    following.configure()
    wait_for("the entry to go", lambda: not entry(following))
