"""`condor-hooks check` on the bridge, under knobs that its daemon never reads."""

import re
from pathlib import Path

import pytest
from checking import SITE, at_once, check, failures
from levers import extra_file

from condor_hooks.install.roles import DROP_INS, ROLES

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.mark.both_series
def test_a_good_bridge_passes_every_step_and_nothing_is_left_behind(idle):
    allocations, lines = idle.allocations(), check(idle, policy="demand")
    steps = ["ssh", "directory", "batch", "batch", "nodes", "python", "paths", "storage", "storage", "pool"]
    steps += ["confinement", "daemon"]
    subjects = ["HTCondor", "knobs", "files", "bridge", "DEMO collector", "state", *(f"DEMO {step}" for step in steps)]
    assert [re.match(r"ok ((DEMO )?\w+)|", line)[1] for line in lines] == subjects, lines
    assert idle.allocations() == allocations
    assert not idle.login.find("/gpfs/projects/demo", "-name", "*.check*")
    assert not idle.bridge.find("/var/lib/condor-hooks/bridge/links", "-name", "check.*")
    assert not idle.bridge.pids(r"ssh .*links/check\.")


PROBLEMS = {
    ("login_hosts", "hpcuser@lgoin, hpcuser@login"): f"DEMO ssh .*lgoin.*not known. Correct {SITE}LOGIN_HOSTS",
    ("ssh_known_hosts", "/etc/hosts"): f"DEMO ssh .*Put the host's present key into {SITE}SSH_KNOWN_HOSTS",
    ("directory", "/gpfs/projects/other"): f"DEMO directory .*Permission denied. Set {SITE}DIRECTORY",
    ("mounted_directory", "/mnt"): f"DEMO directory .*Mount .* at {SITE}MOUNTED_DIRECTORY",
    ("batch_system", "pbs"): f"DEMO batch qstat exited 127 .*Correct {SITE}BATCH_SYSTEM",
    ("partition", "debgu"): f"DEMO batch .*invalid partition.*Correct {SITE}SUBMIT_OPTIONS, PARTITION",
    ("storage", "scp://alice@storage/dta"): f"DEMO storage cannot list scp://alice@storage/dta.*Correct {SITE}STORAGE",
    ("transfer_hosts", "hpcuser@nowhere"): f"DEMO storage .*not known. Correct {SITE}TRANSFER_HOSTS",
    ("schedds", "ap2.testbed.test"): f"DEMO pool the pool has no schedd ap2.testbed.test: correct {SITE}SCHEDDS",
    ("collector", "ap.testbed.test"): f"DEMO collector .*ADVERTISE_STARTD.*{SITE}COLLECTOR, .* into TOKEN_DIRECTORY",
    ("SEC_TOKEN_SYSTEM_DIRECTORY", "/mnt"): "DEMO collector .*ADVERTISE_STARTD.* into SEC_TOKEN_SYSTEM_DIRECTORY",
    ("CONDOR_HOOKS_METRICS_FILE", "/etc/a.prom"): "monitor CONDOR_HOOKS_METRICS_FILE = '/etc/a.prom': expected a fol",
    ("CONDOR_HOOKS_WEBHOOK", "/etc/hosts"): "monitor CONDOR_HOOKS_WEBHOOK: others may read /etc/hosts",
    ("CONDOR_HOOKS_GPU_PERIOD", "often"): "knobs CONDOR_HOOKS_GPU_PERIOD = 'often': expected",
    ("CONDOR_HOOKS_COMMAND", "/opt/gone"): "files CONDOR_HOOKS_COMMAND = '/opt/gone': .*run `condor-hooks install`",
    ("DAEMON_LIST", "MASTER"): r"knobs DAEMON_LIST = 'MASTER' has replaced .*keep \$\(DAEMON_LIST\) in it",
    ("CONDOR_HOOK_SITES", "B"): "knobs CONDOR_HOOK_SITES = 'B': no such knob; did you mean CONDOR_HOOKS_SITES",
    ("CONDOR_HOOKS_SCP_STREAMS", "99"): "knobs CONDOR_HOOKS_SCP_STREAMS = '99': expected a whole number",
}


