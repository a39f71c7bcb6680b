"""Nodes without user namespaces confine their jobs with a real set-uid Apptainer."""

import contextlib

import apps
import pytest
import registries
from apps import MAKE_IMAGE
from probes import CLOSED, HOME, open_doors
from sessions import check_a_session_in_the_image, check_a_terminal, ssh, start
from setuid import setuid_apptainer

from condor_hooks.testbed.boot import NODES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import HELD, RENDEZVOUS

IMAGES, KEYS = "/gpfs/setuid-images", f"{HOME}/.ssh/authorized_keys"
# In an image that has only busybox, it prints the doors that are open.
IN_IMAGE = f"""#!/bin/sh
cat /which; echo "$A"; echo x >/tmp/own
busybox grep -qs . {KEYS} /tmp/.ssh/* && echo keys
busybox ls {RENDEZVOUS}/*/reports >/dev/null 2>&1 && echo rendezvous
busybox grep -qs '[a]gent.pyz' /proc/*/cmdline && echo agent
busybox touch $_CONDOR_BIN/new 2>/dev/null && echo helpers
busybox grep -qs secret {CLOSED} && echo closed
busybox grep -q '^Seccomp_filters:.1$' /proc/self/status && echo no filter but that of slurmd
exit 3
"""


@pytest.fixture(scope="module")
def prefix(pool):
    """Yields the folder of the nodes' Apptainer. Its set-uid file lies only in their own filesystems."""
    with contextlib.ExitStack() as undo:
        undo.callback(pool.renew_allocations)
        for name in NODES:
            prefix = undo.enter_context(setuid_apptainer(pool.rig[name]))
        pool.login.shell(MAKE_IMAGE, f"{IMAGES}/folder", "the image")
        pool.login.shell(f"umask 077; echo secret >{CLOSED}", user="hpcuser")
        pool.renew_allocations()
        yield prefix


@pytest.fixture
def confined(prefix, site):
    assert [slot["CondorHooksConfinement"] for slot in site.slots()] == ["apptainer"] * 2, site.slots()[0]
    site.configure(BINDS="")
    return site


def squashed(pool, folder, name):
    """The folder as a SIF file that alice can send."""
    bin_folder = apps.install("apptainer")
    pool.login.shell(f"PATH=$PATH:{bin_folder} apptainer --silent build --force {IMAGES}/{name} {folder}")
    pool.ap.path(f"/tmp/{name}").write_bytes(pool.login.path(f"{IMAGES}/{name}").read_bytes())
    return f"container_image = /tmp/{name}"


def in_place(path):
    return f"container_image = {path}\ntransfer_container = false"


def test_a_job_reaches_nothing_of_another_job_or_of_the_account(confined, credentials):
    assert open_doors(confined, "cn1") == set()
    confined.configure(BINDS="/gpfs, /scratch:/scratch:ro, /var/lib:/var/lib:ro")
    assert open_doors(confined, "cn2") == {"the account's closed files", "the account's project"}


def test_a_job_has_its_own_variables_helpers_and_ending(confined):
    confined.configure(BINDS="", PROLOGUE=f"export READY=yes$(cat {KEYS} 2>/dev/null)")
    variables = f"environment = \"APPTAINER_BIND={HOME}:/tmp EMPTY='' ODD='`id` é'\""
    script = """echo "$READY|${EMPTY-unset}|$ODD|${PS1-unset}|${APPTAINER_NAME-unset}|$(id -un)" /tmp/.ssh/*
python3 -c 'import multiprocessing as m, os; m.Lock(); os.openpty(); open("/dev/full"); open("/var/tmp/a", "w")'
condor_chirp set_job_attr ChirpSeen 7; (timeout 2 sh -c 'while :; do :; done' &); sleep 2; exit 139"""
    saving = "[ -e saved ] && exec cat saved; trap 'echo x >saved; exit' USR2; echo ready; while :; do sleep 0.1; done"
    exits, dies = confined.submit(script, variables), confined.submit("kill -SEGV $$")
    saves = confined.submit(saving, "kill_sig = SIGUSR2\nwhen_to_transfer_output = ON_EXIT_OR_EVICT")
    broken = confined.submit("", files={"job.sh": "#!/no/such\n"})
    wait_for("the job", lambda: saves.tail() == "ready\n")
    saves.command("condor_vacate_job")
    exits.wait(), dies.wait(), saves.wait(reruns=True), broken.wait(HELD)
    (ad,) = exits.history()
    assert (exits.read(), exits.read("err")) == ("yes||`id` é|unset|unset|hpcuser /tmp/.ssh/*\n", "")
    assert (ad["ExitCode"], ad["ChirpSeen"]) == (139, 7) and ad["RemoteUserCpu"] + ad["RemoteSysCpu"] > 0
    assert (dies.history()[0]["ExitSignal"], saves.read()) == (11, "x\n")
    assert "errno=2" in broken.held()["HoldReason"] and "/no/such" in broken.held()["HoldReason"]


