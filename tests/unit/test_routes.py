"""The routes' knobs, and the conditions and files that are made of them."""

import base64
import json
import os
import runpy
import subprocess
import time
from types import SimpleNamespace

import classad2
import pytest

from condor_hooks.common.errors import Error
from condor_hooks.condor import knobs
from condor_hooks.condor.clauses import operands
from condor_hooks.routing import checks, conditions, dropins, jobs, templates
from condor_hooks.routing.router import Router
from condor_hooks.routing.settings import LIST, PREFIX, ROUTE_PREFIX, Route, Settings, TokenRule, check, load
from condor_hooks.routing.tokens import Token, protect
from condor_hooks.testbed.boot import DROP_INS, PACKAGE

PROGRAMS = PACKAGE / "share/job_router_routes"
HOST = {"FULL_HOSTNAME": "ce.example", "LOCAL_CONFIG_DIR": "/usr/d, /etc/d", "JOB_ROUTER_SCHEDD2_NAME": "batch"}
VO = "https://vo.example"
PEER = {"KIND": "federation", "ISSUER": VO, "SCHEDD": "peer.example", "TOKEN_FILE": "/etc/peer.token"}


def settings(host=HOST, **routes):
    own = {f"{ROUTE_PREFIX}{name.upper()}_{knob}": text for name in routes for knob, text in routes[name].items()}
    return load({LIST: " ".join(routes), **host, **own})


def takers(given, **attributes):
    job = jobs.minimal_job(**attributes)
    return [route.name for route in given.routes if jobs.satisfies(job, conditions.requirements(route, given.routes))]


def token(path, **claims):
    payload = base64.urlsafe_b64encode(json.dumps({"iss": VO, **claims}).encode()).decode().rstrip("=")
    path.write_text(f"header.{payload}.signature\n")
    path.chmod(0o600)
    return str(path)


def test_the_drop_in_documents_every_knob():
    text = (DROP_INS / "50-condor-hooks-routes.conf").read_text()
    for reference in (knobs.reference(Settings, PREFIX), knobs.reference(Route, f"{ROUTE_PREFIX}<ROUTE>_")):
        assert reference in text, f"the drop-in should say:\n{reference}"


@pytest.mark.parametrize(
    ("given", "knob", "words"),
    [
        ({"ARCH": "ppc641e"}, "ARCH", "X86_64, aarch64 or ppc64le"),
        ({"ARCH": "arm64"}, "ARCH", "X86_64, aarch64 or ppc64le"),
        ({}, "ARCH", "a destination"),
        ({"ARCH": "aarch64", "MAX_JOB": "5"}, "MAX_JOB", "did you mean CONDOR_HOOKS_ROUTE_R_MAX_JOBS"),
        ({"ARCH": "aarch64", "MAX_JOBS": "0"}, "MAX_JOBS", "from 1"),
        ({"ARCH": "aarch64", "GROUPS": "/vo"}, "ISSUER", "any issuer can name those"),
        ({"ARCH": "aarch64", "KIND": "claim"}, "ISSUER", "for the kind claim"),
        ({"ARCH": "aarch64", "ISSUER": VO, "GROUPS": "/a\\"}, "GROUPS", "without \\ or $"),
        ({"ARCH": "aarch64", "ISSUER": "$(X)"}, "ISSUER", "without spaces"),
        ({"ARCH": "aarch64", "ISSUER": VO, "GROUPS": "/caf\udce9"}, "GROUPS", "a list of values"),
        ({"ARCH": "aarch64", "ISSUER": f"{VO},https://other.example"}, "ISSUER", "one issuer"),
        ({"ARCH": "aarch64", "ACCOUNTS": "vo@users.example"}, "ACCOUNTS", "without @"),
        ({"ARCH": "aarch64", "LEASE": "1h"}, "LEASE", "KIND = federation"),
        ({"ARCH": "aarch64", "TOKEN_FILE": "/token"}, "SCHEDD", "with COLLECTOR or TOKEN_FILE"),
        ({"ARCH": "aarch64", "MIXED_GPUS": "true"}, "MIXED_GPUS", "GPU_MODEL"),
        ({"ARCH": "x86_64", "ISSUER": VO}, "GATE", "every X86_64 machine"),
        ({"GPU_MODEL": 'A100", ".*'}, "GPU_MODEL", "letters"),
        ({"KIND": "site", "SCHEDD": "ap"}, "SITE", "DESIRED_Sites"),
        ({**PEER, "TOKEN_FILE": ""}, "TOKEN_FILE", "this site's token"),
        ({**PEER, "SCHEDD": 'peer" x'}, "SCHEDD", "a schedd's name"),
    ],
)
def test_a_wrong_route_is_refused_in_one_line_with_the_knobs_name(given, knob, words):
    with pytest.raises(Error) as refusal:
        settings(r=given)
    (line,) = str(refusal.value).splitlines()
    assert line.startswith(f"{ROUTE_PREFIX}R_{knob} ") and words in line


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({LIST: "a-b"}, "names of letters"),
        ({LIST: "names"}, "other than NAMES"),
        ({LIST: "arm ARM"}, "each name once"),
        ({f"{ROUTE_PREFIX}ARM_ARCH": "aarch64"}, f"the route ARM in {LIST}"),
        ({f"{PREFIX}TOKEN_USERS": f"{VO} vo"}, "ISSUER GROUP ACCOUNT"),
        ({"LOCAL_CONFIG_DIR": ""}, "DROP_IN is not set"),
        ({f"{PREFIX}DROP_IN": "/etc/d/"}, "ROUTES_DROP_IN .* not a folder"),
        ({f"{PREFIX}POOL_DROP_IN": "/etc/d/"}, "POOL_DROP_IN .* not a folder"),
        ({f"{PREFIX}POOL_DROP_IN": "/etc/d//zz-condor-hooks-routes.conf"}, "another file"),
    ],
)
def test_wrong_knobs_of_the_router_are_refused(config, words):
    with pytest.raises(Error, match=words):
        load({**HOST, **config})


