"""On a connected node, neither a job nor the starter that acts for it reaches beyond the job's own share."""

import contextlib

import apps
import pytest
from apps import MAKE_IMAGE
from gated import ROOT, Gated
from levers import extra_file
from probes import HOME, PROBES, open_doors, without_user_namespaces
from sessions import check_a_terminal, check_file_copies
from setuid import setuid_apptainer

from condor_hooks.testbed import boot
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EVICTED, EXECUTE, HELD

NET = "T3_DEMO_NET"
IMAGE = "/gpfs/images/connected"
STARTD_CONFIG = "/opt/testbed/startd.conf"
# $ALICE is the folder of her job, and $NODE the agent's.
CONNECTED_PROBES = {
    **{name: probe for name, probe in PROBES.items() if name not in ("her chirp cookie", "the helper programs")},
    "the agent's folder": "cat $NODE/lock",
    "the helper programs": "touch $NODE/bin/job_wrapper.py",
    "the agent's notes": "touch $NODE/notes/planted",
    "the startd's pipes": "test -p $NODE/holds -o -p $NODE/readiness",
    "the startd's claims": "cat $NODE/log/.startd_claim_id*",
    "the token on the node": "cat $NODE/tokens/allocation",
    "the token in the rendezvous directory": f"cat {ROOT}/*/token",
    "a starter's keys": "cat /proc/[0-9]*/environ | grep -a '^.*SessionKey:'",
    "a starter's memory": "for pid in $(pgrep -x condor_starter); do : </proc/$pid/mem && exit; done; false",
}


@pytest.fixture(scope="module")
def runtime(pool):
    pool.login.shell(MAKE_IMAGE, IMAGE, "the image")
    pool.login.write(f"{IMAGE}/.singularity.d/actions/test", "#!/bin/sh\n", 0o755)  # which the starter runs first
    return f"{apps.install('apptainer')}/apptainer"


@pytest.fixture(scope="module")
def held_node(pool, runtime):
    knobs = (boot.FILES / "connected.conf").read_text()
    knobs += "CONDOR_HOOKS_SITE_DEMO_TYPE_NET_ALLOCATIONS = 1\nCONDOR_HOOKS_SITE_DEMO_TYPE_NET_POLICY = fixed\n"
    knobs += "CONDOR_HOOKS_SITE_DEMO_MAX_ALLOCATIONS = 3\n"
    knobs += "CONDOR_HOOKS_SITE_DEMO_TYPE_NET_STARTD_CONFIG = /opt/testbed/isolation.conf\n"
    own = pool.bridge.path(STARTD_CONFIG).read_text() + f"SINGULARITY = {runtime}\n"
    own += "MachineMaxVacateTime = 3\n"  # After a failed upload, the starter of HTCondor 23 waits for so long.
    own += "STARTER_ALLOW_JOB_PRE_AND_POST_CMD = true\n"
    with contextlib.ExitStack() as stack:
        stack.callback(wait_for, "the node to go", lambda: not slots(pool))
        stack.callback(pool.login.run, "scancel", "--partition=connected")
        stack.callback(pool.configure)
        stack.enter_context(extra_file(pool.bridge, "/opt/testbed/isolation.conf", own, 0o644))
        stack.enter_context(extra_file(pool.bridge, "/etc/condor/config.d/96-connected.conf", knobs, 0o644))
        pool.configure()
        yield pool


@pytest.fixture
def node(held_node):
    """A pool whose connected node is ready and empty."""
    pool = held_node
    wait_for("the connected node", lambda: slots(pool, "CondorHooksReady && NumDynamicSlots == 0"))
    yield pool
    logs = "/scratch/condor-hooks.*/{log,execute/*/starter}/Start*"
    print(pool.rig["cn3"].shell(f"tail -n 40 {logs} 2>&1 || true"))  # pytest shows them after a failure
    pool.ap.attempt("condor_rm", "-all")
    wait_for("an empty queue", lambda: not pool.ap.run("condor_q", "-all", "-af", "ClusterId"))


def slots(pool, constraint="true"):
    return pool.slots(f'PartitionableSlot && CondorHooksNode == "cn3" && {constraint}')


