"""What a site can set: its pool, its allocations, and how jobs run on its nodes."""

import itertools
from pathlib import Path

import apps
import pytest
from apps import MAKE_IMAGE
from gated import first_on
from sessions import check_a_session_in_the_image

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import ABORTED, EVICTED, EXECUTE, HELD, ORDINARY, RENDEZVOUS, SPLIT

SCRIPTS = Path(__file__).parent
IMAGE = "/gpfs/images/busybox"


@pytest.mark.both_series
def test_a_slot_describes_its_node_and_not_the_bridge(site):
    node = site.rig["cn1"]
    release = node.path("/usr/lib/os-release").read_text()
    node.write("/usr/lib/os-release", 'ID="almalinux"\nVERSION_ID="9.4"\nPRETTY_NAME="Alma \\"$(LOG)\\" 9.4"\n')
    try:
        slot = next(slot for slot in site.renew_allocations() if slot["CondorHooksNode"] == "cn1")
    finally:
        node.write("/usr/lib/os-release", release)
    expected = {
        "Machine": "cn1",
        "Cpus": 8,
        "DetectedCpus": 8,
        "Memory": 12000,
        "Arch": "X86_64" if node.run("uname", "-m") == "x86_64\n" else node.run("uname", "-m").strip(),
        "OpSysAndVer": "AlmaLinux9",
        "OpSysVer": 904,
        "OpSysLongName": "Alma ???(LOG)?? 9.4",
        "GLIDEIN_CMSSite": SPLIT,
    }
    assert {name: slot[name] for name in expected} == expected
    assert 8_300_000 < slot["Disk"] <= 8 << 20


def test_one_allocation_can_have_several_nodes_and_each_runs_several_jobs(site, faults):
    site.configure(ALLOCATIONS=0)
    site.settle(0)
    wait_for("nothing to be left", lambda: not faults.leftovers())
    site.configure(ALLOCATIONS=1, NODES=2)
    assert len({slot["CondorHooksBatchId"] for slot in site.settle(2)}) == 1
    # No job ends until all sixteen run.
    meet = "/gpfs/projects/demo/meet"
    job = site.submit(
        f"mkdir -p {meet}; mktemp -p {meet} >/dev/null\n"
        f"until [ $(ls {meet} | wc -l) = 16 ]; do sleep 0.5; done; hostname -s",
        jobs=16,
    )
    job.wait(times=16)
    assert sorted(job.read(f"out.{number}") for number in range(16)) == ["cn1\n"] * 8 + ["cn2\n"] * 8

    survivor = site.submit("sleep 8", 'requirements = CondorHooksNode == "cn1"')
    survivor.wait(EXECUTE)
    with faults.frozen_node("cn2"):
        survivor.wait()
    site.configure()
    site.renew_allocations()


def test_the_default_start_takes_only_jobs_that_desire_the_site(idle):
    elsewhere = idle.submit("true", site="T1_ELSEWHERE")
    among_others = idle.submit("hostname -s", site=f"T1_ELSEWHERE, {SPLIT}")
    among_others.wait()
    assert among_others.read().startswith("cn")
    assert elsewhere.queued()[0]["NumJobStarts"] == 0


def test_slot_attributes_and_start_change_at_reconfig_under_a_running_job(site):
    running = site.submit("until [ -e /gpfs/projects/demo/reconfigured ]; do sleep 0.2; done")
    running.wait(EXECUTE)
    site.configure(
        'CONDOR_HOOKS_SITE_DEMO_SLOT_ATTRS @=end\n GLIDEIN_CMSSite = "T3_NEW"\n Price = "$5, or 1 + 1"\n@end',
        START='TARGET.Owner == "bob"',
    )
    wait_for("the attributes", lambda: [slot.get("Price") for slot in site.slots()] == ["$5, or 1 + 1"] * 2)
    site.submit("true", site="T1_ELSEWHERE", user="bob").wait()
    site.login.write("/gpfs/projects/demo/reconfigured", "")
    running.wait()