def test_a_gate_needs_a_schedd_of_its_own_and_no_open_route_to_its_machines():
    guarded = {"ARCH": "ppc64le", "ISSUER": VO}
    with pytest.raises(Error, match="JOB_ROUTER_SCHEDD2_NAME"):
        settings({**HOST, "JOB_ROUTER_SCHEDD2_NAME": ""}, power=guarded)
    with pytest.raises(Error, match="the route power closes these machines"):
        settings(power=guarded, gpu={"ARCH": "ppc64le", "GPU_MODEL": "V100"})


def test_a_gate_needs_the_host_of_the_batch_schedd_among_the_ces():
    apart, guarded = {**HOST, "JOB_ROUTER_SCHEDD2_NAME": "grid@Batch.example"}, {"ARCH": "ppc64le", "ISSUER": VO}
    settings(apart, arm={"ARCH": "aarch64"})
    settings({**apart, f"{PREFIX}CE_HOSTS": "batch.example"}, power=guarded)
    with pytest.raises(Error, match=r"CE_HOSTS lacks batch\.example"):
        settings(apart, power=guarded)


def test_each_job_has_one_route_however_they_are_listed():
    given = settings(
        peer=PEER,
        hpc={"KIND": "site", "SITE": "T3_HPC"},
        power={"KIND": "claim", "ARCH": "ppc64le", "ISSUER": VO, "GROUPS": "/vo/power"},
        arm={"ARCH": "aarch64"},
    )
    job = {"AuthTokenIssuer": VO, "DESIRED_Sites": "T1, T3_HPC", "AuthTokenGroups": "/vo,/vo/power", "WantRoute": "Arm"}
    for route in ("arm", "power", "hpc", "peer"):
        assert takers(given, **job) == [route]
        job.popitem()
    assert not takers(given)
    assert not takers(given, AuthTokenIssuer=VO, CondorHooksReroutedFrom="peer.example")
    assert not takers(given, AuthTokenIssuer=VO, RoutedToJobId="1.0")


@pytest.mark.parametrize(
    ("job", "taken"),
    [
        ({"AuthTokenIssuer": VO, "AuthTokenGroups": '/vo,/a"||true||"b', "AuthTokenScopes": "read,arm"}, True),
        ({"AuthTokenIssuer": VO, "AuthTokenGroups": "/vo/arm", "AuthTokenScopes": "arm"}, True),
        ({"AuthTokenIssuer": VO, "AuthTokenGroups": "/vo/arm"}, False),
        ({"AuthTokenIssuer": VO, "AuthTokenGroups": "/vo/arms,/VO/ARM,/x /vo/arm", "AuthTokenScopes": "arm"}, False),
        ({"AuthTokenIssuer": VO.upper(), "AuthTokenGroups": "/vo/arm", "AuthTokenScopes": "arm"}, False),
        ({"orig_AuthTokenIssuer": VO, "orig_AuthTokenGroups": "/vo/arm", "orig_AuthTokenScopes": "arm"}, False),
        ({"x509UserProxyVOName": "cms"}, True),
        ({"x509UserProxyVOName": "atlas"}, False),
    ],
)
def test_a_request_needs_all_claims_of_a_token_or_a_proxys_vo(job, taken):
    claims = {"ISSUER": VO, "GROUPS": '/vo/arm /a"||true||"b', "SCOPES": "arm", "VOMS_VOS": "cms"}
    given = settings(arm={"ARCH": "aarch64", **claims})
    assert bool(takers(given, WantRoute="arm", **job)) == taken
    assert jobs.satisfies(jobs.minimal_job(WantRoute="arm", **job), conditions.lacks_claims(given.routes[0])) != taken