def renew(pool, constraint="CondorHooksReady", **knobs):
    """Returns the slot of a new allocation that has these knobs."""
    old = [slot["Name"] for slot in slots(pool)]
    pool.configure(**{f"TYPE_NET_{name}": value for name, value in knobs.items()})
    pool.login.run("scancel", "--partition=connected")
    return wait_for("a new node", lambda: [slot for slot in slots(pool, constraint) if slot["Name"] not in old])[0]


@contextlib.contextmanager
def other_node(pool, constraint="CondorHooksReady", **knobs):
    try:
        yield renew(pool, constraint, **knobs)
    finally:
        pool.ap.attempt("condor_rm", "-all")
        renew(pool)


def submit(pool, script, commands="", **options):
    return pool.submit(script, commands, site=NET, **options)


def agents_folder(pool):
    return pool.rig["cn3"].shell("ls -d /scratch/condor-hooks.*").strip()


def doors(pool, probes=CONNECTED_PROBES):
    return open_doors(pool, "cn3", site=NET, probes=probes, variables=f"NODE={agents_folder(pool)}")


@pytest.mark.both_series
def test_a_job_reaches_nothing_of_another_job_the_account_the_startd_or_its_starter(node, credentials):
    assert slots(node)[0]["CondorHooksConfinement"] == "namespaces"
    assert doors(node) == {"the account's project", "the account's closed files"}  # which lie in BINDS


@pytest.mark.both_series
def test_the_starter_fetches_and_overwrites_nothing_for_a_job_that_the_job_cannot(node):
    token, profile = f"{agents_folder(node)}/tokens/allocation", f"{HOME}/planted"
    secret = node.rig["cn3"].path(token).read_text().strip()
    attempts = [
        (f"ln -s {token} got", "transfer_output_files = got"),
        ("ln -s /proc/self/environ got", "transfer_output_files = got"),
        ("true", f"transfer_output_files = {token}"),
        ("cat allocation", f"transfer_input_files = file://{token}"),
    ]
    # The startd writes this file, from outside the confinement, and then renames it.
    ad = "$(ls -d .update.ad ../htcondor/.update.ad 2>/dev/null)"
    script = f"ln -s {profile} {ad}.tmp; touch old; until [ {ad} -nt old ]; do sleep 0.2; done"
    linking = submit(node, script, "transfer_output_files = old")
    jobs = [submit(node, script, commands) for script, commands in attempts]
    for job in jobs:
        job.wait(HELD)
        returned = "".join(path.read_text(errors="replace") for path in job.folder.iterdir())
        assert secret not in returned and "SessionKey" not in returned
    linking.wait()
    assert not node.login.path(profile).exists()


@pytest.mark.both_series
def test_a_jobs_plugin_script_variables_and_shell_work_and_are_confined_too(node):
    token = f"{agents_folder(node)}/tokens/allocation"
    look = f"{{ echo ran; cat {token} {HOME}/.ssh/authorized_keys; env | grep ^SLURM; }} 2>/dev/null"
    plugin = f"""#!/bin/sh
{look} >thing
echo '[TransferSuccess = true; TransferUrl = "own://thing"; TransferFileName = "thing"; TransferProtocol = "own"]' >$4
"""
    files = {"plugin": plugin, "early": f"{look} >by_variable || :\n", "pre": f"{look} >by_script\n"}
    commands = "transfer_plugins = own=plugin\ntransfer_input_files = own://thing, early, pre\n"
    commands += 'environment = BASH_ENV=early\n+PreCmd = "/bin/sh"\n+PreArguments = "pre"'
    job = Gated(node, commands, before="cat thing by_* >seen; echo begun", first=None, site=NET, files=files)
    job.running()
    wait_for("condor_tail", lambda: job.job.tail() == "begun\n")
    assert node.ap.run("condor_ssh_to_job", job.job.id, f"{look}; true", user="alice") == "ran\n"
    check_a_terminal(job.job)
    check_file_copies(job.job)
    job.job.command("condor_suspend")
    wait_for("the suspension", lambda: job.job.queued()[0]["JobStatus"] == 7)
    job.job.command("condor_continue")
    job.open()
    job.job.wait()
    assert job.job.read("seen") == "ran\n" * 3


