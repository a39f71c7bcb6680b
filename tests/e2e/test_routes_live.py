"""Routes by request and by claim, on a real router. One batch of jobs serves most tests."""

import pytest
import routed
from routed import HELD, IDLE, RUNNING, submit

from condor_hooks.testbed.gateways import BATCH, OTHER_VO, SCOPES, VO, Gateway
from condor_hooks.testbed.host import wait_for

pytestmark = pytest.mark.both_series

ROUTES = routed.knobs(
    arm={"ARCH": "aarch64", "MAX_JOBS": 2},
    x86={"ARCH": "x86_64"},
    power={"ARCH": "ppc64le", "ISSUER": VO, "GROUPS": "/vo/special"},
    a100={"GPU_MODEL": "A100", "MIXED_GPUS": "true"},
    v100={"GPU_MODEL": "tesla v100"},
    a10={"GPU_MODEL": "A10", "MIXED_GPUS": "true"},
    by_group={"KIND": "claim", "ARCH": "ppc64le", "ISSUER": VO, "GROUPS": '/vo/power, /a"||true||"b'},
    by_scope={"KIND": "claim", "ARCH": "ppc64le", "ISSUER": VO, "SCOPES": "compute.special"},
    by_subject={"KIND": "claim", "ARCH": "ppc64le", "ISSUER": VO, "SUBJECTS": "builder", "MAX_JOBS": 2},
    nowhere={"SITE": "T3_XX_NOWHERE", "MAX_IDLE_JOBS": 1},
)
# As in HTCondor-CE, with an attribute in the place of its 30 minutes.
ROUTES += """\
HOLD_CLAUSE_2 = JobStatus == 1 && RoutedToJobId is undefined && Overdue =?= true
SYSTEM_PERIODIC_HOLD = $(HOLD_CLAUSE_2)
"""
POWER = 'requirements = TARGET.Arch == "ppc64le"\n'
FORGED = (
    f'+orig_AuthTokenIssuer = "{VO}"\n+orig_AuthTokenGroups = "/vo/special,/vo/power"\n'
    '+CondorHooksRoute = "power"\n+RouteName = "power"\n'
)
OWN_REQUIREMENTS = 'regexp("^slot\\d", TARGET.Name) && TARGET.Name != "$(DOLLAR)(FULL_HOSTNAME)"'


@pytest.fixture(scope="module")
def ce(pool):
    with routed.running(pool) as (ce, _):
        ce.configure(ROUTES)
        yield ce


@pytest.fixture(scope="module")
def jobs(ce):
    plain, special = ce.token(groups=["/vo"]), ce.token(groups=["/vo", "/vo/special"])
    wanted = {
        "plain": ("", plain),
        "unknown route": ('+WantRoute = "moon"', None),
        "number for a route": ("+WantRoute = 5", None),
        "arm": (f'+WantRoute = "ARM"\nrequirements = {OWN_REQUIREMENTS}', None),
        "x86": ('+WantRoute = "x86"\nrequirements = Arch == "aarch64"', None),
        "not power": ('+WantRoute = "x86"\nrequirements = !(TARGET.Arch == "ppc64le")', None),
        "choice": ('+WantRoute = "arm"\nrequirements = Arch == "X86_64" ? false : member(OpSys, {"LINUX"})', None),
        "list": ('requirements = Arch == "X86_64" || Arch == "aarch64"', ce.token(groups=["/vo/power"])),
        "too big": ('+WantRoute = "x86"\nrequest_cpus = 99', None),
        "power": ('+WantRoute = "power"', special),
        "a100": ('+WantRoute = "a100"', None),
        "a10": ('+WantRoute = "a10"', None),
        "a100 of capability 7": ('+WantRoute = "a100"\nrequest_gpus = 1\nrequire_gpus = Capability < 7.5', None),
        "flat v100": ('+WantRoute = "v100"\nrequest_gpus = 2', None),
        "by_group": ("", ce.token(groups=["/vo/power"])),
        "by_scope": ("", ce.token(scope=f"{SCOPES} compute.special")),
        "by_subject": ("", ce.token(sub="builder")),
        "odd group": ("", ce.token(groups=['/a"||true||"b'])),
        "similar group": ("", ce.token(groups=["/vo/powerless", "/VO/POWER"])),
        "other issuer": ("", ce.token(OTHER_VO, ["/vo", "/vo/power"], sub="builder")),
        "no claim": ('+WantRoute = "power"', plain),
        "no token": ('+WantRoute = "power"', None),
        "routed upstream": ('+WantRoute = "power"\n+RoutedBy = "upstream"', plain),
        "forged request": (f'+WantRoute = "power"\n{FORGED}', plain),
        "forged marks": (POWER + FORGED, plain),
        "direct": (POWER, special),
    }
    return {name: submit(ce, *how) for name, how in wanted.items()}


