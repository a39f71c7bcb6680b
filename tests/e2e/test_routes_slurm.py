"""A CE in front of a real Slurm, with HTCondor's real gridmanager and blahp."""

import json

import pytest
import routed
from routed import HELD, prepare, submit

from condor_hooks.testbed import gateways
from condor_hooks.testbed.gateways import VO
from condor_hooks.testbed.host import wait_for

pytestmark = pytest.mark.both_series

SPECIAL = {"ISSUER": VO, "GROUPS": "/vo/special"}
ROUTES = routed.knobs(
    arm={"ARCH": "aarch64"},
    v100={"GPU_MODEL": "V100"},
    either={"PARTITION": "gpu", "CONSTRAINT": "x86_64 & (x86_64 | aarch64)"},
    a100={"GPU_MODEL": "A100", **SPECIAL},
    urgent={"KIND": "claim", "PARTITION": "urgent", "ISSUER": VO, "GROUPS": "/vo/urgent"},
)
REPORT = """exec python3 - "$@" <<'END'
import json, os, sys
for name, value in dict(
    Partition=os.environ["SLURM_JOB_PARTITION"],
    Node=os.environ["SLURMD_NODENAME"],
    GPUs=os.environ.get("SLURM_GPUS_ON_NODE"),
    Arguments=sys.argv[1:],
    Texts=[os.environ[name] for name in sorted(os.environ) if name.startswith("TEXT")],
).items():
    print(name, "=", json.dumps(value))
END"""
TEXTS = [
    "$HOME",
    "`id`",
    "$(id)",
    'a"b',
    "it's",
    "a  b * ?",
    "x;y|z&(w)<>",
    "back\\slash\\",
    "\\$",
    "é{a,b}~#!",
    "",
    "a\tb",
]


def quoted(words):
    """A list in condor_submit's syntax for arguments and environments."""
    text = " ".join("'" + word.replace("'", "''") + "'" for word in words)
    return '"' + text.replace('"', '""').replace("$", "$(DOLLAR)") + '"'


ODD = f"arguments = {quoted(TEXTS)}\nenvironment = {quoted(f'TEXT{n:02}={text}' for n, text in enumerate(TEXTS))}"
OWN_OPTIONS = """+BatchExtraSubmitArgs = "--partition=urgent"
+remote_BatchExtraSubmitArgs = "-p urgent"
+REMOTE_Out = "out -q urgent"
+CondorHooksSubmitArgs = "-p urgent"
+default_CERequirements = "Walltime"
+Walltime = "soon"
"""
RUNNING = {
    "plain": "",
    "arm": '+WantRoute = "arm"\narguments = one $HOME;two',
    "v100": '+WantRoute = "v100"\n+GPUModel = "a100"',
    "either": '+WantRoute = "either"',
    "a100": '+WantRoute = "a100"\nrequest_gpus = 2',
    "urgent": "",
    "open queue": '+remote_queue = "arm"',
    "shared queue": '+BatchQueue = "gpu"\nrequest_gpus = 1',
    "own options": OWN_OPTIONS,
    "own options on a route": f'+WantRoute = "arm"\n+BatchQueue = "urgent"\n+remote_Queue = "urgent"\n{OWN_OPTIONS}',
    "text": ODD,
    "text on a route": f'+WantRoute = "arm"\n{ODD}',
}
REFUSED = {
    '+BatchQueue = "urgent"': "Only the route urgent leads to urgent",
    '+remote_queue = "main,urgent"': "Only the route urgent",
    '+Queue = "urgent@site"': "Only the route urgent",
    '+BatchQueue = time() > 0 ? "main" : "urgent"': "The job's BatchQueue cannot be passed to slurm",
    '+BatchProject = "x -q urgent"': "The job's BatchProject cannot",
    "transfer_output_files = a`id`": "The job's TransferOutput cannot",
    '+WantRoute = "a100"': "The route a100 needs a token",
}


@pytest.fixture(scope="module")
def ce(pool):
    with routed.running(pool) as (ce, _):
        gateways.use_slurm(ce, ROUTES)
        yield ce


