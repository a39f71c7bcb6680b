"""render, check and explain, with HTCondor's own tool and a configuration of their own. No router runs."""

import base64
import json

import pytest
import routed

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, ORDINARY

pytestmark = pytest.mark.both_series

VO = "https://vo.example"
SITE = """\
JOB_ROUTER_SOURCE_JOB_CONSTRAINT = TARGET.JobUniverse =?= 5
JOB_ROUTER_ROUTE_NAMES = Local
JOB_ROUTER_ROUTE_Local = TargetUniverse = 5
"""
ROUTES = routed.knobs(
    arm={"ARCH": "aarch64"},
    power={"ARCH": "ppc64le", "ISSUER": VO, "GROUPS": "/vo/power", "VOMS_VOS": "cms", "GATE": "false"},
)
TRANSFORMS = ("condor_config_val", "-schedd", "JOB_TRANSFORM_NAMES")
DROP_IN = "d/zz-condor-hooks-routes.conf"
CLAIM = {"KIND": "claim", "ARCH": "aarch64", "ISSUER": VO, "GATE": "false"}
PEER = {"KIND": "federation", "ISSUER": VO, "SCHEDD": "peer", "TOKEN_FILE": "/no/token"}


class Router:
    def __init__(self, host):
        self.host, self.folder = host, host.shell('d=$(mktemp -d); chmod 755 "$d"; echo "$d"').strip()
        self.write("root", f"include : /etc/condor/condor_config\nLOCAL_CONFIG_DIR = {self.folder}/d\n")
        self.write("d/10-site.conf", SITE)
        self.write("d/60-routes.conf", ROUTES)

    def write(self, name, text):
        self.host.write(f"{self.folder}/{name}", text)

    def read(self, name):
        return self.host.path(f"{self.folder}/{name}").read_text()

    def __call__(self, *arguments, fails=False):
        command = ["env", "-C", self.folder, f"CONDOR_CONFIG={self.folder}/root", "condor-hooks", "routes", *arguments]
        done = self.host.attempt(*command)
        assert bool(done.returncode) == fails and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stderr if fails else done.stdout


@pytest.fixture
def router(pool):
    router = Router(pool.ap)
    yield router
    pool.ap.run("rm", "-r", router.folder)


def listed(name, text):
    return f"JOB_ROUTER_ROUTE_NAMES = {name} $(JOB_ROUTER_ROUTE_NAMES)\nJOB_ROUTER_ROUTE_{name} @=end\n{text}\n@end\n"


def token(group):
    claims = json.dumps({"iss": VO, "exp": 2**40, "wlcg.groups": [group]})
    return f"header.{base64.urlsafe_b64encode(claims.encode()).decode()}.signature"


def test_check_passes_only_while_the_drop_in_follows_the_knobs(router):
    assert "missing or out of date" in router("check", fails=True)
    drafted = router("render", "--dry-run")
    router("render")
    assert drafted.endswith(router.read(DROP_IN))
    assert router("check") == "The routes are good. In order: arm, power, Local\n"
    router.write("d/70-more.conf", "CONDOR_HOOKS_ROUTE_ARM_MAX_JOBS = 7\n")
    assert "missing or out of date" in router("check", fails=True)


def test_a_router_needs_no_routes_of_its_own(router):
    router.write("d/10-site.conf", "")
    router("render")
    assert router("check") == "The routes are good. In order: arm, power\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("JOB_ROUTER_ROUTE_NAMES = Local Lost", "drops the route Lost"),
        (listed("Bad", "TargetUniverse = 5\nREQUIREMENTS Owner =="), "Bad"),
        (listed("Bad", "TargetUniverse = 5\nSET Rank 1 +"), "a job fails on its route"),
        ("JOB_ROUTER_ROUTE_Spare = TargetUniverse = 5", "no job can reach JOB_ROUTER_ROUTE_SPARE"),
        (routed.knobs(arm={}, power={}, peer=PEER), "cannot read /no/token"),
    ],
    ids=["undefined", "unparsable", "failing", "unlisted", "no token"],
)
def test_check_finds_what_the_router_passes_over(router, text, words):
    router.write("d/70-more.conf", f"{text}\n")
    router("render")
    assert words in router("check", fails=True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("CONDOR_HOOKS_ROUTE_ARM_ARCH = arm64", "expected X86_64, aarch64 or ppc64le"),
        (routed.knobs(arm={}, power={}, all=CLAIM, some={**CLAIM, "GROUPS": "/a"}), "no job can reach the route some"),
        ("JOB_ROUTER_ROUTE_NAMES = Local", "replaces JOB_ROUTER_ROUTE_NAMES"),
        (listed("First", "TargetUniverse = 5"), "put First after it"),
        ("JOB_ROUTER_ROUTE_Local = TargetUniverse = 5", "Local would take the jobs that wait"),
    ],
    ids=["architecture", "shadowed", "replaced", "overtaken", "falls through"],
)
def test_a_failed_render_leaves_the_old_drop_in(router, text, words):
    router("render")
    old = router.read(DROP_IN)
    router.write("d/zzz-later.conf", f"{text}\n")
    assert words in router("render", fails=True) and words in router("check", fails=True)
    assert router.read(DROP_IN) == old