def test_each_wrong_setting_fails_its_own_step_and_names_what_to_change(idle):
    for setting, lines in at_once(lambda setting: check(idle, policy="demand", **dict([setting])), PROBLEMS).items():
        assert len(failures(lines)) == 1 and re.match(PROBLEMS[setting], failures(lines)[0]), (setting, lines)


def test_a_change_that_the_daemons_would_refuse_is_a_warning(idle):
    refusal = "warn knobs condor_reconfig will be refused: CONDOR_HOOKS_JOB_UIDS must stay"
    assert any(line.startswith(refusal) for line in check(idle, CONDOR_HOOKS_JOB_UIDS="1800000000-1800000999"))


def test_a_site_in_another_pool_is_admitted_by_the_token_of_its_own(idle):
    with extra_file(idle.bridge, "/root/tokens/pool", idle.bridge.path("/etc/condor/tokens.d/pool").read_text(), 0o600):
        idle.bridge.path("/root/tokens").chmod(0o700)
        lines = check(idle, collector="ap.testbed.test", token_directory="/root/tokens")
    assert "ok DEMO collector it admits the slots" in lines


def test_a_connected_site_is_asked_for_its_signing_key_instead(idle):
    lines = check(idle, connected="true", signing_key="/etc/condor/hpc/allocations")
    assert "ok DEMO pool tokens can be signed for connected nodes" in lines
    assert not any("collector" in line for line in lines)


def test_a_python_that_is_too_old_fails_unless_nodes_are_known_to_work(idle):
    with extra_file(idle.login, "/usr/local/bin/python2", "#!/bin/sh\necho Python 2.7.5 >&2\n"):
        assert any(line.startswith("warn DEMO python") for line in check(idle, python="python2"))
        (failure,) = failures(check(idle, python="python2", node_types="NEW"))
    assert failure.startswith(f"DEMO python {SITE}PYTHON = 'python2' gives 'Python 2.7.5' on the login host: set it")


def test_a_refused_login_is_tried_once_on_one_host_until_the_site_is_resumed(idle):
    def refusals():
        return idle.login.path("/var/log/sshd.log").read_text().count("Invalid user nobody")

    def attempt(user):
        (failure,) = failures(check(idle, login_hosts=f"{user}@login, {user}@login:22", **apart))
        assert "condor-hooks resume DEMO" in failure and "SSH_KEY authorised" in failure
        return refusals() - before

    # In a folder of its own, the record does not meet the running daemon's logins.
    apart, before = {"CONDOR_HOOKS_STATE_DIR": "/var/lib/checked"}, refusals()
    try:
        assert [attempt(user) for user in ("nobody1", "nobody1", "nobody2", "nobody2", "nobody1")] == [1, 1, 2, 2, 2]
        idle.bridge.run("env", "_condor_CONDOR_HOOKS_STATE_DIR=/var/lib/checked", "condor-hooks", "resume", "DEMO")
        assert attempt("nobody2") == 3
    finally:
        idle.bridge.run("rm", "-r", "/var/lib/checked")


def test_an_attended_site_is_checked_through_the_persons_link_alone(idle):
    def logins():
        return idle.login.path("/var/log/sshd.log").read_text().count("Accepted publickey")

    knobs = {"CONDOR_HOOKS_STATE_DIR": "/var/lib/attended", SITE + "ATTENDED_LOGIN": "true"}
    person, before = ["env", *(f"_condor_{name}={knobs[name]}" for name in knobs), "condor-hooks"], logins()
    try:
        assert failures(check(idle, **knobs)) == ["DEMO ssh the site needs a login: run `condor-hooks login DEMO`"]
        idle.bridge.run(*person, "login", "DEMO")
        lines = check(idle, **knobs)
        assert "ok DEMO ssh through a person's link" in lines and not failures(lines)
        assert logins() == before + 1
    finally:
        idle.bridge.attempt(*person, "logout", "DEMO")
        idle.bridge.run("rm", "-r", "/var/lib/attended")