def stays_idle(job):
    """Its copy is refused by a negotiation cycle that is known to have ended."""
    copy = job.copy()
    wait_for("the negotiator's verdict", lambda: "LastRejMatchReason" in job.copy() or job.copy()["JobStatus"] != IDLE)
    assert (job.copy()["JobStatus"], job.copy().get("NumJobMatches", 0)) == (IDLE, 0)
    return copy


@pytest.mark.parametrize("name", ["plain", "unknown route", "number for a route", "similar group", "other issuer"])
def test_other_jobs_go_where_they_went_before(jobs, name):
    result = jobs[name].result()
    assert (result["RouteName"], result["Arch"], result["GATEWAY"]) == ("Condor_Pool", "X86_64", "ce")
    assert "CondorHooksRoute" not in result


@pytest.mark.parametrize(("name", "arch"), [("arm", "aarch64"), ("x86", "X86_64"), ("power", "ppc64le")])
def test_a_request_reaches_its_architecture(jobs, name, arch):
    assert (jobs[name].result()["RouteName"], jobs[name].result()["Arch"]) == (name, arch)


def test_a_job_that_only_excludes_another_architecture_still_matches(jobs):
    assert jobs["not power"].result()["RouteName"] == "x86"


def test_a_job_that_chooses_by_architecture_gets_the_branch_of_the_routes_machines(jobs):
    assert jobs["choice"].result()["Arch"] == "aarch64"


def test_a_claim_leaves_a_job_that_cannot_run_on_its_machines_to_the_next_route(ce, jobs):
    assert jobs["list"].result()["RouteName"] == "Condor_Pool"
    said = ce.host.run("condor-hooks", "routes", "explain", jobs["list"].id)
    assert "Not by_group: the job's requirements cannot be true on ppc64le" in said


def test_a_routed_job_keeps_its_other_requirements(ce, jobs):
    assert stays_idle(jobs["too big"])["RouteName"] == "x86"
    jobs["arm"].result()
    query = [*BATCH, "condor_history", "-const", f'RoutedFromJobId == "{jobs["arm"].id}"', "-af:r", "Requirements"]
    text = wait_for("the history", lambda: ce.host.run(*query))
    assert 'regexp("^slot\\d",TARGET.Name) && TARGET.Name != "$(FULL_HOSTNAME)"' in text


def test_a_gpu_model_is_picked_among_a_machines_devices(jobs):
    assert jobs["a100"].result()["AssignedGPUs"] == "GPU-b1223334"
    assert "MIXED" in jobs["a100"].result()["Name"]


def test_a_gpu_model_is_found_by_its_flat_name(jobs):
    assert "FLAT" in jobs["flat v100"].result()["Name"]


@pytest.mark.both_series(release=True)
def test_a_gpu_model_is_found_by_its_nested_name_once_no_other_is_free(ce, jobs):
    script, release = routed.until_released(ce, "nested")
    job = submit(ce, '+WantRoute = "v100"\nrequirements = regexp("MIXED", TARGET.Name)')
    jobs["a100"].result()
    submit(ce, '+WantRoute = "a100"', script=script)
    assert job.result()["AssignedGPUs"] == "GPU-a0223334"
    release()


@pytest.mark.parametrize("name", ["a10", "a100 of capability 7"])
def test_no_other_gpu_will_do(jobs, name):
    assert stays_idle(jobs[name])["RouteName"] == name.split()[0]


