"""GPUs through a real startd, schedd and negotiator. Only the driver is fake."""

import contextlib
import csv
import json
from dataclasses import replace

import pytest
from levers import extra_file

from condor_hooks.common.errors import Error
from condor_hooks.protocol import gpu_slot as slot
from condor_hooks.protocol.gpus import Device, Survey
from condor_hooks.testbed import boot, gpus
from condor_hooks.testbed.gpus import A100, A100_SLICE, B200, T4, V100
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, SPLIT

pytestmark = pytest.mark.both_series

SITE = "T2_DEMO_GPU"
SLICES = A100_SLICE.numbered(2)
CARDS = [V100, T4, replace(A100, slices=SLICES), B200]
ALL = {gpu.id for gpu in (V100, T4, *SLICES, B200)}
SCORE = "#!/bin/sh\necho warming up\ncase $CUDA_VISIBLE_DEVICES in MIG-*) echo 500 ;; *) echo 3600 ;; esac\n"
# Its runtime fails on the T4, whatever the table says.
PROBE = f"#!/bin/sh\n[ $CUDA_VISIBLE_DEVICES != {T4.id} ]\n"
KNOBS = """CONDOR_HOOKS_GPU_PERIOD = 1
CONDOR_HOOKS_GPU_BENCHMARK = /opt/score
CONDOR_HOOKS_GPU_RUNTIME_PROBES = 11.7=/opt/probe
"""
SHOW = 'echo "$CUDA_VISIBLE_DEVICES,$NVIDIA_VISIBLE_DEVICES"'
WAIT = "exec sleep 600"


@contextlib.contextmanager
def startd(pool, host, site, knobs):
    """Make an execute host of one that is none."""
    host.shell("install -d -o condor -g condor /run/condor /run/lock/condor; cp -a /etc/condor /etc/condor.before")
    host.shell("rm -f /etc/condor/passwords.d/*; cp /opt/testbed/pool.conf /etc/condor/config.d/10-pool.conf")
    host.write("/etc/condor/tokens.d/pool", pool.bridge.path("/etc/condor/tokens.d/pool").read_text(), 0o600)
    own = f'DAEMON_LIST = MASTER, STARTD\nNUM_CPUS = 8\nMEMORY = 16000\nGLIDEIN_CMSSite = "{site}"\n'
    own += "STARTD_ATTRS = GLIDEIN_CMSSite\nSTART = TARGET.DESIRED_Sites =?= GLIDEIN_CMSSite\nMOUNT_UNDER_SCRATCH =\n"
    own += "UID_DOMAIN = worker.testbed.test\nCLAIM_WORKLIFE = 0\n"
    host.write("/etc/condor/config.d/20-own.conf", own)
    host.write("/etc/condor/config.d/50-gpus.conf", knobs)
    try:
        host.run("condor_master")
        yield
    finally:
        pool.ap.attempt("condor_rm", "-all")
        host.kill("QUIT", host.pids("^condor_master"))
        wait_for("HTCondor to end", lambda: not host.pids("^condor_"))
        host.shell("rm -r /etc/condor; mv /etc/condor.before /etc/condor")
        wait_for("its slots to go", lambda: not slots(pool, site))


def slots(pool, site=SITE, constraint="true"):
    return pool.slots(f'GLIDEIN_CMSSite == "{site}" && ({constraint})')


def machine(pool, constraint="true", site=SITE):
    """The partitionable slot's ad, once it meets the constraint."""
    return wait_for(constraint, lambda: slots(pool, site, f"PartitionableSlot && {constraint}"))[0]


@pytest.fixture(scope="module")
def host(pool):
    host = pool.rig["conditions"]
    gpus.install(host, gpus.state(CARDS))
    gpus.install_script(host)
    host.write("/opt/score", SCORE, 0o755)
    host.write("/opt/probe", PROBE, 0o755)
    knobs = (boot.DROP_INS / "50-condor-hooks-gpu.conf").read_text() + KNOBS
    with gpus.transform(pool.ap), startd(pool, host, SITE, knobs):
        yield host
    gpus.remove(host)


@pytest.fixture
def free(pool, host):
    """All five GPUs are healthy and free."""
    machine(pool, 'GPUs == 5 && Cpus == 8 && CondorHooksGPUProblem == ""')
    yield pool
    gpus.install(host, gpus.state(CARDS))
    pool.ap.attempt("condor_rm", "-all")