@pytest.fixture(scope="module")
def alone(pool):
    """Checks a site file with nothing but its role's drop-in, on a host that has the keys which the examples name."""
    host = pool.bridge

    def run(role, content, *command):
        folder = host.run("mktemp", "-d", "/tmp/alone.XXXXXX").strip()
        host.write(f"{folder}/root", f"include : /etc/condor/condor_config\nLOCAL_CONFIG_DIR = {folder}/d\n")
        host.write(f"{folder}/d/{ROLES[role].drop_in}", (DROP_INS / ROLES[role].drop_in).read_text())
        host.write(f"{folder}/d/60-router.conf", "JOB_ROUTER_SCHEDD2_NAME = batch\n")
        host.path(f"{folder}/d/90-site.conf").write_bytes(content)
        done = host.attempt("env", f"CONDOR_CONFIG={folder}/root", *command or ("condor-hooks", "check", "--knobs"))
        return done.returncode, " ".join((done.stdout + done.stderr).replace(folder, "").split())

    named = ["/etc/condor/hpc/kubeconfig", "/etc/condor/hpc/pod.yaml"]
    made = [path for path in named if not host.path(path).exists()]
    for path in made:
        host.run("install", "-o", "condor", "-m", "600", "/dev/null", path)
    yield run
    host.shell('rm -rf /tmp/alone.* "$@"', *made)


def test_the_worked_configurations_and_the_site_files_examples_are_good(alone):
    roles = {"federated-site-a": "ce", "federated-site-b": "ce", "federated-redirector": "xrootd"}
    files = {path.stem: (roles.get(path.stem, "bridge"), path.read_bytes()) for path in EXAMPLES.glob("*.conf")}
    for role in (role for role in ROLES.values() if role.site_file):
        files[role.name] = role.name, re.sub(rb"(?m)^#(?=CONDOR)", b"", role.site_file.read_bytes())
    results = at_once(lambda name: alone(*files[name]), files)
    assert {name: said for name, (status, said) in results.items() if status} == {}
    sites = [results[name][1].rpartition(" ")[2] for name in ("isolated-slurm", "mfa-pbs", "connected-arm")]
    assert sites == ["MN", "PB", "ARM"]


@pytest.mark.parametrize(("site", "peer"), ["ab", "ba"])
def test_the_federated_sites_render_a_route_to_each_other_and_a_catalogue(alone, site, peer):
    script = "condor-hooks routes render --dry-run && condor-hooks xrootd render storage.json"
    status, said = alone("ce", (EXAMPLES / f"federated-site-{site}.conf").read_bytes(), "sh", "-c", script)
    assert status == 0, said
    assert f"condor ce.site-{peer}.example ce.site-{peer}.example:9619" in said
    assert f"root://se.site-{site}.example" in said


@pytest.mark.both_series
def test_a_file_as_people_type_and_save_it_gives_the_same_settings_or_names_its_flaw(alone):
    clean = (EXAMPLES / "isolated-slurm.conf").read_text()
    careless = re.sub(r"(?m)^(\w+) = (.*)", lambda found: f'  {found[1].lower()}="{found[2]}" \t', clean)
    careless = careless.replace("48h", "2-00:00:00").replace("90GB", "92160").replace(", ", " \\\n    ", 1)
    same = {"clean": clean, "windows": clean.replace("\n", "\r\n"), "careless": careless.replace("\n", "\r\n")}
    load = (
        "from condor_hooks.config.loading import load; from condor_hooks.condor.config import read; print(load(read()))"
    )
    read = at_once(lambda name: alone("bridge", same[name].encode(), "python3", "-c", load), same)
    assert read["clean"] == read["windows"] == read["careless"] and "module load apptainer'" in read["clean"][1]

    flawed = {
        clean.encode("utf-8-sig"): "/d/90-site.conf starts with a byte-order mark",
        clean.encode("utf-16"): "/d/90-site.conf starts with a byte-order mark",
        clean.replace("\n", "\r").encode(): "/d/90-site.conf has lines that end in a carriage return alone",
        clean.replace("=long", "=long # ask us").encode(): "SUBMIT_OPTIONS = '--account=grid --qos=long # ask us ",
    }
    for content, (status, said) in at_once(lambda content: alone("bridge", content), flawed).items():
        assert status == 1 and flawed[content] in said