def test_a_wrong_knob_is_refused_and_the_old_configuration_stays(site):
    site.bridge.write("/etc/condor/config.d/99-experiment.conf", "CONDOR_HOOKS_SITE_DEMO_ALOCATIONS = 0\n")
    problem = "CONDOR_HOOKS_SITE_DEMO_ALOCATIONS = '0': no such knob; did you mean CONDOR_HOOKS_SITE_DEMO_ALLOCATIONS?"
    checked = site.bridge.attempt("condor-hooks", "check")
    assert (checked.returncode, problem in checked.stderr) == (1, True)
    site.bridge.run("condor_reconfig")
    wait_for("the refusal", lambda: problem in site.bridge_log())
    site.submit("true").wait()


@pytest.mark.both_series(release=True)
def test_slots_join_another_pool_with_its_own_token_through_ccb(site):
    site.ap.shell((SCRIPTS / "other-pool.sh").read_text())
    other = ["env", "CONDOR_CONFIG=/etc/other-pool/condor_config"]
    try:
        token = site.ap.run(*other, "condor_token_create", "-identity", "condor@other.test")
        site.bridge.run("install", "-d", "-m", "700", "/etc/condor/other-tokens")
        site.bridge.write("/etc/condor/other-tokens/pool", token, 0o600)
        site.configure(ALLOCATIONS=0)
        site.settle(0)
        site.configure(COLLECTOR="ap.testbed.test:9630", TOKEN_DIRECTORY="/etc/condor/other-tokens")
        # The other pool cannot connect to the bridge, which answers only on its own pool's port.
        site.bridge.run("nft", "add rule inet testbed cut ip saddr 10.77.1.10 tcp flags == syn tcp dport != 9618 drop")

        wait_for("the other schedd", lambda: site.ap.attempt(*other, "condor_q", user="alice").returncode == 0)
        iwd = site.prepare({"job.sh": "#!/bin/sh\nhostname -s\n"})
        description = f'executable = job.sh\noutput = out\nlog = {iwd}.log\n+DESIRED_Sites = "{SPLIT}"\nqueue'
        site.ap.run("env", "-C", iwd, *other, "condor_submit", "-", user="alice", stdin=description)
        wait_for(
            "the job",
            lambda: site.ap.path(f"{iwd}/out").exists() and site.ap.path(f"{iwd}/out").read_text().startswith("cn"),
        )
        slots = site.ap.run(*other, "condor_status", "-af", "AuthenticatedIdentity", "MyAddress").splitlines()
        assert slots and all(line.startswith("condor@other.test ") and "CCBID=" in line for line in slots)
        assert not site.slots()
    finally:
        site.rig.heal()
        site.configure(ALLOCATIONS=0)
        wait_for("the slots to go", lambda: not site.bridge.pids("^condor_startd"))
        site.ap.attempt(*other, "condor_off", "-master")


def test_two_bridges_serve_one_account_without_touching_each_others_work(site):
    site.configure(ALLOCATIONS=1)
    (first,) = site.settle(1)
    long = site.submit("until [ -e /gpfs/projects/demo/second ]; do sleep 0.2; done")
    long.wait(EXECUTE)
    second = ["env", "CONDOR_CONFIG=/etc/second-bridge/condor_config"]
    site.bridge.shell((SCRIPTS / "second-bridge.sh").read_text())
    try:
        site.settle(2)
        site.submit("true", site="T3_SECOND").wait()
        assert len(site.login.run("ls", RENDEZVOUS).split()) == 2

        site.bridge.shell("echo CONDOR_HOOKS_SITE_DEMO_ALLOCATIONS = 0 >>/etc/second-bridge/local")
        site.bridge.run(*second, "condor_reconfig")
        assert site.settle(1)[0]["Name"] == first["Name"]
        site.login.write("/gpfs/projects/demo/second", "")
        long.wait()
    finally:
        site.bridge.attempt(*second, "condor_off", "-master")
        wait_for("the second bridge to end", lambda: len(site.bridge.programs("condor_hooks daemon")) == 2)
        site.login.shell(f"rm -rf {RENDEZVOUS}/second.*")