def submit(pool, commands, script=SHOW, site=SITE, **more):
    return pool.submit(
        script, f"request_gpus = 1\nrequest_memory = 128\nrequest_disk = 1M\n{commands}", site=site, **more
    )


def given(job, name="out"):
    return {*job.read(name).strip().split(",")}


def let_the_negotiator_pass(pool, site=SITE, commands="request_gpus = 0"):
    """It offers a user's jobs in the order of their priority."""
    job = submit(pool, f"priority = -1\n{commands}", site=site)
    job.wait()
    return job


def report(pool, *arguments):
    return json.loads(pool.ap.run("condor-hooks", "gpus", *arguments, "--json"))


def test_the_slot_promises_what_every_device_meets(free):
    ad = machine(free, "CondorHooksGPUScore > 0")
    runtimes = ad["CMS_CUDA_SUPPORTED_RUNTIMES"].split(",")
    assert {"10.1", "11.6", "12.2", "12.9"} <= {*runtimes} and not {"11.7", "13.0"} & {*runtimes}
    assert ad["CMS_NVIDIA_DRIVER_VERSION"] == "535.104.05" and ad["CondorHooksGPUScore"] == 500
    assert (ad["CUDACapability"], ad["CUDAGlobalMemoryMB"], ad["CUDAMaxSupportedVersion"]) == (7.0, 4864, 12020)
    assert "CUDADeviceName" not in ad and {*ad["AssignedGPUs"].split(",")} == ALL


def test_the_command_prints_what_the_script_prints(free, host):
    printed = host.run("/usr/local/libexec/condor-hooks/gpu_probe", user="daemon")
    assert printed == host.run("condor-hooks", "gpus", "probe") and "CondorHooksGPUScore = 500.0\n" in printed


MIG = {part.id for part in SLICES}
WISHES = {
    'require_gpus = regexp("T\\d$", DeviceName)': {T4.id},
    "requirements = TARGET.CUDACapability >= 7.0 && TARGET.CUDAECCEnabled": ALL,
    '+CUDACapability = "6.0,7.0"\n+CUDARuntime = "11.2"\n+GPUMemoryMB = 8000': {V100.id},
    '+CUDACapability = "9000"\n+CUDARuntime = "12.10, 12.9.1"': {B200.id},
    '+CUDACapability = "7050"\n+CUDARuntime = "11.7"\n+GPUMemoryMB = 5000': {B200.id},
    "+CUDACapability = 8.0\nrequest_gpus = 2": MIG,
    "+DESIRED_GPUMinimumCapability = 7.5\n+DESIRED_GPUMaximumCapability = 8.6\n+DESIRED_GPUMemoryMB = 8000": {T4.id},
    'gpus_minimum_runtime = 12.4\ngpus_minimum_memory = 40000\nrequire_gpus = regexp("B\\d+", DeviceName)': {B200.id},
    '+RequiresGPU = 0\n+CUDACapability = "7.0"': {V100.id},
    '+RequiresGPU = 1\nrequest_gpus = undefined\n+CUDACapability = "8.0"': MIG,
    "+RequiresGPU = 1\nrequest_gpus = undefined": ALL,
    '+CUDARuntime = "12.10"': None,
    "gpus_minimum_runtime = 12.10": None,
    '+DESIRED_GPURuntime = "13.0"': None,
    '+CUDACapability = "7.5"\n+CUDARuntime = "11.7"': None,
    '+CUDACapability = "8.0"\n+GPUMemoryMB = 8000': None,
    '+CUDACapability = "8000"\nrequest_gpus = 4': None,
}


def test_each_form_of_job_gets_a_device_that_it_can_use_or_none(free):
    jobs = {wish: submit(free, wish) for wish in WISHES}
    factory = submit(free, 'max_materialize = 2\n+CUDACapability = "$CHOICE(Process, 7.5, 10.0)"', jobs=2)
    for wish in filter(WISHES.get, WISHES):
        jobs[wish].wait()
        assert given(jobs[wish]) <= WISHES[wish] and len(given(jobs[wish])) == 1 + ("gpus = 2" in wish), wish
    factory.wait(times=2)
    assert [given(factory, f"out.{number}") for number in (0, 1)] == [{T4.id}, {B200.id}]
    assert [ad["RequireGPUs"].count("CondorHooksGPUMaxCapability") for ad in factory.history(2)] == [1, 1]
    machine(free, "GPUs == 5")
    assert given(let_the_negotiator_pass(free)) == {"none"}
    assert [wish for wish, job in jobs.items() if not job.count(EXECUTE)] == [
        wish for wish in WISHES if not WISHES[wish]
    ]


