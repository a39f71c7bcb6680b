"""Routes to another schedd: a peer site's CE, and the pool of a bridge."""

import pytest
import routed
from routed import COMPLETED, IDLE, RUNNING, submit

from condor_hooks.testbed import boot
from condor_hooks.testbed.gateways import SITES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import SPLIT

pytestmark = pytest.mark.both_series

TOKEN = "/etc/grid-security/site.token"
COPIES = "/run/condor-hooks-peers"
PILOT = """\
CONDOR_HOST = ap.testbed.test
DAEMON_LIST = MASTER, STARTD
LOCAL_DIR = $ENV(PWD)
LOG = $(LOCAL_DIR)
LOCK = $(LOCAL_DIR)
SPOOL = $(LOCAL_DIR)
EXECUTE = $(LOCAL_DIR)/execute
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
USE_SHARED_PORT = false
SEC_TOKEN_DIRECTORY = $(LOCAL_DIR)/tokens
SEC_DEFAULT_AUTHENTICATION = REQUIRED
ALLOW_READ = *
ALLOW_DAEMON = *
ALLOW_WRITE = *
ALLOW_NEGOTIATOR = *
ENABLE_IPV6 = false
RUNBENCHMARKS = false
BASE_CGROUP =
NUM_CPUS = 4
STARTD_NAME = pilot
GLIDEIN_CMSSite = "$ENV(PILOT)"
STARTD_ATTRS = GLIDEIN_CMSSite
START = TARGET.DESIRED_Sites == GLIDEIN_CMSSite
include : $(LOCAL_DIR)/gate.conf
"""


def federate(home, peer, wait="10m", lease="40m", **more):
    """The site's jobs include those that its peer sends, so only their mark keeps them from bouncing."""
    home.host.write(TOKEN, peer.token(SITES))
    route = {"KIND": "federation", "SCHEDD": peer.name, "TOKEN_FILE": TOKEN, "MAX_WAIT": wait, "LEASE": lease}
    home.configure(routed.knobs(partner={**route, "ACCOUNTS": "vo, partner", **more}))


@pytest.fixture(scope="module")
def sites(pool):
    with routed.running(pool) as both:
        yield both


@pytest.fixture(scope="module")
def exchange(sites):
    ce, peer = sites
    federate(ce, peer, MAX_JOBS=2)
    federate(peer, ce)
    script, release = routed.until_released(peer, "exchange")
    hostile = '+remote_CondorHooksReroutedFrom = undefined\n+remote_WantRoute = "arm"\nenvironment = "MINE=\'a b\'"'
    sent = [submit(ce, commands, ce.token(), script) for commands in ("", hostile)]
    back = submit(peer, token=peer.token(), script="exit 7")
    for job in sent:
        job.copy()
    jobs = {"over quota": submit(ce, token=ce.token()), "other account": submit(ce)}
    for job in sent:
        job.wait(RUNNING)
    jobs["over quota"].result()
    release()
    return {"out": sent[0], "hostile": sent[1], "back": back, **jobs}


@pytest.mark.parametrize(
    ("name", "home", "there"), [("out", "ce", "peer"), ("hostile", "ce", "peer"), ("back", "peer", "ce")]
)
def test_each_site_runs_the_others_jobs_and_none_bounces(exchange, name, home, there):
    result = exchange[name].result()
    assert (result["GATEWAY"], result["RouteName"], result["Owner"]) == (there, "Condor_Pool", "partner")
    assert result["CondorHooksReroutedFrom"] == result["CONDOR_HOOKS_REROUTED_FROM"] == f"{home}.testbed.test"
    assert exchange[name].ad["ChirpCondorHooksSentTo"] == f"{there}.testbed.test"


def test_a_rerouted_job_keeps_its_environment_and_its_exit_code(exchange):
    assert exchange["hostile"].result()["MINE"] == "a b"
    assert exchange["back"].wait(COMPLETED)["ExitCode"] == 7


@pytest.mark.parametrize("name", ["over quota", "other account"])
def test_other_jobs_run_at_home_unmarked(exchange, name):
    result = exchange[name].result()
    assert result["GATEWAY"] == "ce" and not {"CondorHooksReroutedFrom", "CONDOR_HOOKS_REROUTED_FROM"} & set(result)