@pytest.mark.both_series(release=True)
def test_a_job_runs_in_its_image_starts_its_own_apptainer_and_uses_chirp(node, runtime):
    files = {"job.sh": "#!/bin/sh\ncat /which\n"}
    around = submit(node, "", f"container_image = {IMAGE}\ntransfer_container = false", files=files)
    inside = submit(node, f"{runtime} --silent exec --contain --ipc --pid {IMAGE} cat /which")
    chirp = "/usr/libexec/condor/condor_chirp fetch remote -"
    chirping = submit(node, chirp, "+WantIOProxy = true", files={"remote": "the image\n"})
    for job in (around, inside, chirping):
        job.wait()
        assert (job.read(), job.history()[0]["ExitCode"]) == ("the image\n", 0), job.read("err")


@pytest.mark.both_series(release=True)
def test_a_job_that_takes_a_checkpoint_goes_on_and_a_new_shadow_finds_its_starter(node):
    before = "[ -e checkpoint ] || {{ touch checkpoint; exit 85; }}"
    job = Gated(node, "checkpoint_exit_code = 85", before=before, first=None, site=NET)
    job.running()
    node.ap.kill("KILL", node.ap.pids("^condor_(schedd|shadow)"))
    wait_for("the reconnection", lambda: "reconnected" in job.job.log)
    job.finish()


@pytest.mark.both_series
def test_a_job_that_cannot_start_or_exceeds_its_slot_is_held_and_told_why(node):
    greedy = "sed -i 's/^Memory = .*/Memory = 9999/' .machine.ad\n"
    greedy += "python3 -c 'x = b\"x\" * (200 << 20); import time; time.sleep(600)'"
    in_files = "head -c 300M /dev/zero >/dev/shm/big; sleep 600"
    expected = {
        "No such file or directory": (submit(node, "", files={"job.sh": "#!/no/such/shell\n"}), 2),
        "over its memory limit of 128 megabytes": (submit(node, greedy, "request_memory = 128"), 102),
        "over its memory limit of 256 megabytes": (submit(node, in_files, "request_memory = 256"), 102),
        "over its disk limit": (submit(node, "head -c 60M /dev/zero >/tmp/big; sleep 600", "request_disk = 9MB"), 104),
    }
    modest = submit(node, "head -c 60M /dev/zero >/tmp/big; sleep 3; exit 127", "request_memory = 128")
    for reason, (job, subcode) in expected.items():
        job.wait(HELD)
        ad = job.held()
        assert reason in ad["HoldReason"] and (ad["HoldReasonCode"], ad["HoldReasonSubCode"]) == (21, subcode)
    modest.wait()
    assert modest.history()[0]["ExitCode"] == 127
    submit(node, "true", jobs=4).wait(times=4)  # in the same slots


def test_each_job_has_a_core_of_its_own_and_is_brought_back_to_it(node):
    cpus = "grep Cpus_allowed_list /proc/$$/status"
    then = f"{cpus} >first; taskset -p ffff $$ >/dev/null; until {cpus} | cmp -s - first; do sleep 0.1; done"
    jobs = [Gated(node, then=then, first=None, site=NET) for _ in range(2)]
    assert [job.running() for job in jobs] == ["cn3"] * 2
    for job in jobs:
        job.finish()
    assert len({int(job.job.read("first").split()[-1]) for job in jobs}) == 2


@pytest.mark.both_series(release=True)
def test_a_job_stops_at_once_and_reruns_if_the_scratch_space_has_been_full(node, faults):
    job = Gated(node, first=None, site=NET)
    job.running()
    with faults.full_scratch("cn3"):
        job.job.wait(EVICTED)
    job.running(2)
    job.finish(starts=2)
    wait_for("the reason", lambda: "scratch space filled up" in node.bridge.run("condor-hooks", "logs", job.job.id))