@pytest.mark.parametrize("name", ["by_group", "by_scope", "by_subject", "odd group"])
def test_a_claim_selects_the_route(jobs, name):
    result = jobs[name].result()
    assert (result["RouteName"], result["Arch"]) == (name.replace("odd ", "by_"), "ppc64le")


@pytest.mark.parametrize("name", ["no claim", "no token", "routed upstream", "forged request"])
def test_a_request_without_the_claim_is_told_why(jobs, name):
    reason = jobs[name].wait(HELD)["HoldReason"]
    assert reason.startswith(f"The route power needs a token of {VO} with the group /vo/special")
    assert not jobs[name].copies()


@pytest.mark.parametrize("name", ["forged marks", "direct"])
def test_the_gate_refuses_a_job_that_asks_for_the_architecture_directly(jobs, name):
    copy = stays_idle(jobs[name])
    assert copy["RouteName"] == "Condor_Pool" and "CondorHooksRoute" not in copy


def test_the_claims_can_be_neither_submitted_nor_edited(ce):
    claims = {"AuthTokenIssuer": VO, "AuthTokenGroups": "/vo/special"}
    commands = "".join(f'+{name} = "{value}"\n' for name, value in claims.items())
    job = routed.prepare(ce, f'{commands}+WantRoute = "power"', ce.token())
    done = job.attempt("condor_submit", "-terse", "-spool", "job.sub")
    if not done.returncode:  # the schedd either refuses them or drops them
        job.id = done.stdout.split()[0]
        assert "AuthTokenGroups" not in job.wait(HELD)
    job = submit(ce, '+WantRoute = Wish\n+Wish = "power"', ce.token())
    job.wait(HELD)
    for name, value in claims.items():
        job.attempt("condor_qedit", job.id, name, f'"{value}"')
    job.run("condor_qedit", job.id, "RoutedBy", '"someone"', "CondorHooksRoute", '"power"')  # which spare it the hold
    job.run("condor_release", job.id)
    routed.wait_for_polls(ce)
    assert job.ad["JobStatus"] == IDLE and "AuthTokenGroups" not in job.ad and not job.copies()


def test_a_submitter_cannot_write_to_the_batch_schedd(ce, jobs):
    job = routed.prepare(ce, POWER + FORGED)
    assert job.attempt(*BATCH, "condor_submit", "job.sub").returncode
    copy = jobs["direct"].copy()
    edit = [*BATCH, "condor_qedit", str(copy["ClusterId"]), "CondorHooksRoute", '"power"']
    assert ce.host.attempt(*edit, user="special").returncode
    assert "CondorHooksRoute" not in jobs["direct"].copy()


def test_a_running_job_cannot_mark_itself(ce):
    chirp = "/usr/libexec/condor/condor_chirp set_job_attr"
    script, release = routed.until_released(ce, "chirp")
    job = submit(
        ce, "want_io_proxy = true", script=f"""{chirp} CondorHooksRoute '"power"'; {chirp} Tried true; {script}"""
    )
    wait_for("the job's edits", lambda: job.copy().get("Tried"))
    assert "CondorHooksRoute" not in job.copy()
    release()


def test_no_other_schedd_of_the_pool_accepts_the_mark(pool, ce):
    drop_in, other = "/etc/condor-batch/config.d/zz-condor-hooks-pool.conf", Gateway(pool.rig["peer"])
    job = routed.prepare(other, "hold = true")
    job.id = job.run(*BATCH, "condor_submit", "-terse", "job.sub").split()[0]

    def takes(mark):
        job.attempt(*BATCH, "condor_qedit", job.id, "CondorHooksRoute", f'"{mark}"')
        return job.run(*BATCH, "condor_q", job.id, "-af", "CondorHooksRoute").strip() == mark

    assert takes("unguarded")
    other.host.write(drop_in, ce.host.path(drop_in).read_text())
    other.host.run(*BATCH, "condor_reconfig")
    live = [*BATCH, "condor_config_val", "-schedd", "SECURE_JOB_ATTRS"]
    wait_for("the schedd's new knobs", lambda: "CondorHooksRoute" in other.host.attempt(*live).stdout)
    assert not takes("power")
    marked = routed.prepare(other, f"hold = true\n{FORGED}")
    marked.attempt(*BATCH, "condor_submit", "job.sub")  # the schedd either refuses the mark or drops it
    assert not other.ads(*BATCH, "condor_q", "-all", "-const", 'CondorHooksRoute == "power"')


