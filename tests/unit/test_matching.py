import subprocess
import sys
from pathlib import Path

import pytest
from samples import site

from condor_hooks.condor.ads import parse_ads
from condor_hooks.condor.pool import Pool
from condor_hooks.protocol.messages import Resources
from condor_hooks.provision.matching import ModelSlot, count
from condor_hooks.provision.queues import DemandQuery, ScheddQueues
from condor_hooks.provision.records import Allocation, SlotSample
from condor_hooks.provision.slot import setup
from condor_hooks.services.attributes import of_services

JOB = {
    "JobCount": "7",
    "DESIRED_Sites": '"T1_X, MN"',
    "RequestCpus": "8",
    "RequestMemory": "1000",
    "Requirements": 'TARGET.Arch == "X86_64" && TARGET.Disk >= 100 && TARGET.HasFileTransfer',
}
REAL = 'Arch = "X86_64"\nHasFileTransfer = true\nOpSysMajorVer = 9\nTotalSlotCpus = 24\nCpus = 0\nMachine = "cn1"'


def model(sample="", services=None, **knobs):
    (node_type,) = site(**knobs).types.values()
    return ModelSlot("MN", node_type, node_type.site_name, sample, 1e9, services or {})


def counted(slot, **attributes):
    ads = parse_ads("".join(f"{name} = {value}\n" for name, value in {**JOB, **attributes}.items()))
    return [(shape.size, shape.run_time, number) for shape, number in count((ad, [slot], False) for ad in ads).items()]


def test_a_job_that_matches_counts_with_what_a_startd_would_give_it():
    assert counted(model()) == [(Resources(8, 1024), 0, 7)]
    assert counted(model(), RequestCpus="TARGET.Cpus", MaxWallTimeMins=90) == [(Resources(48, 1024), 5400, 7)]


@pytest.mark.parametrize(("requirements", "counts"), [("1", True), ("0.5", True), ("0", False), ("undefined", False)])
def test_requirements_that_are_a_number_count_as_htcondor_counts_them(requirements, counts):
    assert bool(counted(model(REAL), Requirements=requirements)) == counts


@pytest.mark.parametrize("memory", ["1000", "999.5", "(1000)", "125 * RequestCpus", "MemoryUsage ?: 1000"])
def test_a_request_counts_the_same_however_it_is_written(memory):
    assert counted(model(), RequestMemory=memory) == [(Resources(8, 1024), 0, 7)]


@pytest.mark.parametrize(
    "attributes",
    [
        {"DESIRED_Sites": '"T1_X"'},
        {"Requirements": 'TARGET.Arch == "ppc64le" && TARGET.OpSysMajorVer == 9'},
        {"Requirements": 'TARGET.HasMatlab && (TARGET.Arch == "ppc64le" || MY.Anywhere)'},
        {"Requirements": 'TARGET.Machine == "cn1"'},
        {"Requirements": '"yes"'},
        {"RequestCpus": "49"},
        {"RequestMemory": "96001"},
        {"RequestGPUs": "1"},
        {"MaxRuntime": "86300"},
        {"MaxRuntime": 'substr("é", 0, 1)'},
        {"MaxWallTimeMins": '"ten"'},
    ],
)
def test_a_job_that_no_slot_would_run_does_not_count(attributes):
    assert counted(model(), **attributes) == []


def test_the_sites_own_start_and_attributes_take_part():
    slot = model(START='TARGET.Owner == "zoë" && Price < TARGET.Bid', SLOT_ATTRS="Price = 3\nHasMatlab = true")
    owner = '"zoë"'.encode().decode("latin-1")
    assert counted(slot, Owner=owner, Bid=4, Requirements="TARGET.HasMatlab")
    assert not counted(slot, Owner=owner, Bid=3)
    assert {"Owner", "Bid", "MaxWallTimeMins"} <= slot.job_attributes and "Price" not in slot.job_attributes


def test_what_only_a_real_slot_can_tell_is_worth_one_job_until_one_has_told():
    def number(sample, version):
        return [found[2] for found in counted(model(sample), Requirements=f"TARGET.OpSysMajorVer == {version}")]

    assert (number("", 8), number(REAL, 8), number(REAL, 9)) == ([1], [], [7])