@pytest.mark.both_series(release=True)
class TestContainers:
    @pytest.fixture(scope="class")
    @classmethod
    def runtime(cls, pool):
        runtime = f"{apps.install('apptainer')}/apptainer"
        pool.login.shell(MAKE_IMAGE, IMAGE, "the site's")
        pool.configure(CONTAINER_RUNTIME=runtime)
        pool.renew_allocations()
        yield runtime
        pool.configure()
        pool.renew_allocations()

    @pytest.mark.both_series
    def test_a_transferred_image_runs_as_on_an_ordinary_slot(self, runtime, idle):
        # The ordinary slot gets the same Apptainer.
        apps.lend(idle.ap, "apptainer")
        idle.ap.write(
            "/etc/condor/config.d/40-container.conf",
            f"SINGULARITY = {runtime}\nSINGULARITY_RUN_TEST_BEFORE_JOB = false\n",
        )
        idle.ap.run("condor_reconfig")
        wait_for("Apptainer on the ordinary slot", lambda: idle.slots('HasSingularity && Machine == "ap.testbed.test"'))
        script = '#!/bin/sh\ncat /which data; echo "$1|$A"; [ "$PWD" = "$_CONDOR_SCRATCH_DIR" ] && echo x >made\n'
        script += "case $PWD in /srv*) echo $PWD ${0:0:9} $_CONDOR_JOB_AD $_CONDOR_MACHINE_AD;; esac; exit 3\n"
        commands = "container_image = image\ntransfer_input_files = data\narguments = \"'$a b'\"\nenvironment = A=x y"
        seen = []
        for more, where in itertools.product(("", "\ncontainer_target_dir = /srv/job"), (ORDINARY, SPLIT)):
            iwd = idle.prepare({"job.sh": script, "data": "data\n"})
            idle.ap.shell(MAKE_IMAGE, f"{iwd}/image", "the job's", user="alice")
            job = idle.submit_from(iwd, commands + more, site=where)
            job.wait()
            seen.append((job.history()[0]["ExitCode"], job.read(), sorted(path.name for path in job.folder.iterdir())))
        assert seen[0] == seen[1] and seen[2] == seen[3] and "\n/srv/job" in seen[3][1]
        assert seen[1][:2] == (3, "the job's\ndata\n$a b|x y\n")

    def test_the_default_image_has_the_sites_binds_and_hides_the_rendezvous_directory(self, runtime, site):
        site.login.write("/gpfs/conditions/table", "constants\n")
        site.configure(CONTAINER_RUNTIME=runtime, DEFAULT_IMAGE=IMAGE, BINDS="/gpfs/conditions:/conditions:ro")
        job = site.submit("", files={"job.sh": f"#!/bin/sh\ncat /which /conditions/table; [ ! -e {RENDEZVOUS} ]\n"})
        job.wait()
        assert (job.read(), job.history()[0]["ExitCode"]) == ("the site's\nconstants\n", 0)

    @pytest.mark.both_series
    def test_a_job_that_names_an_image_gets_the_sites_or_does_not_match(self, runtime, site):
        site.configure(CONTAINER_RUNTIME=runtime, IMAGES=f"rhel8 = {IMAGE}, /cvmfs/cms:rhel8 = {IMAGE}")
        wait_for("the map", lambda: all("rhel8" in slot["Start"] for slot in site.slots()))
        names = ['REQUIRED_OS = "rhel7"', 'REQUIRED_OS = "rhel7,rhel8"', 'SingularityImage = "/cvmfs/cms:rhel8"']
        unknown, *known = (site.submit("", f"+{name}", files={"job.sh": "#!/bin/sh\ncat /which\n"}) for name in names)
        for job in known:
            job.wait()
            assert job.read() == "the site's\n"
        assert unknown.count(EXECUTE) == 0

    def test_a_session_is_in_the_jobs_image(self, runtime, idle):
        check_a_session_in_the_image(idle, IMAGE, "the site's")

    def test_a_job_in_a_container_gets_its_kill_signal(self, runtime, idle):
        script = "#!/bin/sh\n[ -e saved ] && exec cat saved\n"
        script += "trap 'echo x >saved; exit' TERM; echo ready; while true; do sleep 1; done\n"
        commands = f"container_image = {IMAGE}\ntransfer_container = false\n"
        commands += "when_to_transfer_output = ON_EXIT_OR_EVICT\nshould_transfer_files = YES"
        job = idle.submit("", commands, files={"job.sh": script})
        wait_for("the job", lambda: job.tail() == "ready\n")
        job.command("condor_vacate_job")
        job.wait(reruns=True)
        assert job.read() == "x\n"

    @pytest.mark.both_series(release=True)
    def test_an_image_in_a_registry_does_not_match_by_default(self, runtime, idle):
        remote = [idle.submit("true", f"container_image = {scheme}://debian") for scheme in ("docker", "oras")]
        idle.submit("true", "priority = -1").wait()
        assert [job.count(EXECUTE) for job in remote] == [0, 0]

    def test_an_image_that_cannot_start_holds_the_job(self, runtime, idle):
        job = idle.submit("true", "container_image = broken.sif", files={"broken.sif": "not an image"})
        job.wait(HELD)
        assert "Cannot start a container from" in job.held()["HoldReason"]