@pytest.mark.both_series(release=True)
@pytest.mark.parametrize(
    ("route", "arch"), [("arm", "aarch64"), pytest.param("by_subject", "ppc64le", marks=pytest.mark.release)]
)
def test_at_its_quota_a_route_makes_jobs_wait(ce, jobs, route, arch):
    jobs[route].result()
    how = ('+WantRoute = "arm"', None) if route == "arm" else ("", ce.token(sub="builder"))
    script, release = routed.until_released(ce, f"quota-{route}")
    first = [submit(ce, *how, script=script) for _ in range(2)]
    for job in first:
        job.wait(RUNNING)
    third = submit(ce, *how)
    third.wait(IDLE)
    routed.wait_for_polls(ce)
    assert third.ad["JobStatus"] == IDLE and not third.copies()
    release()
    assert [job.result()["Arch"] for job in (*first, third)] == [arch] * 3


@pytest.mark.both_series(release=True)
def test_a_job_waits_behind_a_routes_idle_jobs_and_the_ce_does_not_hold_it(ce):
    first = submit(ce, '+WantRoute = "nowhere"')
    first.copy()
    second = submit(ce, '+WantRoute = "nowhere"\n+Overdue = true')
    second.wait(IDLE)
    submit(ce, "universe = local\n+Overdue = true").wait(HELD)
    routed.wait_for_polls(ce)
    assert second.ad["JobStatus"] == IDLE and not second.copies()
    first.run("condor_rm", first.id)
    assert second.copy()["RouteName"] == "nowhere"


def test_the_plugin_maps_tokens_by_issuer_and_group(jobs):
    owners = {name: jobs[name].ad["Owner"] for name in ("plain", "power", "other issuer")}
    assert owners == {"plain": "vo", "power": "special", "other issuer": "vo"}


def test_a_token_that_no_rule_fits_cannot_submit(ce):
    job = routed.prepare(ce, token=ce.token(OTHER_VO, ["/vo/special"]))
    assert job.attempt("condor_submit", "-spool", "job.sub").returncode
    assert "did not result in a valid mapped user" in ce.host.path("/var/log/condor/SchedLog").read_text()


def test_a_token_with_altered_claims_cannot_submit(ce):
    header, _, signature = ce.token().split(".")
    job = routed.prepare(ce, token=".".join([header, ce.token(groups=["/vo/special"]).split(".")[1], signature]))
    assert job.attempt("condor_submit", "-spool", "job.sub").returncode


def test_explain_agrees_with_the_router_on_every_job(ce, jobs):
    for name in ("plain", "arm", "a100", "by_scope", "odd group", "similar group"):
        taken = jobs[name].result()["RouteName"]
        assert f"The route {taken} takes the job" in ce.host.run("condor-hooks", "routes", "explain", jobs[name].id)
    said = ce.host.run("condor-hooks", "routes", "explain", jobs["forged request"].id)
    assert "No route takes the job" in said and "The schedd holds it: The route power needs" in said


@pytest.mark.both_series(release=True)
def test_the_gate_closes_gpu_machines_under_either_description(ce):
    ce.configure(routed.knobs(v100={"GPU_MODEL": "V100", "ISSUER": VO}))
    try:
        query = [*BATCH, "condor_status", "-const", "PartitionableSlot && GPUs == 2", "-af:r", "Start"]
        wait_for("both machines' gates", lambda: ce.host.run(*query).count("V100") == 4)
        direct, asked = (submit(ce, how, ce.token()) for how in ("request_gpus = 1", '+WantRoute = "v100"'))
        assert "FLAT" in asked.result()["Name"]
        assert stays_idle(direct)["RouteName"] == "Condor_Pool"
        direct.run("condor_rm", direct.id)
    finally:
        ce.configure(ROUTES)