@pytest.mark.parametrize(
    ("requirements", "attribute"),
    [
        ('stringListIMember("scp", TARGET.HasFileTransferPluginMethods)', 'HasFileTransferPluginMethods = "file,scp"'),
        ("TARGET.HasMatlab", "HasMatlab = true"),
        ("HasMatlab =?= true", "HasMatlab = true"),
        ("!isUndefined(TARGET.Site) && TARGET.Cpus > 1", "Site = 1"),
        ('TARGET.Arch == "ppc64le" || TARGET.Emulates isnt undefined', "Emulates = 1"),
        ("(TARGET.Licences ?: 0) > 0", "Licences = 1"),
        ("ifThenElse(TARGET.Fast =?= true, true, false)", "Fast = true"),
        ("MY.Indirect", "HasMatlab = true"),
        ("member(true, {MY.Indirect})", "HasMatlab = true"),
    ],
)
def test_any_clause_on_an_attribute_that_no_slot_has_shown_yet_is_worth_one_job(requirements, attribute):
    def number(sample):
        job = {"Requirements": requirements, "Indirect": "TARGET.HasMatlab =?= true"}
        return [found[2] for found in counted(model(sample), **job)]

    assert (number(""), number(REAL), number(f"{REAL}\n{attribute}")) == ([1], [], [7])


@pytest.mark.parametrize("clause", ["OpSysMajorVer =?= TARGET.Wants", "MY.Level == TARGET.Wants", "Own == Wants"])
def test_so_is_such_a_clause_of_the_sites_start(clause, tmp_path):
    (tmp_path / "own").write_text("Own = 9\nSTARTD_ATTRS = $(STARTD_ATTRS) Own")

    def number(sample, **job):
        slot = model(sample, START=f"TARGET.Wants > 0 && {clause}", STARTD_CONFIG=tmp_path / "own")
        return [found[2] for found in counted(slot, **job)]

    real = f"{REAL}\nLevel = 9\nOwn = 9"
    assert (number("", Wants=8), number(""), number(real, Wants=8), number(real, Wants=9)) == ([1], [], [], [7])


def test_a_start_that_asks_for_what_the_job_lacks_is_not_worth_a_job():
    assert not counted(model(START="WantSupercomputer =?= true"))


def test_an_expression_of_any_size_is_judged():
    deep = " && ".join(["((((TARGET.HasMatlab))))"] * 100)
    assert counted(model(), Requirements=deep) == [(Resources(8, 1024), 0, 1)]
    assert not counted(model(), Requirements="A", A="MY.B && false", B="MY.A")


class OneSlotPool(Pool):
    """Its schedd has jobs that need containers, which the slots of the allocation bbbbbbbb alone offer."""

    def _read(self, tool, *arguments):
        if tool == "condor_status":
            return f"{REAL}\nHasSingularity = {'bbbbbbbb' in arguments[-1]}"
        return "".join(f"{name} = {value}\n" for name, value in {**JOB, "Requirements": "HasSingularity"}.items())


def test_a_slot_from_before_a_change_of_the_knobs_rules_out_no_job():
    samples, before, after = {}, site().types, site(PROLOGUE="module load apptainer").types

    def jobs(types, **running):
        queues = ScheddQueues("MN", types, DemandQuery(OneSlotPool(""), ["ap"], "true", 0, 1), False, dict)
        queues.slot_samples = samples
        blank = Allocation("DEFAULT", "MN", False, 1, 48, 86400, 7200, 0.0)
        held = {name: blank._replace(setup=setup(knobs["DEFAULT"])) for name, knobs in running.items()}
        return sum(queues.look(1000, set(), held).jobs.values())

    assert (jobs(before), jobs(before, aaaaaaaa=before), jobs(site(IDLE_TIMEOUT=5).types)) == (1, 0, 0)
    assert (jobs(after), jobs(after, aaaaaaaa=before), jobs(after, aaaaaaaa=before, bbbbbbbb=after)) == (1, 1, 7)


def test_a_slot_that_version_0_1_0_has_stored_is_still_the_model():
    queues = ScheddQueues("MN", site().types, DemandQuery(OneSlotPool(""), ["ap"], "true", 0, 1), False, dict)
    knobs = "ef6a5822cb61237f7ad2e3380972f3f2751bb45415bb14e8c7a13741c6a06e13"  # as that version hashed these
    queues.slot_samples["DEFAULT"] = SlotSample(knobs, 0.0, "TotalSlotCpus = 7")
    assert queues.slots()["DEFAULT"].cpus == 7


def test_a_real_slot_gives_its_size_but_not_its_name_or_its_use():
    assert counted(model(REAL), RequestCpus=24, Requirements='TARGET.Cpus >= 24 && TARGET.Machine != "cn1"')
    assert not counted(model(REAL), RequestCpus=48)