def test_a_mount_inside_a_read_only_folder_is_read_only_too(confined):
    folder = '/opt/odd, "name":x'
    for node in (confined.rig[name] for name in NODES):
        node.shell('mkdir -p "$1"; mount -t tmpfs -o mode=1777 inner "$1"; echo x >"$1/file"', folder)
    try:
        job = confined.submit(f"cd '{folder}'; cat file; touch new")
        job.wait()
    finally:
        for node in (confined.rig[name] for name in NODES):
            node.shell('umount "$1"; rmdir "$1"', folder)
    assert job.read() == "x\n" and "Read-only" in job.read("err")


def test_a_job_runs_in_its_image_and_its_variables_act_only_there(confined):
    confined.configure(BINDS=f"{RENDEZVOUS}, {HOME}/missing")
    trace = "/gpfs/projects/demo/trace"
    variables = f'environment = "A=a APPTAINER_BIND={HOME}:/tmp LD_DEBUG=libs LD_DEBUG_OUTPUT={trace}"'
    images = [in_place(f"{IMAGES}/folder"), squashed(confined, f"{IMAGES}/folder", "own.sif")]
    images.append(in_place(f"{IMAGES}/own.sif"))
    jobs = [confined.submit("", f"{image}\n{variables}", files={"job.sh": IN_IMAGE}) for image in images]
    for job in jobs:
        job.wait()
        assert (job.read(), job.history()[0]["ExitCode"]) == ("the image\na\n", 3), job.read("err")
    assert not confined.login.find("/gpfs/projects/demo", "-name", "trace*")


def test_a_job_has_its_target_dir_scripts_and_checkpoints_and_covers_no_mount(confined):
    script = "#!/bin/sh\n[ -e saved ] || { echo >saved; exit 85; }\necho $PWD; cat pre /which\n"
    commands = f'{in_place(f"{IMAGES}/folder")}\ncheckpoint_exit_code = 85\n+PreCmd = "/bin/sh"\n'
    commands += f"+PreArguments = \"-c 'echo once >>pre; cat {KEYS} >>pre'\"\ncontainer_target_dir = "
    job, refused = (confined.submit("", commands + path, files={"job.sh": script}) for path in ("/srv", "/scratch"))
    job.wait(), refused.wait(HELD)
    assert job.read() == "/srv\nonce\nthe image\n" and "container_target_dir" in refused.held()["HoldReason"]


@pytest.mark.release
def test_a_job_in_the_sites_image_has_the_sites_binds_and_gets_its_kill_signal(confined):
    confined.configure(DEFAULT_IMAGE=f"{IMAGES}/folder", BINDS=f"{IMAGES}/folder:/opt/site:ro")
    script = "#!/bin/sh\n[ -e saved ] && exec cat saved /opt/site/which\n"
    script += "trap 'echo x >saved; exit' USR2; echo ready; while true; do sleep 1; done\n"
    job = confined.submit(
        "", "kill_sig = SIGUSR2\nwhen_to_transfer_output = ON_EXIT_OR_EVICT", files={"job.sh": script}
    )
    wait_for("the job", lambda: job.tail() == "ready\n")
    job.command("condor_vacate_job")
    job.wait(reruns=True)
    assert job.read() == "x\nthe image\n"


