"""The worked examples on the testbed's profile `centre`, with real Lmod, job_submit, banners and a purge."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import apps
import fakes
import pytest
from checking import check, failures
from setuid import setuid_apptainer

from condor_hooks.testbed import awkward, gpus
from condor_hooks.testbed.boot import CONNECTED_NODE, NODES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import Pool
from condor_hooks.testbed.rig import Rig
from condor_hooks.testbed.services import let_nodes_log_in

DOCS = Path(__file__).parents[2] / "docs"
SITE_FILE = "/etc/condor/config.d/90-site.conf"
IMAGE = "/gpfs/images/el9"
# Each pattern in an example, and what the testbed calls it.
NAMES = {
    r"grid01@login\.lab\.example": "hpcuser@login:2222",
    r"grid01@[\w.]+\.example": "hpcuser@login",
    r"/gpfs/projects/grid/images/el9\.sif": IMAGE,
    r"/home/grid01/condor$": "/usr",
    r"(/gpfs/projects/grid|/lustre/projects/grid|/home/grid01)/": "/gpfs/projects/demo/",
    r"/local/scratch": "/scratch",
    r"squid\.site\.example": "bridge",
    r"cms@storage\.site\.example/data/cms": "alice@storage/data",
    r"= grace$": "= connected",
    r"= prod$": "= workq",
}
# The examples leave these at defaults of up to a minute.
TIMERS = {"BATCH_POLL_INTERVAL": "2s", "QUEUE_POLL_INTERVAL": "1s", "MIN_IDLE_TIME": 0, "HEARTBEAT_INTERVAL": "3s"}
# It fails unless Python has all that its module sets.
PYTHON = "python3 -c 'import sys, pyexpat; print(sys.prefix)'"


class Centre(Pool):
    def serve(self, example, more=""):
        """Make this example the bridge's only site file."""
        text = (DOCS / "examples" / example).read_text()
        for pattern, name in NAMES.items():
            text = re.sub(pattern, name, text, flags=re.MULTILINE)
        (self.site,) = re.findall(r"_SITES = (\w+)", text)
        self.bridge.write(SITE_FILE, text)
        self.bridge.path(awkward.SITE_FILE).unlink(missing_ok=True)
        self.configure(more + "".join(f"\nCONDOR_HOOKS_SITE_{self.site}_{name} = {TIMERS[name]}" for name in TIMERS))
        self.bridge.run("condor-hooks", "resume", self.site)

    def take_profile(self, name):
        argv = [sys.executable, "-m", "condor_hooks", "testbed", "up", "--profile", name]
        subprocess.run(argv, env={**os.environ, "CONDOR_HOOKS_TESTBED": self.rig.name}, check=True)

    def clear(self):
        self.ap.attempt("condor_rm", "-all")
        self.bridge.run("condor-hooks", "drain", self.site)
        self.login.run("scancel", "--user=hpcuser")
        status = ["condor-hooks", "status", "--json"]
        wait_for("the site to drain", lambda: '"allocations": []' in self.bridge.run(*status) and not self.slots())


@pytest.fixture(scope="module")
def whole_centre():
    apps.install("apptainer")
    with Rig(f"centre-{os.getpid()}").running() as rig:
        centre = Centre(rig)
        centre.take_profile("centre")
        let_nodes_log_in(centre.login)
        centre.login.shell(apps.MAKE_IMAGE, IMAGE, "the image")
        centre.configure()
        centre.site = "DEMO"
        yield centre


@pytest.fixture
def centre(whole_centre):
    yield whole_centre
    print(whole_centre.bridge.attempt("condor-hooks", "status").stdout, whole_centre.bridge_log()[-3000:])
    print(whole_centre.login.attempt("sh", "-c", "tail /gpfs/projects/*/*/*/*/log").stdout)
    whole_centre.clear()


def test_the_profile_has_its_habits_and_the_demo_site_gets_whole_nodes_there(centre):
    def as_the_bridge(command):
        options = "-i /etc/condor/hpc/key -oUserKnownHostsFile=/etc/condor/hpc/known_hosts"
        done = centre.bridge.attempt("sh", "-c", f'ssh {options} hpcuser@login "$0" 2>&1', command)
        return done.stdout

    centre.take_profile("clean")
    assert as_the_bridge("which sbatch python3").split() == ["/usr/bin/sbatch", "/usr/bin/python3"]
    centre.take_profile("centre")
    said = as_the_bridge("sbatch; python3; apptainer; bash -lc 'echo $SQUEUE_PARTITION; sbatch --wrap true'")
    assert said.count("command not found") == 3 and "core-hours" in said and "Every job needs --ntasks" in said

    centre.configure(PROLOGUE="module load python")
    job = centre.submit(PYTHON, "request_cpus = 8\nrequest_memory = 8GB")
    job.wait()
    assert job.read() == "/apps/python/3\n" and len(centre.allocations()) == 1
    assert "MaxSessions is 2" in centre.bridge_log()


def in_image(centre, commands=""):
    script = '#!/bin/sh\ncat /which; echo "$PYTHONHOME"; pwd; echo made >made\n'
    job = centre.submit("", commands, files={"job.sh": script}, site="T3_XX_HPC")
    job.wait()
    which, python_home, folder = job.read().splitlines()
    assert (which, python_home) == ("the image", "")
    return folder