def test_a_real_slots_gpus_are_all_free():
    busy = REAL + "\nTotalSlotGPUs = 1\nGPUs = 0\nGPUs_GPU_1 = [ Capability = 8.0 ]\nAvailableGPUs = { }"
    wanted = "countMatches(MY.RequireGPUs, TARGET.AvailableGPUs) >= 1"
    assert counted(model(busy), RequestGPUs=1, RequireGPUs="Capability > 7", Requirements=wanted)


def test_the_first_match_of_a_process_knows_htcondors_functions():
    script = "import test_matching as t; assert t.counted(t.model())"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)


@pytest.mark.parametrize(("requires", "jobs"), [(1, 7), ("undefined", 7), ("true", 7), (0, 0), ("false", 0)])
def test_a_job_that_can_do_without_a_gpu_is_no_reason_to_get_one(requires, jobs):
    slot = model(NODE_GPUS=4)
    assert sum(found[2] for found in counted(slot, RequestGPUs=1, RequiresGPU=requires)) == jobs
    assert counted(slot, RequestGPUs=0, RequiresGPU=requires) and "RequiresGPU" in slot.job_attributes


def test_a_job_that_is_particular_about_its_gpu_is_worth_one_job_until_a_slot_has_told():
    def number(sample, more="true"):
        wanted = f"{more} && countMatches(MY.RequireGPUs, TARGET.AvailableGPUs) >= RequestGPUs"
        job = {"RequestGPUs": 1, "RequireGPUs": "Capability > 7", "Requirements": wanted}
        return [found[2] for found in counted(model(sample, NODE_GPUS=1), **job)]

    old = REAL + "\nGPUs_GPU_1 = [ Capability = 6.0 ]"
    assert (number(""), number("", 'TARGET.Arch == "ppc64le"'), number(old)) == ([1], [], [])


def test_a_job_that_needs_the_cores_that_are_kept_for_gpus_does_not_count():
    assert [bool(counted(model(NODE_GPUS=4), RequestCpus=cpus)) for cpus in (44, 45)] == [True, False]
    assert [bool(counted(model(NODE_GPUS=4), RequestMemory=memory)) for memory in (87900, 88100)] == [True, False]


@pytest.mark.parametrize(
    ("job", "knobs", "types"),
    [
        ({}, {}, {"CPU"}),
        ({"Requirements": "TARGET.OpSysMajorVer == 9"}, {}, {"CPU"}),
        ({"RequestGPUs": 1}, {}, {"GPU"}),
        ({"Requirements": 'TARGET.CondorHooksNodeType == "GPU"'}, {}, {"GPU"}),
        ({}, {"TYPE_CPU_MAX_ALLOCATIONS": 0}, {"CPU", "GPU"}),
        ({}, {"GPU_RESERVED_CPUS": 0}, {"CPU", "GPU"}),
    ],
)
def test_a_job_without_gpus_brings_a_gpu_node_only_if_no_other_would_do(job, knobs, types):
    node_types = site(NODE_TYPES="GPU, CPU", TYPE_GPU_NODE_GPUS=4, **knobs).types.values()
    models = [ModelSlot("MN", node_type, "MN", "", 1e9, {}) for node_type in node_types]
    (ad,) = parse_ads("".join(f"{name} = {value}\n" for name, value in {**JOB, **job}.items()))
    shapes = count([(ad, models, False)])
    assert {kind.node_type for shape in shapes for kind in shape.kinds} == types


@pytest.mark.parametrize("sample", ["", REAL + '\nCondorHooksServices = "frontier,el9"'])
def test_a_job_counts_only_while_the_services_that_it_needs_would_work(sample):
    slot = model(sample, of_services({"frontier": "", "el9": "its first copy is being made"}, ["frontier", "el9"]))
    assert "WantServices" in slot.job_attributes
    assert counted(slot, WantServices='"Frontier"') and counted(slot, WantServices='""')
    assert not counted(slot) and not counted(slot, WantServices='"licence"')
    assert counted(model(sample, of_services({}, [])))


def test_start_sees_a_replicas_present_age_before_there_is_a_node():
    def slot(age):
        return model("", {**of_services({}, []), "CVMFS_a_AGE": age}, START="CVMFS_a_AGE < 100")

    assert counted(slot("99")) and not counted(slot("100"))


def test_the_version_of_a_slot_that_is_yet_to_come_matters_only_to_a_job_that_needs_a_new_one():
    new = 'versionGE(split(TARGET.CondorVersion)[1], "25.12.0")'
    assert counted(model(), Requirements=f"{new} || TARGET.Disk >= 100") == [(Resources(8, 1024), 0, 7)]
    assert counted(model(), Requirements=new) == [(Resources(8, 1024), 0, 1)]