@pytest.mark.parametrize(
    ("wish", "reason"),
    [
        ('+CUDACapability = "Volta"', "CUDACapability must be a list"),
        ('+CUDARuntime = "11.2) || (true"', "CUDARuntime must be a version"),
        ('+GPUMemoryMB = "plenty"', "GPUMemoryMB and DESIRED_GPUMemoryMB must be numbers"),
        ('+GPUMemoryMB = 1\nrequire_gpus = DeviceName != "$(DOLLAR)(LOG)"', "would take for a macro"),
        ('+RequiresGPU = 1\nrequest_gpus = undefined\nrequirements = Name != "$(DOLLAR)(LOG)"', "take for a macro"),
    ],
)
def test_a_wish_that_makes_no_sense_is_refused_at_submission(pool, host, wish, reason):
    with pytest.raises(Error, match=reason):
        submit(pool, wish)


NO_DEVICE = '+CUDACapability = "6.0"'
EDITS = [
    (NO_DEVICE, ("CUDACapability", '"7.5"'), {T4.id}),
    ('+CUDACapability = "7.0"\nhold = true', ("CUDACapability", '"10.0"'), {B200.id}),
    ("+GPUMemoryMB = 999999", ("GPUMemoryMB", "100000"), {B200.id}),
    (NO_DEVICE, ("CUDACapability", "undefined", "DESIRED_GPUMaximumCapability", "7.2"), {V100.id}),
    ('gpus_minimum_runtime = 13.0\n+CUDACapability = "7.0"', ("GPUsMinRuntime", "11020"), {V100.id}),
    ("hold = true", ("CUDARuntime", '"11.2"'), ALL),
    ("hold = true", ("RequireGPUs", "Capability == 7.5"), {T4.id}),
    ('request_gpus = 0\n+CUDACapability = "7.5"\nhold = true', ("RequestGPUs", "1"), {T4.id}),
    ("request_gpus = undefined\n+RequiresGPU = 0\nhold = true", ("RequiresGPU", "1"), ALL),
    ("request_gpus = undefined\n+RequiresGPU = 1\nhold = true", ("RequiresGPU", "0"), {"none"}),
    ("hold = true", ("GPUMemoryMB", "999999"), None),
    ('+CUDARuntime = "11.2"\nhold = true', ("CUDARuntime", '"13.0"'), None),
    ('+CUDARuntime = "11.2"\nhold = true', ("CUDARuntime", '"newest"'), None),
    (NO_DEVICE, ("RequireGPUs", "Capability > 0"), None),
]


def test_an_edit_of_a_wish_takes_effect(free):
    jobs = [submit(free, commands) for commands, _, _ in EDITS]
    let_the_negotiator_pass(free)
    for job, (commands, edit, _) in zip(jobs, EDITS):
        job.command("condor_qedit", *edit)
        if "hold" in commands:
            job.command("condor_release")
    for job, (_, edit, devices) in zip(jobs, EDITS):
        if devices:
            job.wait()
            assert given(job) <= devices, edit
    machine(free, "GPUs == 5")
    let_the_negotiator_pass(free)
    assert [bool(job.count(EXECUTE)) for job in jobs] == [bool(devices) for _, _, devices in EDITS]


def test_jobs_without_gpus_leave_memory_for_the_idle_ones(free):
    greedy = submit(free, "request_gpus = 0\nrequest_memory = 15000", WAIT)
    plain = submit(free, "request_gpus = 0\nrequest_memory = 4000", WAIT, jobs=3)
    plain.wait(EXECUTE)
    submit(free, "priority = -1\nrequest_gpus = 5\nrequest_memory = 10000", WAIT).wait(EXECUTE)
    assert (greedy.count(EXECUTE), plain.count(EXECUTE)) == (0, 1)