@pytest.mark.release
def test_the_scratch_space_may_lie_in_shared_memory(confined, credentials, request):
    confined.configure(BINDS="", SCRATCH="/dev/shm")
    request.addfinalizer(lambda: (confined.configure(), confined.renew_allocations()))
    confined.renew_allocations()
    contained = confined.submit("", in_place(f"{IMAGES}/folder"), files={"job.sh": IN_IMAGE})
    contained.wait()
    assert (contained.read(), contained.read("err")) == ("the image\n\n", "")
    assert open_doors(confined, "cn1") == set()


def test_an_image_leads_to_nothing_that_its_job_may_not_see(confined):
    """Apptainer copies an image's /etc/group into the container, and follows a link there outside of it."""
    login, linked = confined.login, f"{IMAGES}/linked"
    login.shell(MAKE_IMAGE, f"{HOME}/private-image", "private", user="hpcuser")
    login.shell(f"{MAKE_IMAGE}\nln -sf {CLOSED} $1/etc/group; install -D /dev/null $1{CLOSED}", linked, "linked")
    by_hand = ("apptainer", "--silent", "exec", "--containall", "--no-mount=hostfs", linked, "cat", "/etc/group")
    assert "secret" in confined.rig["cn1"].run(*by_hand, user="hpcuser")
    reasons = {
        in_place(linked): "has a link on the way to /etc/group",
        squashed(confined, linked, "linked.sif"): "has a link on the way to /etc/group",
        in_place(f"{HOME}/private-image"): "unless BINDS names them",
        in_place("/etc/hosts"): "Cannot start a container from",
    }
    with registries.running(confined) as registry:
        confined.configure(registry.knobs, BINDS="")
        reasons[registry.push_sif("grid/sif:linked", "/tmp/linked.sif")] = "has a link on the way to /etc/group"
        squashed(confined, f"{IMAGES}/folder", "plain.sif")
        plain = confined.submit("", registry.push_sif("grid/sif:plain", "/tmp/plain.sif"), files={"job.sh": IN_IMAGE})
        jobs = {confined.submit("", image, files={"job.sh": IN_IMAGE}): reason for image, reason in reasons.items()}
        for job, reason in jobs.items():
            job.wait(HELD)
            assert reason in job.held()["HoldReason"]
        plain.wait()
    assert plain.read() == "the image\n\n"


@pytest.mark.parametrize(
    ("setting", "option", "problem"),
    [
        ("allow pid ns = no", "", "no pid and IPC namespaces"),
        pytest.param("", f"--bind={HOME}", "shows /gpfs/home", marks=pytest.mark.release),
    ],
)
def test_an_apptainer_that_does_not_confine_is_not_used(prefix, site, setting, option, problem):
    configuration, wrapper = f"{prefix}/etc/apptainer/apptainer.conf", "/gpfs/wrapped-apptainer"
    site.login.write(wrapper, f'#!/bin/sh\nshift 2; exec apptainer --silent exec {option} "$@"\n', 0o755)
    before = site.rig["cn1"].path(configuration).read_text()
    try:
        for name in NODES:
            site.rig[name].write(configuration, before.replace("allow pid ns = yes", setting))
        site.configure(CONTAINER_RUNTIME=wrapper, IDLE_TIMEOUT="1h")  # after which such a node is given back
        site.login.run("scancel", "--user=hpcuser")
        closed = f'CondorHooksConfinement == "none" && regexp("{problem}", CondorHooksProblem)'
        wait_for("two slots that say why", lambda: len(site.slots(closed)) == 2)
    finally:
        for name in NODES:
            site.rig[name].write(configuration, before)
        site.configure()
        site.renew_allocations()


def test_a_session_is_confined_like_its_job_with_and_without_an_image(confined):
    check_a_session_in_the_image(confined, f"{IMAGES}/folder", "the image")
    job = start(confined)
    assert ssh(job, f"cat {KEYS}; ls {RENDEZVOUS}/*/reports; cat ready").stdout == "ready\n"
    check_a_terminal(job)
