"""What follows from a survey, from slots' ads and from jobs' ads."""

import json
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_hooks.cli import main
from condor_hooks.common.errors import Error
from condor_hooks.common.tables import write_records
from condor_hooks.condor import config, knobs
from condor_hooks.condor.ads import parse_ads
from condor_hooks.gpu import chart, inventory, settings
from condor_hooks.protocol import cuda_runtimes, gpu_ads
from condor_hooks.protocol import gpu_slot as slot
from condor_hooks.protocol.gpus import Device, Findings, Survey
from condor_hooks.testbed.boot import DROP_INS

DROP_IN = (DROP_INS / "50-condor-hooks-gpu.conf").read_text()


@pytest.mark.parametrize(
    ("cuda", "driver", "capability", "newest"),
    [
        (10020, "440.33.01", 7000, "10.2"),
        (10010, "418.87", 7000, "10.1"),
        (11000, "450.51.06", 8000, "11.0"),
        (11000, "450.80.02", 8000, "11.8"),
        (11000, "", 8000, "11.0"),
        (11040, "", 8000, "11.8"),
        (11040, "470.82.01", 3000, "10.2"),
        (12020, "535.104.05", 3070, "11.8"),
        (12020, "470.82.01", 8000, "12.2"),
        (12000, "525.60.13", 9000, "12.9"),
        (12100, "579.1", 9000, "12.10"),
        (13000, "580.65.06", 7000, "12.9"),
        (13000, "580.65.06", 7050, "13.4"),
        (14010, "700.1", 12000, "14.1"),
    ],
)
def test_the_newest_runtime_follows_from_the_driver_and_the_device(cuda, driver, capability, newest):
    found = [
        *map(cuda_runtimes.text, cuda_runtimes.supported(Survey([], cuda, driver), Device("0", capability=capability)))
    ]
    assert found[-1] == newest and found[:3] == ["8.0", "9.0", "9.1"]


NUMBERS = st.one_of(st.integers(0, 20000), st.integers(0, 2**62))
IDS = st.one_of(st.text(), st.from_regex(r"\A(GPU-|MIG-)?[0-9aA/-]{1,3}\Z"))
FINDINGS = st.builds(Findings, st.dictionaries(st.text(), st.booleans()), NUMBERS, st.floats(0, 2**62), st.text())
DEVICES = st.builds(Device, IDS, st.text(), *[NUMBERS] * 4, st.booleans(), st.text(max_size=1), st.none() | FINDINGS)


@given(st.builds(Survey, st.lists(DEVICES, max_size=5), NUMBERS, st.text(), st.text()))
def test_a_forged_survey_sets_only_the_gpus_knobs_and_attributes(survey):
    text = slot.configuration(survey, "CMS", 1)
    ours = r"CUDA\w+|CMS_\w+|CondorHooks\w*GPU\w*|\w*MACHINE_RESOURCE_\w*GPUs|START|STARTD_ATTRS"
    assert len(config.parse(text)) == len(text.splitlines())
    assert all(re.match(rf"({ours}) = ", line) for line in text.splitlines())
    assert re.findall(r"\$\S*?\)", text) == ["$(STARTD_ATTRS)", "$(START)"]
    for ad in (gpu_ads.node(survey, "CMS"), gpu_ads.resource(survey)):
        assert {*parse_ads("\n".join(gpu_ads.lines(ad)))[0]} == {*ad}


def test_the_drop_in_has_each_knob_and_the_split_slots_policy():
    assert DROP_IN.endswith(knobs.reference(settings.Settings, settings.PREFIX))
    defaults = settings.load({})
    assert slot.ONLY_HEALTHY in DROP_IN
    assert slot.keeps_room(f"$(CONDOR_HOOKS_GPU_RESERVED_CPUS:{defaults.reserved_cpus})") in DROP_IN
    assert f"$(CONDOR_HOOKS_GPU_PERIOD:{defaults.period})" in DROP_IN and f"SCRIPT = {defaults.script}\n" in DROP_IN


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("PREFIX", "A B"), ("RUNTIME_PROBES", "12=/x"), ("RUNTIME_PROBES", "12.4=x"), ("BENCHMARK", "fast")),
        *(("NO", "1"), ("RESERVED_CPUS", '"2"'), ("PERIOD", '"60"')),
    ],
)
def test_a_wrong_knob_is_named(name, text):
    with pytest.raises(Error, match=f"CONDOR_HOOKS_GPU_{name} = '{text}': "):
        settings.load({settings.PREFIX + name: text})