@pytest.mark.parametrize("value", ["5", "error", "{ 1 }", '"moon"', "undefined"])
def test_no_odd_attribute_keeps_a_job_from_the_sites_own_routes(value):
    given = settings(
        arm={"ARCH": "aarch64"},
        hpc={"KIND": "site", "SITE": "T3_HPC"},
        power={"KIND": "claim", "ARCH": "ppc64le", "ISSUER": VO, "GROUPS": "/vo"},
    )
    job = classad2.ClassAd(f"[ JobUniverse = 5; WantRoute = {value}; DESIRED_Sites = {value} ]")
    assert jobs.satisfies(job, " && ".join(conditions.exclusions(given.routes)))
    for route in given.routes:
        assert classad2.ExprTree(conditions.requirements(route, given.routes)).eval(job) is False


@pytest.mark.parametrize(
    ("machine", "admitted"),
    [
        ('Arch = "X86_64"', {None, "power", "a100", "both"}),
        ('Arch = "ppc64le"', {"power", "both"}),
        ('Arch = "X86_64"; CUDADeviceName = "NVIDIA A100-SXM4"', {"a100", "both"}),
        ('Arch = "X86_64"; CUDADeviceName = "NVIDIA RTX A1000"', {None, "power", "a100", "both"}),
        ('Arch = "ppc64le"; AvailableGPUs = { G }; G = [ DeviceName = "NVIDIA A100" ]', {"both"}),
    ],
)
def test_the_gate_admits_only_the_routes_to_that_machine(machine, admitted):
    power, a100 = {"ARCH": "ppc64le", "ISSUER": VO}, {"GPU_MODEL": "A100", "ISSUER": VO}
    gate = conditions.gate(settings(power=power, a100=a100, both={**power, **a100}).routes)
    slot = classad2.ClassAd(f"[ {machine}; Requirements = {gate.replace('MY.', '')} ]")
    marks = {None: {}, **{name: {"CondorHooksRoute": name} for name in ("power", "a100", "both")}}
    assert {name for name, mark in marks.items() if jobs.minimal_job(**mark).matches(slot)} == admitted


@pytest.mark.parametrize("knob", ["START", "STARTD.START", "SLOT_TYPE_1_START"])
def test_a_start_that_has_lost_the_gate_is_found(knob):
    gated = {**HOST, f"{PREFIX}GATE": "Marked", "START": "(true) && Marked"}
    check(gated)
    with pytest.raises(Error, match=f"^{knob} would let any job past"):
        check({**gated, knob: "true"})


def test_a_router_without_gates_takes_back_only_those_of_its_own_ce(tmp_path):
    ce = {**HOST, f"{PREFIX}POOL_DROP_IN": str(tmp_path / "pool.conf")}
    gated = settings(ce, power={"ARCH": "ppc64le", "ISSUER": VO})
    assert dropins.writes_pool_drop_in(gated) and not dropins.writes_pool_drop_in(settings(ce))
    dropins.write({gated.pool_drop_in: templates.pool_drop_in(gated)})
    assert dropins.writes_pool_drop_in(settings(ce))
    assert not dropins.writes_pool_drop_in(settings({**ce, "FULL_HOSTNAME": "ap.example"}))


def test_a_router_that_lets_jobs_keep_their_own_mark_is_found():
    knob, gated = "JOB_ROUTER_PRE_ROUTE_TRANSFORM_NAMES", settings(power={"ARCH": "ppc64le", "ISSUER": VO})
    assert not list(checks.gate_problems(gated, {knob: "CondorHooks Base, Mine"}))
    assert not list(checks.gate_problems(settings(arm={"ARCH": "aarch64"}), {knob: "Base Mine"}))
    assert f"replaces {knob}" in "".join(checks.gate_problems(gated, {knob: "Base Mine"}))


