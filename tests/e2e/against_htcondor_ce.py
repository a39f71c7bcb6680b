"""Holds the testbed's model of HTCondor-CE against the real configuration files, which no package here carries.

CONDOR_HOOKS_HTCONDOR_CE=CHECKOUT pytest tests/e2e/against_htcondor_ce.py
"""

import itertools
import json

import pytest
import routed

from condor_hooks.routing.jobs import minimal_job, satisfies
from condor_hooks.testbed import gateways

pytestmark = pytest.mark.both_series

# What the real transforms keep for their own later steps.
NOTES = ("JobIsRunning", "JobMemory", "osg_environment", "orig_BatchRuntime", "orig_OnExitHold")
JOBS = [
    "",
    'WantRoute = "arm"\nRequirements = TARGET.Arch == "X86_64"\nAuthTokenIssuer = "https://vo.example"',
    'WantRoute = "gpu"\nRequestCpus = 4\nRequestMemory = 100\nBatchRuntime = 60\nEnvironment = "A=$b GATEWAY=x"',
    'xcount = 8\nmaxMemory = 9000\nmaxWallTime = 10\nqueue = "long"\nPeriodicRemove = true\nRequestGpus = 1',
    'BatchQueue = "short"\ndefault_CERequirements = "Walltime"\nCERequirements = "Mine"',
]
EXPLAIN = """
import json, sys
from condor_hooks.condor.ads import parse_ad
from condor_hooks.routing import jobs, router
ads = [router.Router().trial(jobs.on_arrival(parse_ad(text), None, ())).routed for text in json.load(sys.stdin)]
print(json.dumps([{name.lower(): repr(ad.lookup(name)) for name in ad} for ad in ads]))
"""
ROUTES = {"arm": {"ARCH": "aarch64"}, "gpu": {"GPU_MODEL": "A100"}}


@pytest.fixture(scope="module")
def ce(pool):
    assert gateways.htcondor_ce(), "set CONDOR_HOOKS_HTCONDOR_CE to a checkout of HTCondor-CE"
    with routed.running(pool) as (ce, _):
        yield ce.host


def configured(ce, name, *files, routes):
    """The start of a command line, for a router with these files and our routes."""
    folder = f"/tmp/{name}"
    site = 'CONDORCE_PILOT_JOB_ENV = "GATEWAY=ce"\n' + routed.knobs(**routes)
    ce.shell('rm -rf "$1"; mkdir -p "$1/d"', folder)
    ce.write(f"{folder}/d/10.conf", "".join(f"include : {file}\n" for file in files) + site)
    ce.write(f"{folder}/root", f"include : /opt/testbed/pool.conf\nLOCAL_CONFIG_DIR = {folder}/d\n")
    ce.run("env", f"CONDOR_CONFIG={folder}/root", "condor-hooks", "routes", "render")
    return ("env", f"CONDOR_CONFIG={folder}/root")


def both(ce, system, routes=ROUTES):
    batch = f"{gateways.HTCONDOR_CE}/config/02-ce-{system}.conf"
    real = configured(ce, "real", "/etc/condor/config.d/18-router.conf", batch, routes=routes)
    own = "/opt/testbed/gateway-slurm.conf" if system == "slurm" else batch
    return real, configured(ce, "model", "/opt/testbed/gateway-router.conf", own, routes=routes)


@pytest.mark.parametrize("system", ["condor", "slurm", "pbs", "lsf", "sge"])
def test_the_model_routes_jobs_as_the_real_files_do(ce, system):
    queues = {} if system in ("condor", "slurm") else {"PARTITION": "special"}
    real, model = (
        json.loads(ce.run(*router, "python3", "-c", EXPLAIN, stdin=json.dumps(JOBS)))
        for router in both(ce, system, {name: {**knobs, **queues} for name, knobs in ROUTES.items()})
    )
    assert [{name: ad[name] for name in ad.keys() - map(str.lower, NOTES)} for ad in real] == model
    assert {ad.get("gridresource") for ad in real} == {None if system == "condor" else f'"batch {system}"'}


@pytest.mark.parametrize("knob", ["HOLD_CLAUSE_1", "HOLD_CLAUSE_2", "REMOVE_CLAUSE_2"])
def test_the_model_holds_and_removes_the_same_jobs(ce, knob):
    real, model = (ce.run(*router, "condor_config_val", knob).strip() for router in both(ce, "condor"))
    choices = {
        "JobUniverse": [5, 9],
        "JobStatus": [1, 2],
        "NumJobStarts": [0, 1, 2],
        "EnteredCurrentStatus": [0, 2**40],
        "RoutedToJobId": [None, "2.0"],
        "RoutedBy": [None, "htcondor-ce"],
        "RoutedJob": [None, True],
        "WantRoute": [None, "arm"],
    }
    samples = [
        minimal_job(**{name: value for name, value in zip(choices, values) if value is not None})
        for values in itertools.product(*choices.values())
    ]
    verdicts = [satisfies(job, real) for job in samples]
    assert verdicts == [satisfies(job, model) for job in samples] and len(set(verdicts)) == 2