def test_a_later_file_that_replaces_start_is_found_out():
    knobs = {"CONDOR_HOOKS_GPU_SCRIPT": "/s", "MACHINE_RESOURCE_INVENTORY_GPUS": "/s --devices"}
    knobs.update(STARTD_CRON_JOBLIST="X CONDOR_HOOKS_GPU", START=slot.ONLY_HEALTHY)
    settings.check(knobs)
    settings.check({"START": "true"})
    with pytest.raises(Error, match=r"^START = 'true' has replaced .* keep \$\(START\) in it$"):
        settings.check({**knobs, "START": "true"})


SIZED = "PartitionableSlot = true; GPUs = 2; " + "; ".join(
    f"{name} = {size}; TotalSlot{name} = {size}" for name, size in {"Cpus": 8, "Memory": 8192, "Disk": 800}.items()
)


@pytest.mark.parametrize(
    ("machine", "job", "starts"),
    [
        ("PartitionableSlot = true; Cpus = 8; GPUs = 2", "RequestCpus = 4", True),
        ("PartitionableSlot = true; Cpus = 8; GPUs = 2", "RequestCpus = 5; RequestGPUs = 0", False),
        ("PartitionableSlot = true; Cpus = 8; GPUs = 2", "RequestCpus = 8; RequestGPUs = 1", True),
        ("PartitionableSlot = true; Cpus = 8", "RequestCpus = 8", True),
        (SIZED, "RequestMemory = 4096; RequestDisk = 400", True),
        (SIZED, "RequestMemory = 4097; RequestDisk = 400", False),
        (SIZED, "RequestMemory = 4096; RequestDisk = 401", False),
        (SIZED, "RequestMemory = 8192; RequestDisk = 800; RequestGPUs = 1", True),
        (f"{SIZED}; GPUs = 0", "RequestMemory = 8192; RequestDisk = 800", True),
        ("Cpus = 8; GPUs = 0", "RequestCpus = 8", True),
        ("Cpus = 8; GPUs = 1", "RequestCpus = 1", False),
    ],
)
def test_cores_memory_and_disk_are_kept_for_idle_gpus(machine, job, starts):
    machine, job = parse(f"{machine}; Requirements = {slot.keeps_room(2)}", job)
    assert job.matches(machine) is starts


def parse(*texts):
    return parse_ads("\n\n".join(re.sub(r"; (?![^[]*\])", "\n", text) for text in texts))


def counted(*slots):
    return [tuple(row) for row in inventory.rows(parse(*(f'GLIDEIN_Site = "S"; {one}' for one in slots)))]


NESTED = 'GPUs_GPU_{0} = [ DeviceName = "T4"; Capability = 7.5; NvidiaDriver = "535.1" ]'
FREE = 'Machine = "a"; State = "Unclaimed"; AssignedGPUs = "GPU-1,GPU-2"; ' + "; ".join(map(NESTED.format, "12"))


def test_a_device_that_several_slots_show_counts_once():
    parent = FREE + "; PartitionableSlot = true; AvailableGPUs = { GPUs_GPU_1 }"
    child = 'Machine = "a"; State = "Claimed"; AssignedGPUs = "GPU-2"; AvailableGPUs = { GPUs_GPU_2 }'
    backfill = FREE + "; PartitionableSlot = true; AvailableGPUs = { GPUs_GPU_1, GPUs_GPU_2 }"
    assert counted(child, parent, backfill) == counted(parent) == [("S", "T4", "7.5", "535.1", 2, 1, 0)]
    assert counted(parent, backfill.replace('"a"', '"b"')) == [("S", "T4", "7.5", "535.1", 4, 3, 0)]