def test_explain_takes_a_submit_file_and_a_token(router):
    router("render")
    router.write("job.sub", f'executable = /bin/true\n+WantRoute = "power"\n+AuthTokenIssuer = "{VO}"\nqueue 2\n')
    said = router("explain", "job.sub")
    assert 'Not arm: it needs stringListIMember(WantRoute, "arm") =?= true, and the job has WantRoute = "power"' in said
    assert "AuthTokenIssuer = undefined" in said and "The schedd holds it: The route power needs" in said

    router.write("token", token("/vo/power"))
    said = router("explain", "job.sub", "--token", "token")
    assert "The route power takes the job" in said and '  + CondorHooksRoute = "power"\n' in said
    old, new = (line for line in said.splitlines() if line[4:].startswith("Requirements = "))
    assert '"X86_64"' in old and '"X86_64"' not in new and new.endswith('TARGET.Arch == "ppc64le"')


@pytest.mark.parametrize(("group", "fits"), [("/vo/power", True), ("/vo", False)])
def test_explain_says_that_no_account_fits_a_token(router, group, fits):
    router.write("d/70-more.conf", f"CONDOR_HOOKS_ROUTES_TOKEN_USERS = {VO} /vo/power alice\n")
    router("render")
    router.write("job.ad", "JobPrio = 0\n")
    router.write("token", token(group))
    said = router("explain", "job.ad", "--token", "token")
    assert ("No line of CONDOR_HOOKS_ROUTES_TOKEN_USERS fits" in said) != fits


@pytest.mark.parametrize(
    ("ad", "verdict"),
    [
        ('WantRoute = "power"\nx509UserProxyVOName = "cms"\n', "The route power takes"),
        ('[ WantRoute = "power"; x509UserProxyVOName = "atlas" ]', "No route takes"),
        ('RoutedBy = "jobrouter"\nRoutedFromJobId = "7.0"\n', "a copy that it made. Explain the job 7.0"),
        ('RoutedBy = "upstream"\nWantRoute = "power"\n', "Not power: it needs"),
        ('Owner = "zo\N{LATIN SMALL LETTER E WITH DIAERESIS}"\r\n', "The route Local takes"),
    ],
)
def test_explain_takes_an_ad(router, ad, verdict):
    router("render")
    router.write("job.ad", ad)
    assert verdict in router("explain", "job.ad")


def test_explain_says_what_is_wrong_with_its_input(router):
    router.write("prose", "These are not the ads\n")
    assert "neither a job ad nor a submit file" in router("explain", "prose", fails=True)
    assert "cannot read nothing" in router("explain", "nothing", fails=True)
    router.write("job.ad", "Owner = 1\n")
    assert "holds no token" in router("explain", "job.ad", "--token", "prose", fails=True)


LOCAL = "TargetUniverse = 5\n"
MAPPED = "JOB_ROUTER_CLASSAD_USER_MAP_NAMES = groups\nCLASSAD_USER_MAPDATA_groups = * alice cms\n"


@pytest.mark.both_series(release=True)
@pytest.mark.parametrize(
    ("text", "flaw", "verdict"),
    [
        (listed("Own", LOCAL + 'Requirements = Owner == "bob"'), "write `REQUIREMENTS Owner ==", "route Own takes"),
        (listed("Own", LOCAL + 'REQUIREMENTS TARGET.Owner == "alice"'), "has TARGET.", "TARGET is undefined"),
        (listed("A", LOCAL + "REQUIREMENTS Owner > 5"), "is an error for a plain job", "hides the job"),
        (listed("Own", "TargetUniverse = vanilla"), "without a GridResource", "+ JobUniverse = 9"),
        (listed("Own", LOCAL + 'requirements MY.Owner == "alice" && \\\n  true'), None, "route Own takes"),
        (MAPPED + listed("Own", LOCAL + 'REQUIREMENTS userMap("groups", Owner) =?= "cms"'), None, "route Own takes"),
        (listed("Own", LOCAL + "EditJobInPlace = true"), None, "edits the job in place"),
        ("JOB_ROUTER_CREATE_IDTOKEN_NAMES = t\n" + listed("Own", LOCAL + 'SendIDTokens = "t"'), None, "Own takes"),
        ("JOB_ROUTER.JOB_ROUTER_SOURCE_JOB_CONSTRAINT = JobPrio > 0", None, "it needs JobPrio > 0"),
        ("JOB_ROUTER_ROUND_ROBIN_SELECTION = true\n" + listed("Own", LOCAL), None, "Own, Local take such jobs in turn"),
        ("JOB_ROUTER_MAX_JOBS = 0", "takes no job", "JOB_ROUTER_MAX_JOBS is 0"),
    ],
    ids=lambda value: "" if value is None or "\n" in value else value[:20],
)
def test_check_and_explain_read_a_sites_route_as_the_router_does(router, text, flaw, verdict):
    router.write("d/60-routes.conf", f"{text}\n")
    router.write("job.ad", 'Owner = "alice"\n')
    assert (flaw or "The routes are good") in router("check", fails=bool(flaw))
    assert verdict in router("explain", "job.ad")