def test_the_isolated_slurm_machine(centre):
    centre.serve("isolated-slurm.conf")
    folder = in_image(centre, 'transfer_output_remaps = "made = scp://alice@storage/data/from-the-centre"')
    (slot,) = centre.slots()
    assert slot["TotalSlotCpus"] == 8 and folder.startswith(f"/scratch/tmp/{slot['CondorHooksBatchId']}/")
    assert centre.rig["storage"].path("/data/from-the-centre").read_text() == "made\n"
    wait_for("the tunnels", lambda: centre.slots()[0].get("CondorHooksTunnels") == "primary,backup")
    wrong = failures(check(centre))
    assert len(wrong) == 2 and "main have 8 cores" in wrong[0] and "main have 12000 MB" in wrong[1]
    centre.clear()
    wait_for(
        "the scratch folder to go", lambda: not any(centre.rig[node].path("/scratch/tmp").exists() for node in NODES)
    )


def test_a_prologue_alone_brings_python_and_the_set_uid_apptainer_that_confines_it(centre):
    node = centre.rig["cn1"]
    with setuid_apptainer(node, python="/usr/local/sbin/python3") as prefix:
        # That Apptainer takes the place of the module's, and is on no other PATH.
        node.shell("mv /usr/local/bin/apptainer /apps/apptainer/1/bin/; touch /usr/local/bin/apptainer")
        assert str(node.path("/apps/apptainer/1/bin/apptainer").readlink()).startswith(prefix)
        knobs = "CONDOR_HOOKS_SITE_MN_SETUP =\nCONDOR_HOOKS_SITE_MN_PROLOGUE = module load python apptainer\n"
        knobs += "CONDOR_HOOKS_SITE_MN_SUBMIT_OPTIONS = $(CONDOR_HOOKS_SITE_MN_SUBMIT_OPTIONS) --nodelist=cn1"
        centre.serve("isolated-slurm.conf", knobs)
        in_image(centre)
        assert [slot["CondorHooksConfinement"] for slot in centre.slots()] == ["apptainer"]
        centre.clear()


@pytest.mark.release
def test_the_tutorial_with_its_lines_for_modules_and_a_task_layout(centre):
    (more,) = re.findall(r"```\n(CONDOR_HOOKS_SITE_HPC_SETUP.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL)
    centre.serve("tutorial.conf", more)
    job = centre.submit('echo "$PYTHONHOME$LD_LIBRARY_PATH$LOADEDMODULES"', site="T3_XX_HPC")
    job.wait()
    assert job.read() == "\n"


def test_the_connected_cluster_also_under_purges(centre):
    def allocation_of_a_job():
        commands = f'request_cpus = 8\nrequirements = Arch == "aarch64" || Arch == "{os.uname().machine}"'
        job = centre.submit('hostname -s; echo "$LD_LIBRARY_PATH"', commands, site=None)
        job.wait()
        assert job.read() == f"{CONNECTED_NODE}\n\n"
        return centre.allocations()

    centre.serve("connected-arm.conf", "CONDOR_HOOKS_SITE_ARM_MAX_ALLOCATIONS = 1")
    first, directory = allocation_of_a_job(), "/gpfs/projects/demo/condor-hooks"
    centre.login.attempt("find", directory, "-mindepth", "3", "-delete")
    assert allocation_of_a_job() == first
    centre.login.shell('mv "$1" "$1.purged"; rm -r "$1.purged"', directory)
    wait_for("the node to leave", lambda: not centre.allocations())
    assert allocation_of_a_job() != first
    assert not json.loads(centre.bridge.run("condor-hooks", "status", "--json"))[0]["alarms"]


def become_a_pbs_machine(centre, stand_ins):
    """The module `python` then has the stand-ins for PBS. The Slurm behind them loses its habits, and gains GPUs."""
    script = """cd /etc/slurm; bin=/apps/python/3/bin; cp -a /apps/slurm/current/bin/* /usr/bin/
        sed -i -e /^JobSubmitPlugins/d -e 's/ Gres=gpu:2//' -e '/^NodeName/s/$/ Gres=gpu:4/' slurm.conf
        printf 'Name=gpu File=/dev/%s\\n' zero full random urandom >gres.conf
        for name; do
            [ -e /usr/local/bin/$name ] || continue
            sed 's|/usr/bin/python3|env -u PYTHONHOME /usr/local/sbin/python3|' /usr/local/bin/$name >$bin/$name
            chmod 755 $bin/$name; chmod 644 /usr/local/bin/$name
        done"""
    for host in (centre.rig[name] for name in (*NODES, CONNECTED_NODE, "login")):
        host.shell(script, *stand_ins)
        host.write("/apps/python/3/bin/mpiexec", '#!/bin/sh\nshift 6; exec pbsdsh -- "$@"\n', 0o755)
    centre.login.run("scontrol", "reconfigure")
    wait_for("the GPUs", lambda: centre.login.attempt("sinfo", "-ho", "%G").stdout.split() == ["gpu:4"])
    gpus.install(centre.rig["cn2"], gpus.state(gpus.T4.numbered(4)))


def test_the_pbs_machine_where_a_person_logs_in(centre):
    sshd = "/usr/sbin/sshd -p 2222 -o PidFile=none -o KbdInteractiveAuthentication=yes -o PubkeyAuthentication=no"
    centre.login.shell(f"echo hpcuser:secret | chpasswd; {sshd}")
    with fakes.installed(centre, "pbs"):
        become_a_pbs_machine(centre, fakes.COMMANDS["pbs"])
        centre.serve("mfa-pbs.conf")
        centre.bridge.run("condor-hooks", "login", "PB", stdin="secret\n")
        job = centre.submit("hostname -s", "request_gpus = 1", site="T3_XX_LAB")
        job.wait()
        assert job.read() == "cn2\n" and "MaxSessions is 2" in centre.bridge.run("condor-hooks", "status")
        centre.clear()