@pytest.mark.parametrize(("most", "idle", "has_quota"), [(9, 5, True), (9, -1, True), (9, 0, False), (-1, 5, False)])
def test_either_limit_can_close_a_route(monkeypatch, most, idle, has_quota):
    said = f'Route 1\nName : "Local"\nMaxJobs : {most}\nMaxIdleJobs : {idle}\nGridResource :\nRequirements : (null)\n'
    monkeypatch.setattr(Router, "_run", lambda *_: said)
    assert [entry.has_quota for entry in Router().table()] == [has_quota]


@pytest.mark.parametrize(("mode", "exposed"), [(0o600, False), (0o640, True), (0o604, True)])
def test_a_site_token_that_others_can_read_is_reported_and_can_be_closed(tmp_path, mode, exposed):
    path = token(tmp_path / "token", exp=2**40)
    os.chmod(path, mode)
    given = settings(peer={**PEER, "TOKEN_FILE": path})
    assert ("other accounts can read" in "".join(checks.file_problems(given, 0))) == exposed
    assert protect(path, "") == exposed and os.stat(path).st_mode & 0o777 == 0o600
    assert "other accounts can read" not in "".join(checks.file_problems(given, 0))


@pytest.mark.parametrize(("mode", "group"), [(0o644, 0), (0o640, 701), (0o600, 701)])
def test_a_closed_token_belongs_to_condor_ids_and_serves_the_accounts_that_it_served(
    tmp_path, monkeypatch, mode, group
):
    given = settings({**HOST, "CONDOR_IDS": "600.601"}, peer={**PEER, "TOKEN_FILE": token(tmp_path / "t", exp=2**40)})
    status = SimpleNamespace(st_mode=mode, st_uid=700, st_gid=701)

    def chown(_path, uid, gid):
        status.st_uid, status.st_gid = uid, status.st_gid if gid == -1 else gid

    with monkeypatch.context() as as_root:
        as_root.setattr(os, "geteuid", lambda: 0)
        as_root.setattr(os, "stat", lambda _: status)
        as_root.setattr(os, "chown", chown)
        as_root.setattr(os, "chmod", lambda _, mode: setattr(status, "st_mode", mode))
        closed = protect(given.routes[0].token_file, given.condor_ids)
        problems = "".join(checks.file_problems(given, 0))
    assert closed and (status.st_uid, status.st_gid) == (600, group) and "TOKEN_FILE" not in problems


@pytest.mark.parametrize(("answer", "limits"), [("echo 600.601", False), ("exit 1", True)])
def test_the_group_of_condor_ids_does_not_limit_who_may_use_a_token(tmp_path, monkeypatch, answer, limits):
    (tmp_path / "condor_config_val").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "condor_config_val").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    groups = runpy.run_path(str(PROGRAMS / "peer_gridmanager"))["daemon_groups"]()
    assert 0 in groups and (601 not in groups) == limits


@pytest.mark.parametrize(
    ("change", "lent"),
    [
        ("", True),
        ('Owner = "other"', False),
        ('RouteName = "other"', False),
        ('GridResource = "condor peer.example elsewhere.example"', False),
        ('GridResource = time() > 0 ? "condor peer.example peer.example:9619" : "condor a b"', False),
    ],
)
def test_a_token_is_lent_only_for_its_routes_accounts_and_schedd(change, lent):
    job = classad2.ClassAd('[Owner = "vo"; RouteName = "peer"; GridResource = "condor peer.example peer.example:9619"]')
    job.update(classad2.ClassAd(f"[{change}]"))
    selection = conditions.token_selection(settings(peer={**PEER, "ACCOUNTS": "vo"}).routes)
    assert classad2.ExprTree(f'{selection} : ""').eval(job) == (
        "condor-hooks,peer.example,peer.example:9619,/etc/peer.token" if lent else ""
    )


@pytest.mark.parametrize("batch", ["batch", ""])
def test_the_schedd_that_runs_condor_c_gets_the_tokens_keeper(batch):
    given = settings({**HOST, "JOB_ROUTER_SCHEDD2_NAME": batch}, peer=PEER)
    texts = templates.pool_drop_in(given), templates.router_drop_in(given, {})
    assert ["SCHEDD.GRIDMANAGER" in text for text in texts] == [bool(batch), not batch]
    assert dropins.writes_pool_drop_in(given) == bool(batch)