SLURM = listed("Slurm_Cluster", 'GridResource = "batch slurm"').replace(" $(JOB_ROUTER_ROUTE_NAMES)", "")


@pytest.mark.both_series(release=True)
@pytest.mark.parametrize(
    ("site", "knobs", "words"),
    [
        (SLURM, {}, '+ BatchExtraSubmitArgs = "--constraint=aarch64"'),
        (SLURM.replace("slurm", "pbs"), {"PARTITION": "armq"}, '+ BatchQueue = "armq"'),
        (
            SLURM.replace("GridResource =", "SET GridResource").replace("slurm", "lsf me@host"),
            {"PARTITION": "q"},
            "@host",
        ),
        (SLURM.replace("slurm", "sge"), {}, "ARM_PARTITION is not set: expected the sge queue"),
        (SLURM, {"SITE": "T3_HPC"}, "idle in the CE's own schedd"),
        (SITE, {}, "idle in the CE's own schedd"),
    ],
    ids=["slurm", "pbs", "lsf over ssh", "sge", "a bridge's slots", "no batch system"],
)
def test_no_job_is_routed_into_a_ces_own_schedd(router, site, knobs, words):
    router.write("d/10-site.conf", "JOB_ROUTER_NAME = htcondor-ce\nDAEMON_LIST = MASTER\n")
    router.write("d/20-site.conf", f"JOB_ROUTER_SOURCE_JOB_CONSTRAINT = true\n{site}")
    router.write("d/60-routes.conf", routed.knobs(arm={"ARCH": "aarch64", **knobs}))
    router.write("job.ad", 'WantRoute = "arm"\n')
    refused = words.startswith(("ARM", "idle"))
    assert words in router("render", fails=refused) + ("" if refused else router("explain", "job.ad"))


def test_every_command_names_a_byte_order_mark(router):
    router.write("d/60-routes.conf", f"\N{BYTE ORDER MARK}{ROUTES}")
    environment = ("env", f"CONDOR_CONFIG={router.folder}/root", "condor-hooks")
    for command in ("check", "routes render", "routes check", "routes explain 1.0", "report", "gpus usage"):
        done = router.host.attempt(*environment, *command.split())
        assert done.returncode and "60-routes.conf starts with a byte-order mark" in done.stdout + done.stderr, command


def test_explain_refuses_what_has_no_end_and_reads_windows_files(router):
    router("render")
    for text, words in (("queue 1000000", "more than 10000 jobs"), ("include : /dev/zero\nqueue", "its limits")):
        router.write("job.sub", f"executable = /bin/true\n{text}\n")
        assert words in router("explain", "job.sub", fails=True)
    assert "longer than 1 MiB" in router("explain", "/dev/zero", fails=True)
    router.write("job.sub", '\N{BYTE ORDER MARK}executable = /bin/true\r\n+WantRoute = \\\r\n"arm"\r\nqueue\r\n')
    router.write("job.ads", 'ClusterId = 1\r\nWantRoute = "arm"\r\n\r\n' + 'WantRoute = "power"\r\n\r\n' * 10**5)
    assert all("The route arm takes" in router("explain", name) for name in ("job.sub", "job.ads"))


def test_a_job_that_asks_for_a_route_does_not_run_in_its_schedds_own_pool_first(pool, router):
    router("render")
    drop_in = pool.ap.path("/etc/condor/config.d/zz-routes.conf")
    drop_in.write_text(router.read(DROP_IN))
    pool.ap.run("condor_reconfig", "-schedd")
    try:
        wait_for("the transform", lambda: "CondorHooksRoutes" in pool.ap.attempt(*TRANSFORMS).stdout)
        own = 'requirements = member(OpSys, {"LINUX"}) && Name != "$(DOLLAR)(LOG)"'
        asks = pool.submit("true", f'+WantRoute = "arm"\n{own}', site=ORDINARY)
        pool.submit("true", '+WantRoute = "moon"\npriority = -1', site=ORDINARY).wait()
        assert not asks.count(EXECUTE) and '"$(LOG)"' in asks.queued()[0]["Requirements"]
        asks.command("condor_qedit", "RouteName", '"arm"')  # as the router does to its copy
        asks.wait()
    finally:
        drop_in.unlink()
        pool.ap.run("condor_reconfig", "-schedd")