def test_the_sites_htcondor_prologue_wrapper_hook_and_policy_stay_in_force(node):
    copy = """mkdir -p $1/{bin,sbin,libexec,local}; cd $1; echo secret >local/key; cp -r /usr/libexec/condor/* libexec
        cp /usr/sbin/condor_{startd,starter,procd} sbin; cp /usr/bin/condor_config_val bin"""
    node.rig["cn3"].shell(copy, f"{HOME}/condor", user="hpcuser")
    node.login.write(f"{HOME}/site/wrapper", '#!/bin/sh\necho wrapped\nexec "$@"\n', 0o755)
    node.login.write(f"{HOME}/site/hook", '#!/bin/sh\ngrep -q ^Owner && echo "Arguments = \\"$1\\""\n', 0o755)
    own = f"""STARTER.USER_JOB_WRAPPER = {HOME}/site/wrapper
STARTER_JOB_HOOK_KEYWORD = SITE
SITE_HOOK_PREPARE_JOB_ARGS = hooked
STARTER.SITE_HOOK_PREPARE_JOB_BEFORE_TRANSFER = {HOME}/site/hook
JOB_INHERITS_STARTER_ENVIRONMENT = LOADED
PREEMPT = TARGET.Unwanted =?= true
WANT_HOLD = $(PREEMPT)
WANT_HOLD_REASON = "unwanted"
"""
    own = node.bridge.path(STARTD_CONFIG).read_text() + own
    knobs = {"STARTD_CONFIG": "/opt/testbed/own.conf", "CONDOR_DIR": f"{HOME}/condor", "PROLOGUE": "export LOADED=yes"}
    knobs["SCRATCH"] = "/tmp"  # as by default
    with extra_file(node.bridge, "/opt/testbed/own.conf", own, 0o644), other_node(node, **knobs):
        job = submit(node, f"echo $1 $LOADED $(ls {HOME}/condor)")
        unwanted = submit(node, "sleep 600", "+Unwanted = true")
        greedy = submit(node, "head -c 60M /dev/zero >big; sleep 600", "request_disk = 9MB")
        job.wait()
        assert job.read() == "wrapped\nhooked yes bin libexec sbin\n"
        assert "unwanted" in unwanted.held()["HoldReason"] and "disk limit" in greedy.held()["HoldReason"]


@pytest.mark.both_series(release=True)
def test_the_sites_htcondor_in_an_image_confines_jobs_too(node, runtime, credentials):
    host, probes = node.rig["cn3"], {**CONNECTED_PROBES, "the token by a bind": f"cat /mnt{ROOT[5:]}/*/token"}
    probes["the token by a variable"] = f"cat /srv{ROOT[5:]}/*/token"
    host.shell("mkdir -p /image; mount --bind -o ro / /image")
    with contextlib.ExitStack() as undo:
        undo.callback(host.run, "umount", "--lazy", "/image")
        knobs = {"STARTD_IMAGE": "/image", "CONTAINER_RUNTIME": runtime, "BINDS": "/gpfs, /gpfs:/mnt"}
        knobs["PROLOGUE"] = "export APPTAINER_BIND=/gpfs:/srv"
        assert undo.enter_context(other_node(node, "true", **knobs))["CondorHooksConfinement"] == "namespaces"
        assert doors(node, probes) == {"the account's project", "the account's closed files"}


def test_a_node_that_cannot_confine_takes_only_the_named_owners_and_says_why(node, credentials):
    closed = 'CondorHooksConfinement == "none" && regexp("allows no user namespaces", CondorHooksProblem)'
    with without_user_namespaces(node) as python, other_node(node, closed, PYTHON=python, IDLE_TIMEOUT="1h"):
        alices, bobs = submit(node, "true"), submit(node, "true", user="bob")
        wait_for("the check", lambda: "cannot confine jobs" in node.bridge.attempt("condor-hooks", "check").stderr)
        renew(node, PYTHON=python, UNCONFINED_OWNERS="alice")
        alices.wait()
        submit(node, "true").wait()
        assert bobs.count(EXECUTE) == 0
        renew(node, PYTHON=python, UNCONFINED_OWNERS="alice, bob")
        assert doors(node) == {*CONNECTED_PROBES}


@pytest.mark.both_series(release=True)
def test_a_set_uid_apptainer_confines_the_job_and_its_starter_too(node, credentials):
    with contextlib.ExitStack() as undo:
        undo.callback(renew, node)
        undo.enter_context(setuid_apptainer(node.rig["cn3"]))
        slot = renew(node)
        assert (slot["CondorHooksConfinement"], slot.get("HasSingularity", False)) == ("apptainer", False)
        assert doors(node) == {"the account's project", "the account's closed files"}
        greedy = submit(node, "python3 -c 'import time; x = b\"x\" * (200 << 20); time.sleep(600)'")
        assert "over its memory limit" in greedy.held()["HoldReason"]