def test_jobs_without_gpus_leave_a_core_for_each_idle_one_and_each_gpu_is_counted_once(free):
    plain = submit(free, "request_gpus = 0", WAIT, jobs=6)
    plain.wait(EXECUTE, times=3)
    two = submit(free, 'priority = -1\nrequest_gpus = 2\nrequest_cpus = 2\n+CUDACapability = "7.0,8.0"', WAIT)
    two.wait(EXECUTE)
    machine(free, "Cpus == 3 && GPUs == 3")
    assert plain.count(EXECUTE) == 3

    wait_for("the job's own slot", lambda: slots(free, constraint="DynamicSlot && GPUs == 2"))
    rows = [row for row in report(free, "inventory") if row["site"] == SITE]
    assert {(row["model"], row["capability"], row["driver"]): (row["total"], row["free"]) for row in rows} == {
        (V100.name, "7.0", "535.104.05"): (1, 0),
        (T4.name, "7.5", "535.104.05"): (1, 1),
        (A100_SLICE.name, "8.0", "535.104.05"): (2, 1),
        (B200.name, "10.0", "535.104.05"): (1, 1),
    }
    table = csv.DictReader(free.ap.run("condor-hooks", "gpus", "inventory", "--csv").splitlines())
    assert sum(int(row["total"]) for row in table if row["site"] == SITE) == 5


def test_the_history_gives_gpu_hours_by_model_weighted_by_the_score(free):
    job = submit(free, 'request_gpus = 3\n+CUDACapability = "7.0,8.0"', "sleep 2", user="bob")
    job.wait()
    seconds = job.history()[0]["RemoteWallClockTime"]
    rows = {row["model"]: row for row in report(free, "usage", "--since", "1h") if row["user"] == "bob"}
    assert {model: (row["jobs"], row["gpu_hours"], row["weighted_hours"]) for model, row in rows.items()} == {
        V100.name: pytest.approx((1, seconds / 3600, seconds)),
        A100_SLICE.name: pytest.approx((1, 2 * seconds / 3600, 1000 * seconds / 3600)),
    }
    assert report(free, "usage", "--pool", "ap") == report(free, "usage")
    assert report(free, "usage", "--since", "2200-01-01") == []


def test_a_gpu_that_turns_unhealthy_stops_matching_until_it_recovers(free, host):
    gpus.install(host, gpus.state([replace(V100, fault="ecc"), *CARDS[2:]]))
    ad = machine(free, "GPUs == 3 && CUDACapability == 8.0")
    assert {*ad["OfflineGPUs"].split(",")} == {V100.id, T4.id}
    assert f"{V100.id}: it has had 2 uncorrectable" in ad["CondorHooksGPUProblem"]
    assert f"{T4.id}: the driver no longer lists it" in ad["CondorHooksGPUProblem"]
    assert sum(row["offline"] for row in report(free, "inventory") if row["site"] == SITE) == 2
    picky, rest = submit(free, '+CUDACapability = "7.0"'), submit(free, "priority = -1\nrequest_gpus = 3")
    rest.wait()
    assert given(rest) == ALL - {V100.id, T4.id} and not picky.count(EXECUTE)
    gpus.install(host, gpus.state(CARDS))
    picky.wait()
    assert given(picky) == {V100.id}


@pytest.mark.both_series(release=True)
def test_a_driver_that_hangs_withdraws_all_but_leaves_running_jobs_and_the_cores(free, host):
    running = submit(free, "", WAIT)
    running.wait(EXECUTE)
    # On a busy machine, a driver that works can miss this timeout too. The script reads it anew at each run.
    with extra_file(host, "/etc/condor/config.d/90-hasty.conf", "CONDOR_HOOKS_GPU_TIMEOUT = 3s\n", 0o644):
        gpus.install(host, gpus.state(CARDS, behaviour="hangs"))
        ad = machine(free, 'GPUs == 0 && CondorHooksGPUProblem == "the NVIDIA driver gave no answer in 3 s"')
        assert not [name for name in ad if name.startswith(("CUDA", "CMS_"))]
        waiting = submit(free, "")
        let_the_negotiator_pass(free, commands="request_gpus = 0\nrequest_cpus = 7")
        assert not waiting.count(EXECUTE) and running.queued()[0]["JobStatus"] == 2
        gpus.install(host, gpus.state(CARDS))
    waiting.wait()


