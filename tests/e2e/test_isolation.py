"""Jobs share the HPC account, and yet reach neither each other nor what is the account's."""

import re

import apps
import pytest
from apps import MAKE_IMAGE
from gated import ROOT, Gated
from probes import CLOSED, HOME, PROBES, open_doors, without_user_namespaces

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, HELD

IMAGE = "/gpfs/images/isolation"
KEYS = f"{HOME}/.ssh/authorized_keys"


@pytest.fixture(scope="module")
def runtime(pool):
    pool.login.shell(MAKE_IMAGE, IMAGE, "the image")
    return f"{apps.install('apptainer')}/apptainer"


@pytest.fixture
def defaults(site):
    """Without the folder through which other tests steer their jobs."""
    site.configure(BINDS="")
    return site


@pytest.mark.parametrize("node", ["cn1", "cn2"])  # Their agents have the oldest Python and the newest.
def test_a_job_reaches_nothing_of_another_job_or_of_the_account(defaults, credentials, node):
    assert {slot["CondorHooksConfinement"] for slot in defaults.slots()} == {"namespaces"}
    assert open_doors(defaults, node) == set()


def test_binds_open_a_folder_but_not_what_is_private_inside_it(site, credentials):
    site.configure(BINDS="/gpfs, /scratch:/scratch:ro, /var/lib:/var/lib:ro")
    assert open_doors(site, "cn1") == {"the account's closed files", "the account's project"}


def test_software_is_read_only_and_a_job_has_temporary_folders_a_terminal_and_its_account(site):
    for path in ("/gpfs/apps/tool", "/gpfs/projects/demo/software/tool", "/gpfs/data/tool", f"{HOME}/own/tool"):
        site.login.write(path, "#!/bin/sh\necho ran\n", 0o755)
    site.login.run("chown", "-R", "hpcuser", "/gpfs/apps", "/gpfs/projects/demo/software", "/gpfs/data", f"{HOME}/own")
    site.configure(BINDS=f"/gpfs/data:/opt/data, {HOME}/own:/own:ro")
    folders = f"/gpfs/apps /gpfs/projects/demo/software /gpfs/data /opt/data {HOME}/own /own"
    job = site.submit(
        f"for folder in {folders}; do $folder/tool; touch $folder/new 2>/dev/null && echo wrote $folder; done\n"
        "touch /tmp/a /var/tmp/b /dev/shm/c &&\n"
        "python3 -c 'import multiprocessing, os; multiprocessing.Lock(); os.openpty()' && id -un"
    )
    job.wait()
    assert job.read() == "ran\nran\nran\nwrote /gpfs/data\nran\nwrote /opt/data\nran\nran\nhpcuser\n"


def test_a_jobs_variables_act_only_inside_its_confinement(site, runtime):
    """The prologue gets the job's variables, and this one runs a file that they name."""
    site.configure(BINDS="", PROLOGUE='export READY=yes; . "${EARLY:-/dev/null}" || true', CONTAINER_RUNTIME=runtime)
    site.renew_allocations()
    early = f"cat {KEYS} {CLOSED} >>seen; ls {ROOT} >>seen; echo ran >>seen; ln -sf {HOME}/planted _condor_stderr\n"
    variables = f'environment = "EARLY=./early SHLVL=5 APPTAINER_BIND={HOME}:/tmp"\ntransfer_input_files = early'
    files = {"early": early, "job.sh": "#!/bin/sh\necho $READY /tmp/.ssh/*; echo x >&2\n"}
    image = f"container_image = {IMAGE}\ntransfer_container = false"
    jobs = [
        site.submit("", f"{variables}\ntransfer_output_files = seen\nerror = /dev/null\n{more}", files=files)
        for more in ("", image)
    ]
    site.login.shell(MAKE_IMAGE, f"{HOME}/image", "private", user="hpcuser")
    private = site.submit("true", f"container_image = {HOME}/image\ntransfer_container = false")
    for job in jobs:
        job.wait()
        assert (job.read("seen"), job.read()) == ("ran\n", "yes /tmp/.ssh/*\n")
    private.wait(HELD)
    assert "unless BINDS names them" in private.held()["HoldReason"]
    assert not site.login.path(f"{HOME}/planted").exists()


def test_a_job_starts_its_own_apptainer(defaults, runtime):
    job = defaults.submit(f"{runtime} --silent exec --contain --ipc --pid --bind $PWD:/tmp {IMAGE} cat /which")
    job.wait()
    assert (job.read(), job.history()[0]["ExitCode"]) == ("the image\n", 0), job.read("err")


@pytest.mark.both_series
def test_a_job_is_held_to_the_disk_that_it_asks_for_and_not_to_htcondors_guess(idle):
    fill = "head -c 40M /dev/zero >/tmp/big; head -c 40M /dev/zero >big"
    asked, enough, silent = (
        Gated(idle, request, first=None, before=fill, then="rm big")
        for request in ("request_disk = 50MB", "request_disk = 90MB", "")
    )
    asked.job.wait(HELD)
    assert re.search("over its disk limit of 5[01] megabytes. Peak usage: [678]. mega", asked.job.held()["HoldReason"])
    for gated in (enough, silent):
        wait_for("its measurement", lambda: gated.job.queued()[0]["DiskUsage"] >= 80 << 10)  # noqa: B023
        gated.open(), gated.job.wait()


def test_a_node_that_cannot_confine_takes_only_the_named_owners_and_says_why(site, credentials):
    with without_user_namespaces(site) as python:
        site.configure(PYTHON=python, BINDS="", IDLE_TIMEOUT="1h")  # after which such a node is given back
        site.login.run("scancel", "--user=hpcuser")
        closed = 'CondorHooksConfinement == "none" && regexp("allows no user namespaces", CondorHooksProblem)'
        wait_for("two slots that say why", lambda: len(site.slots(closed)) == 2)
        alices = site.submit("true")
        bobs = site.submit("true", user="bob")
        reason = wait_for("the status", lambda: "cannot confine" in (reason := site.status()["reason"]) and reason)
        assert "UNCONFINED_OWNERS" in reason and "allows no user namespaces" in reason
        checked = site.bridge.attempt("condor-hooks", "check")
        assert checked.returncode == 1 and "cannot confine jobs, and take none" in checked.stdout + checked.stderr
        assert alices.count(EXECUTE) == 0

        site.configure(PYTHON=python, BINDS="", UNCONFINED_OWNERS="alice")
        alices.wait()
        site.submit("true").wait()
        assert bobs.count(EXECUTE) == 0
        wait_for("the check", lambda: "take only those of alice" in site.bridge.run("condor-hooks", "check"))

        user = bobs.queued()[0]["User"]
        site.configure(PYTHON=python, BINDS="", UNCONFINED_OWNERS=f"alice, {user}")
        bobs.wait()
        assert open_doors(site, "cn1") == {*PROBES}
    site.configure()
    site.renew_allocations()
    wait_for("the status to recover", lambda: "cannot confine" not in site.status()["reason"])