@pytest.fixture(scope="module")
def jobs(ce):
    tokens = {"a100": ce.token(groups=["/vo/special"]), "urgent": ce.token(groups=["/vo/urgent"])}
    plain = ce.token()
    commands = {**RUNNING, **{command: command for command in REFUSED}}
    return {name: submit(ce, text, tokens.get(name, plain), REPORT) for name, text in commands.items()}


def test_check_passes(ce):
    assert "arm, v100, either, a100, urgent, Slurm_Cluster" in ce.host.run("condor-hooks", "routes", "check")


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("plain", ("main", "x1", None)),
        ("arm", ("arm", "arm1", None)),
        ("v100", ("gpu", "v1", "1")),
        ("either", ("gpu", "v1", None)),
        ("a100", ("gpu", "a1", "2")),
        ("urgent", ("urgent", "x1", None)),
        ("open queue", ("arm", "arm1", None)),
        ("shared queue", ("gpu", "v1", "1")),
        ("own options", ("main", "x1", None)),
        ("own options on a route", ("arm", "arm1", None)),
    ],
)
def test_a_job_runs_where_its_route_says(jobs, name, place):
    result = jobs[name].result()
    assert (result["Partition"], result["Node"], result["GPUs"]) == place


@pytest.mark.parametrize("name", ["text", "text on a route"])
def test_arguments_and_variables_arrive_as_they_were_written(jobs, name):
    result = jobs[name].result()
    assert (result["Arguments"], result["Texts"], result["GATEWAY"]) == (TEXTS, TEXTS, "ce")


def test_arguments_in_the_old_syntax_stay_text(jobs):
    assert jobs["arm"].result()["Arguments"] == ["one", "$HOME;two"]


@pytest.mark.parametrize("command", REFUSED)
def test_a_job_that_would_pass_a_gate_is_held_and_explain_says_so(ce, jobs, command):
    ad = jobs[command].wait(HELD)
    assert REFUSED[command] in ad["HoldReason"] and "RoutedToJobId" not in ad
    said = ce.host.run("condor-hooks", "routes", "explain", jobs[command].id)
    assert said.endswith(f"No route takes the job.\nThe schedd holds it: {ad['HoldReason']}\n")


def test_a_job_that_names_a_guarded_gpu_is_held_with_slurms_reason(ce):
    job = submit(ce, '+BatchQueue = "gpu"\nrequest_gpus = 1\n+GPUModel = "a100"', ce.token())
    assert "node configuration is not available" in wait_for("the hold", lambda: _sbatch_error(job))


def _sbatch_error(job):
    reason = job.ad.get("HoldReason") or ""
    return "sbatch" in reason and reason


def test_the_owner_can_neither_edit_the_routers_copy_nor_submit_one(ce):
    script, release = routed.until_released(ce, "edited")
    job = submit(ce, '+WantRoute = "arm"', ce.token(), script)
    constraint = f'RoutedFromJobId == "{job.id}"'
    (copy,) = wait_for("the copy", lambda: ce.ads("condor_q", "-all", "-const", constraint))
    for name in ("BatchQueue", "remote_queue", "BatchExtraSubmitArgs", "Out"):
        job.attempt("condor_qedit", str(copy["ClusterId"]), name, json.dumps("urgent"))
    job.run("condor_qedit", str(copy["ClusterId"]), "Note", json.dumps("allowed"))
    (edited,) = ce.ads("condor_q", "-all", "-const", constraint)
    assert edited["Note"] == "allowed" and "urgent" not in edited.values()
    release()

    direct = prepare(ce, 'universe = grid\ngrid_resource = batch slurm\n+RoutedBy = "htcondor-ce"', ce.token())
    assert "Only the job router may submit grid jobs" in direct.attempt("condor_submit", "-spool", "job.sub").stderr


def test_the_routes_are_kept_while_slurm_cannot_be_asked(ce):
    for action in ("render", "check"):
        done = ce.host.attempt("env", "SLURM_CONF=/dev/null", "condor-hooks", "routes", action)
        assert done.returncode and "the routes depend on Slurm's nodes, but scontrol failed" in done.stderr
    ce.host.run("condor-hooks", "routes", "check")