def test_the_jobs_account_cannot_get_the_sites_token(sites, exchange):
    ce, peer = sites
    exchange["out"].result(), exchange["hostile"].result()
    secret = ce.host.path(TOKEN).read_text().strip()
    own = "mkdir -p ~/.condor; echo CONDOR_GAHP_WORKER = /bin/false >~/.condor/user_config"
    ce.host.shell(own, user="vo")  # Condor-C would fail if it obeyed.
    script, release = routed.until_released(peer, "token")
    job = submit(ce, token=ce.token(), script=script)
    job.wait(RUNNING)
    helpers = ce.host.pids("^/usr/sbin/condor_c-gahp")
    paths = [TOKEN, COPIES, *(f"/proc/{pid}/{name}" for pid in helpers for name in ("environ", "maps"))]
    for path in (*paths, *ce.host.find(COPIES, "-type", "f").split()):
        said = ce.host.attempt("head", "-c1", path, user="vo")
        assert "Permission denied" in said.stderr or "No such" in said.stderr, path
    assert helpers and secret in ce.host.shell(f"cat {COPIES}/*/token")
    assert COPIES + "/" not in ce.host.run("ps", "-eww", "-o", "args") + str(job.copy())

    ce.host.write(TOKEN, renewed := peer.token(SITES), 0o600)
    wait_for("the renewed token", lambda: secret not in ce.host.shell(f"cat {COPIES}/*/token"))
    assert renewed.strip() in ce.host.shell(f"cat {COPIES}/*/token")
    release()
    assert job.result()["GATEWAY"] == "peer"
    ce.host.shell("rm -r ~/.condor", user="vo")


@pytest.mark.both_series(release=True)
def test_only_a_rerouted_pilot_refuses_a_merge(pool, sites, exchange):
    ce, _ = sites
    exchange["out"].result(), exchange["hostile"].result()
    files = {
        "pilot.conf": PILOT,
        "gate.conf": (boot.DROP_INS / "95-condor-hooks-pilot.conf").read_text(),
        "pool.token": pool.ap.run("condor_token_create", "-identity", "condor@testbed.test", "-lifetime", "600"),
    }
    script = (
        "mkdir -p pilot/{tokens,execute}; mv *.conf pilot; install -m 600 pool.token pilot/tokens; cd pilot\n"
        'env -i PWD="$PWD" PILOT="$PILOT" CONDOR_HOOKS_REROUTED_FROM="$CONDOR_HOOKS_REROUTED_FROM" \\\n'
        '    CONDOR_CONFIG="$PWD/pilot.conf" /usr/sbin/condor_master -f &\n'
        f"{routed.until_released(ce, 'pilots')[0]}; kill -QUIT $!; wait"
    )
    commands = f"transfer_input_files = {','.join(files)}\nenvironment = PILOT="
    pilots = [
        submit(ce, commands + "FAR", ce.token(), script, files),
        submit(ce, commands + "NEAR", None, script, files),
    ]
    try:
        merge = '+CMS_JobType = "Merge"'
        far_merge = pool.submit("hostname -s", merge, site="FAR")
        far_other = pool.submit("hostname -s", '+CMS_JobType = "Production"', site="FAR")
        near_merge = pool.submit("hostname -s", merge, site="NEAR")
        far_other.wait(), near_merge.wait()
        assert (far_other.read(), near_merge.read()) == ("peer\n", "ce\n")
        (ad,) = far_merge.queued()
        assert (ad["JobStatus"], ad.get("NumJobMatches", 0)) == (IDLE, 0)
        far_merge.command("condor_qedit", "CMS_JobType", '"Processing"')
        far_merge.wait()
    finally:
        pool.ap.attempt("condor_rm", "-all")
        for site in sites:
            routed.until_released(site, "pilots")[1]()
    assert [pilot.result()["GATEWAY"] for pilot in pilots] == ["peer", "ce"]
    wait_for("the pilots' slots to go", lambda: not pool.slots("CondorHooksReroutedFrom isnt undefined"))


@pytest.mark.both_series(release=True)
def test_jobs_for_an_hpc_site_are_pulled_into_the_bridges_pool(idle, sites):
    ce, _ = sites
    token = idle.ap.run("condor_token_create", "-identity", "alice@testbed.test", "-lifetime", "600")
    ce.host.shell('umask 077; mkdir -p .condor/tokens.d; echo "$1" >.condor/tokens.d/ap', token, user="alice")
    there = {"SITE": SPLIT, "SCHEDD": "ap.testbed.test", "COLLECTOR": "ap.testbed.test:9618"}
    ce.configure(routed.knobs(pull={"KIND": "site", **there}, hpc=there))
    witness = "/gpfs/projects/demo/pulled"
    script = f"hostname -s >node; until [ -e {witness} ]; do sleep 0.2; done; exit 3"
    pulled = submit(ce, f'+DESIRED_Sites = "T1_ELSEWHERE, {SPLIT}"\n+maxWallTime = 60', script=script)
    asked = submit(ce, '+WantRoute = "hpc"\n+maxWallTime = 60', script="hostname -s >node")
    other = submit(ce, f'+DESIRED_Sites = "{SPLIT}_2"')
    pulled.wait(RUNNING)
    idle.login.write(witness, "")
    for job, route in ((pulled, "pull"), (asked, "hpc")):
        assert (job.result()["GLIDEIN_CMSSite"], job.result()["RouteName"]) == (SPLIT, route)
        assert ce.host.path(f"{job.folder}/node").read_text().strip() in boot.NODES
    assert (pulled.ad["ExitCode"], other.result()["RouteName"]) == (3, "Condor_Pool")
    idle.login.path(witness).unlink()