@pytest.mark.both_series(release=True)
def test_a_startd_that_will_not_be_told_hands_out_no_gpu_while_one_is_unhealthy(free, host):
    host.write("/etc/condor/config.d/90-unsettable.conf", "STARTD.SETTABLE_ATTRS_ADMINISTRATOR = NOTHING\n")
    try:
        host.kill("HUP", host.pids("^condor_startd"))
        gpus.install(host, gpus.state([replace(V100, fault="rows"), *CARDS[1:]]))
        machine(free, 'regexp("faulty row.*cannot be told", CondorHooksGPUProblem) && GPUs == 5')
        waiting = submit(free, "")
        let_the_negotiator_pass(free)
        assert not waiting.count(EXECUTE)
    finally:
        host.path("/etc/condor/config.d/90-unsettable.conf").unlink()
        host.kill("HUP", host.pids("^condor_startd"))


def test_a_startd_with_no_driver_takes_its_gpus_from_a_survey(pool, host):
    """As that of a split slot does."""
    odd = 'it\'s "$(LOG)"\n%s \\'
    devices = [Device(T4.id, odd, 7050, 15000), Device("1", "Tesla K80", 3070, 11000)]
    survey, site, elsewhere = Survey(devices, 11040, "470.82.01"), "T2_DEMO_FAR", pool.rig["storage"]
    with startd(pool, elsewhere, site, slot.configuration(survey, "VO", 1)):
        ad = machine(pool, "GPUs == 2", site)
        assert (ad["CUDACapability"], ad["VO_NVIDIA_DRIVER_VERSION"]) == (3.7, "470.82.01")
        assert ad["GPUs_" + T4.id.replace("-", "_")]["DeviceName"] == "it's ??(LOG)???s ?"
        job = submit(pool, "require_gpus = Capability > 7", site=site)
        job.wait()
        assert job.history()[0]["AssignedGPUs"] == T4.id

        sick = survey._replace(devices=[devices[0]._replace(problem="it is hot"), devices[1]])
        elsewhere.write("/etc/condor/config.d/50-gpus.conf", slot.configuration(sick, "VO", 1))
        elsewhere.kill("HUP", elsewhere.pids("^condor_startd"))
        assert machine(pool, f'OfflineGPUs == "{T4.id}"', site)["CUDADeviceName"] == "Tesla K80"
        job = submit(pool, "", site=site)
        job.wait()
        assert job.history()[0]["AssignedGPUs"] == "CUDA1"


def test_a_job_that_only_says_it_requires_a_gpu_keeps_off_a_startd_that_knows_of_none(free):
    job = free.submit("true", "+RequiresGPU = 1")
    let_the_negotiator_pass(free, SPLIT)
    assert not job.count(EXECUTE)


def test_only_jobs_that_require_a_gpu_make_the_provisioner_ask_for_gpu_nodes(free):
    """The bridge remembers the slots of other tests' node types, so this one has a name of its own."""
    knobs = {"NODE_TYPES": "DEFAULT, NEW", "MAX_ALLOCATIONS": 9, "TYPE_NEW_NODE_GPUS": 2, "TYPE_NEW_POLICY": "demand"}
    text = "".join(f"CONDOR_HOOKS_SITE_DEMO_{name} = {value}\n" for name, value in knobs.items())
    name = "/etc/condor/config.d/99-preview.conf"
    free.bridge.write(name, text + "CONDOR_HOOKS_SITE_DEMO_TYPE_NEW_ALLOCATIONS = 0\n")

    def asked():
        (plan,) = json.loads(free.bridge.run("condor-hooks", "preview", "--json"))
        return [(decision["action"], decision["node_type"]) for decision in plan["decisions"]]

    try:
        submit(free, "+RequiresGPU = 0", site=SPLIT, jobs=5)
        assert asked() == []
        submit(free, '+RequiresGPU = 1\n+CUDACapability = "7050"', site=SPLIT, jobs=5)
        assert asked() == [("submit", "NEW")]  # to find out what its GPUs are
        submit(free, "+RequiresGPU = 1", site=SPLIT, jobs=5)
        assert asked() == [("submit", "NEW")] * 3
    finally:
        free.bridge.path(name).unlink()