@pytest.mark.both_series
class TestUnderHTCondorsOwnStarter:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def starter(cls, pool):
        pool.configure(NODE_STARTER=f"{apps.copy_htcondor(pool)}/condor_starter")
        yield
        pool.configure()

    def test_a_job_has_its_arguments_streams_exit_code_and_usage(self, idle):
        script = (
            'cat /proc/$PPID/comm; printf "[%s]" "$@" "$A"; cat; echo e >&2; touch made\n'
            "python3 -c 'import time; x = b\"x\" * (200 << 20)\nwhile time.process_time() < 2: pass'; exit 7"
        )
        commands = "arguments = \"'a b' 'it''s' \"\"q\"\" c\\d\"\nenvironment = A=x y\ninput = in\nrequest_memory = 500"
        job = idle.submit(script, commands, files={"in": "stdin\n"})
        job.wait()
        (ad,) = job.history()
        assert job.read() == 'condor_starter\n[a b][it\'s]["q"][c\\d][x y]stdin\n'
        assert sorted(path.name for path in job.folder.iterdir()) == ["err", "in", "job.sh", "made", "out"]
        assert ad["ExitCode"] == 7 and ad["RemoteUserCpu"] + ad["RemoteSysCpu"] >= 1 and ad["ResidentSetSize"] > 200000

    def test_removal_delivers_the_kill_signal(self, idle):
        witness = idle.login.path("/gpfs/projects/demo/signalled")
        job = idle.submit(
            "cd /gpfs/projects/demo; trap 'echo USR1 >signalled; exit' USR1; touch signalled; sleep 600 & wait",
            "kill_sig = SIGUSR1",
        )
        wait_for("the job", witness.exists)
        job.command("condor_rm")
        job.wait(ABORTED)
        assert wait_for("the signal", witness.read_text) == "USR1\n"


def test_a_prologue_prepares_the_environment_and_its_failure_is_the_nodes(site):
    prologue = (
        '[ $(hostname -s) = cn2 -o -z "$WHO" ] || { echo no such module >&2; exit 1; }\n'
        'export TOOL="v1 for $WHO"\nHIDDEN=1\necho noise'
    )
    site.configure(
        f"CONDOR_HOOKS_SITE_DEMO_PROLOGUE @=end\n{prologue.replace('$(', '$(DOLLAR)(')}\n@end", MAX_NODE_FAILURES=1
    )
    job = site.submit('echo "$TOOL,$HIDDEN,$SLURM_JOB_ID"', f"environment = WHO=me\n{first_on('cn1')}")
    job.wait(reruns=True)
    assert job.read() == "v1 for me,,\n" and job.count(EVICTED)
    resting = 'PartitionableSlot && regexp("prologue failed: no such module", CondorHooksProblem)'
    assert [slot["CondorHooksNode"] for slot in wait_for("the slot to say why", lambda: site.slots(resting))] == ["cn1"]