def test_a_drop_in_of_the_first_release_is_replaced(tmp_path):
    path = tmp_path / "routes.conf"
    path.write_text("## Written by `condor-hooks routes render`, format 1. Do not edit it: change the knobs\n")
    dropins.write({str(path): "new"})
    assert path.read_text() == "new"


def test_no_drop_in_is_replaced_unless_all_can_be(tmp_path):
    ours, theirs, old = tmp_path / "ours", tmp_path / "theirs", f"{templates.SIGNATURE} long ago"
    ours.write_text(old)
    theirs.write_text("START = true")
    for other, words in ((theirs, "was not written by this command"), (tmp_path / "no/folder", "cannot write")):
        with pytest.raises(Error, match=words):
            dropins.write({str(ours): "new", str(other): "new"})
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"ours": old, "theirs": "START = true"}


@pytest.mark.parametrize(
    ("expression", "parts"),
    [
        ('a =?= "x && y" && (b || c) && f(d && e)', ['a =?= "x && y"', "(b || c)", "f(d && e)"]),
        ("a && b || c", ["a && b", "c"]),
        ("a && b ? c : d", ["a && b ? c : d"]),
    ],
)
def test_requirements_are_split_at_the_operator_that_is_applied_last(expression, parts):
    assert operands(expression)[1] == parts


@pytest.mark.parametrize(
    ("claims", "by_check", "by_cron"),
    [({"exp": 2**40}, None, None), ({"exp": 86400}, *["expired at 1970-01-02 00:00:00"] * 2), ({}, *["no token"] * 2)],
)
def test_a_site_token_that_will_not_work_is_reported(tmp_path, claims, by_check, by_cron):
    path = token(tmp_path / "token", **claims)
    given = settings({**HOST, f"{PREFIX}LIBEXEC": str(PROGRAMS)}, peer={**PEER, "TOKEN_FILE": path})
    problems = "".join(checks.file_problems(given, time.time()))
    said = subprocess.run([PROGRAMS / "peer_cron", path], capture_output=True, text=True, check=True).stdout
    published = classad2.parseOne(said)["CondorHooksTokenProblem"]
    assert (by_check in problems and by_cron in published) if by_check else not (problems or published)


@pytest.mark.parametrize(("age", "left", "warned"), [(1, 23, False), (17, 7, True), (9000, 200, False), (0, 2, True)])
def test_a_site_token_is_announced_in_the_last_third_of_its_hours(tmp_path, age, left, warned):
    path = token(tmp_path / "token", iat=int(time.time()) - 3600 * age, exp=int(time.time()) + 3600 * left)
    published = classad2.parseOne(subprocess.check_output([PROGRAMS / "peer_cron", path], text=True))
    assert (f"{path} expires at" in published["CondorHooksTokenWarning"]) == warned


@pytest.mark.parametrize(
    ("issuer", "groups", "account"),
    [
        (VO, ["/vo", "/vo/arm"], "arm"),
        (VO, ["/vo/arms", "$(id)"], "vo"),
        (VO, [], "vo"),
        ("https://other.example", ["/other"], "other"),
        ("https://other.example", ["/vo/arm", "*"], None),
    ],
)
def test_the_plugin_and_explain_map_a_token_alike(tmp_path, issuer, groups, account):
    rules = [
        TokenRule(VO, "/vo/arm", "arm"),
        TokenRule(VO, "*", "vo"),
        TokenRule("https://other.example", "/other", "other"),
    ]
    claims = {"BEARER_TOKEN_0_ISSUER": issuer, **{f"BEARER_TOKEN_0_GROUP_{n}": one for n, one in enumerate(groups)}}
    argv = [PROGRAMS / "token_plugin", *(word for rule in rules for word in rule)]
    done = subprocess.run(argv, env={**os.environ, **claims}, input="{}", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == ((0, f"{account}\n") if account else (1, ""))
    assert Token.read(token(tmp_path / "token", iss=issuer, exp=0, **{"wlcg.groups": groups})).account(rules) == account


@pytest.mark.parametrize("route", [{"KIND": "claim", "ARCH": "aarch64", "ISSUER": VO}, {"KIND": "site", "SITE": "HPC"}])
def test_a_job_of_another_universe_is_left_to_the_sites_routes(route):
    declined = " && ".join(conditions.exclusions(settings(r=route).routes))
    selected = {"AuthTokenIssuer": VO, "DESIRED_Sites": "HPC"}
    assert [jobs.satisfies(jobs.minimal_job(**selected, JobUniverse=one), declined) for one in (5, 10)] == [False, True]