def test_slots_that_are_described_otherwise_count_too():
    flat = 'Machine = "a"; State = "Unclaimed"; AssignedGPUs = "CUDA0"; CUDADeviceName = "K80"; CUDACapability = 3.7'
    pilots = (f'{flat}; Name = "slot1@{name}@a"; VO_NVIDIA_DRIVER_VERSION = "470.8"' for name in ("one", "two"))
    assert counted(*pilots) == [("S", "K80", "3.7", "470.8", 2, 2, 0)]
    numbers = 'Name = "a"; State = "Unclaimed"; TotalSlotGPUs = 4; GPUs = 1', "DynamicSlot = true; TotalSlotGPUs = 3"
    assert counted(*numbers) == [("S", "unknown", "unknown", "unknown", 4, 1, 0)]


def test_a_chart_shows_each_row_whatever_its_text(tmp_path):
    chart.draw([inventory.Row("S", r"$\frac$ T4", "7.5", "535", 4, 1, 1)], str(tmp_path / "gpus.svg"))
    assert all(text in (tmp_path / "gpus.svg").read_text() for text in ("T4 (7.5, driver 535)", "4 GPUs, 1 free"))
    chart.draw([], str(tmp_path / "none.png"))
    with pytest.raises(Error, match="cannot write the chart"):
        chart.draw([], str(tmp_path / "gpus.doc"))


def test_a_name_stays_text_in_a_spreadsheet(capsys):
    write_records(["site", "model", "use"], [("=1+1", 'a,"b"\n', None)], "csv", sys.stdout)
    assert capsys.readouterr().out == '"site","model","use"\n"\'=1+1","a,""b""\\n",""\n'


@pytest.fixture
def used(tmp_path, capsys):
    def used(jobs, *options):
        """A job's name is its schedd and its number."""
        lines = [
            f'ClusterId = {name.partition("#")[2]}; GlobalJobId = "{name}.0#1"; JobStatus = 4; {text}; *** End'
            for name, text in jobs
        ]
        (tmp_path / "history").write_text("".join(f"{line}; " for line in lines).replace("; ", "\n"))
        assert main(["gpus", "usage", "--json", "--file", str(tmp_path), *options]) == 0
        return [tuple(row.values()) for row in json.loads(capsys.readouterr().out)]

    return used


def test_hours_and_use_are_summed_for_each_device(used):
    described = 'MachineAttrCondorHooksGPUModels0 = { "T4", "T4" }; MachineAttrCondorHooksGPUScores0 = { 10.0, 20.0 }'
    jobs = (
        f'Owner = "al"; RemoteWallClockTime = 3600; AssignedGPUs = "a,b"; GPUsAverageUsage = 1.0; {described}',
        'Owner = "al"; RemoteWallClockTime = 7200; RequestGPUs = 1; GPUsAverageUsage = 1.0; '
        'MachineAttrGPUs_DeviceName0 = "T4"',
        'Owner = "al"; RemoteWallClockTime = 3600; GPUsProvisioned = 1; MachineAttrGPUs_DeviceName0 = "T4"',
        'Owner = "bo"; RemoteWallClockTime = 1800; RequestGPUs = 2; GPUsAverageUsage = "high"; '
        "MachineAttrCondorHooksGPUModels0 = { 7, error }",
        'Owner = "cy"; RemoteWallClockTime = "long"; RequestGPUs = 1',
        'Owner = "di"; RemoteWallClockTime = 60; RequestGPUs = 1; GPUsProvisioned = 0',
    )
    found = used((f"ap#{number}", text) for number, text in enumerate(jobs))
    assert found == [("al", "T4", 3, 5, 0.75, 30, 3), ("bo", "unknown", 1, 1, None, None, 1)]


def test_a_job_that_is_in_several_histories_counts_once(used):
    hour = "RemoteWallClockTime = 3600; RequestGPUs = 1; CompletionDate = 1735689600"
    original = "ce#1", f'{hour}; Owner = "ce"; RoutedToJobId = "2.0"'
    copy = "batch#2", f'{hour}; Owner = "batch"; RoutedBy = "router"; RoutedFromJobId = "1.0"'
    sent = "peer#3", f'{hour}; Owner = "peer"; SubmitterGlobalJobId = "batch#2.0#1"'
    for jobs, user in (([original], "ce"), ([original, copy, copy], "batch"), ([sent, copy, original], "peer")):
        assert [row[:4] for row in used(jobs, "--since", "2024-12-30")] == [(user, "unknown", 1, 1)]
    assert used([copy], "--until", "2024-12-30") == used([copy], "--since", "2025-01-03") == []
