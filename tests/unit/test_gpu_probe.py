"""The probe, as a program, against the fake driver."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from condor_hooks.condor.ads import parse_ads, value
from condor_hooks.testbed import boot, gpus
from condor_hooks.testbed.gpus import A100, A100_SLICE, K80, T4, V100

SLICES = A100_SLICE.numbered(2)
SLICED = [T4, replace(A100, slices=SLICES)]


def build(folder):
    subprocess.run(gpus.compiler(str(folder)), check=True)
    shutil.copy(*(folder / name for name in gpus.LIBRARIES))
    return folder


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def run(driver, tmp_path):
    """On a host without HTCondor, whose knobs are in the environment."""

    def run(cards, *argv, state=None, env=None, **knobs):
        (driver / "state").write_text(gpus.state(cards, **(state or {})))
        environment = {
            "PATH": str(tmp_path),
            "PYTHONPATH": str(boot.PACKAGE.parent),
            "LD_LIBRARY_PATH": str(driver),
            "_CONDOR_LOCK": str(tmp_path),
            **{f"_CONDOR_CONDOR_HOOKS_GPU_{name}": str(text) for name, text in knobs.items()},
            **(env or {}),
        }
        done = subprocess.run([sys.executable, *argv], env=environment, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


@pytest.fixture
def probe(run):
    def probe(cards, *options, **more):
        (ad,) = parse_ads(run(cards, "-m", "condor_hooks", "gpus", "probe", *options, **more))
        return {name: value(ad, name) for name in ad}

    return probe


def devices(ad):
    return {found["Id"]: dict(found) for name, found in ad.items() if name != "DetectedGPUs"}


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return folder / name


def test_equal_devices_have_all_the_flat_attributes(probe):
    ad = probe(T4.numbered(2), state={"cuda": 11070, "driver": "515.48.07"}, PREFIX="VO_")
    assert {name: ad[name] for name in ad if not name.startswith("CondorHooks")} == {
        "VO_CUDA_SUPPORTED_RUNTIMES": "8.0,9.0,9.1,9.2,10.0,10.1,10.2,11.0,11.1,11.2,11.3,11.4,11.5,11.6,11.7,11.8",
        "VO_NVIDIA_DRIVER_VERSION": "515.48.07",
        "CUDACapability": 7.5,
        "CUDADeviceName": "Tesla T4",
        "CUDAGlobalMemoryMB": 14910,
        "CUDADriverVersion": 11.7,
        "CUDAMaxSupportedVersion": 11070,
        "CUDAComputeUnits": 40,
        "CUDACoresPerCU": 64,
        "CUDAClockMhz": 1410.0,
        "CUDAECCEnabled": True,
    }


def test_slices_have_their_own_memory_and_what_is_unknown_is_omitted(probe):
    found = devices(probe([T4, replace(A100, slices=(SLICES[0], replace(SLICES[1], fault="secretive")))], "--devices"))
    assert {name: (one["Capability"], one.get("GlobalMemoryMb")) for name, one in found.items()} == {
        T4.id: (7.5, 14910),
        SLICES[0].id: (8.0, 4864),
        SLICES[1].id: (8.0, None),
    }


@pytest.mark.parametrize(
    ("cards", "given", "expected"),
    [
        ([V100, T4, K80], "2,1", [K80, T4]),
        ([V100, T4, K80], T4.id[:12], [T4]),
        ([V100, T4, K80], "", []),
        (SLICED, f"{SLICES[1].id},{SLICES[0].id}", SLICES),
        (SLICED, "0", [T4]),
    ],
)
def test_only_the_devices_of_the_allocation_count(probe, cards, given, expected):
    ad = probe(cards, env={"CUDA_VISIBLE_DEVICES": given})
    assert ad["CondorHooksHealthyGPUs"] == ",".join(gpu.id for gpu in expected)


def test_without_nvml_cuda_alone_describes_the_devices(probe):
    ad = probe(SLICED, state={"driver": "-"})
    assert (ad["CondorHooksHealthyGPUs"], ad["CUDAGlobalMemoryMB"]) == (SLICES[0].id, 4864)
    assert ad["CMS_CUDA_SUPPORTED_RUNTIMES"].endswith("12.9")


@pytest.mark.parametrize(
    ("cards", "behaviour", "reason"),
    [
        ([], "works", "the driver finds no GPU"),
        ([T4], "hangs", "the NVIDIA driver gave no answer in 1 s"),
        ([T4], "crashes", "the NVIDIA driver crashed with signal 11"),
        ([T4], "mismatched", "cuInit failed: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)"),
        ([replace(T4, fault="failing")], "works", f"{T4.id}: cuDeviceTotalMem failed: CUDA_ERROR_UNKNOWN (999)"),
        ([replace(T4, fault="prohibited")], "works", f"{T4.id}: its compute mode is Prohibited"),
        ([replace(T4, fault="lost")], "works", f"{T4.id}: it has fallen off the bus"),
        ([replace(T4, fault="rows")], "works", f"{T4.id}: it has failed to remap a faulty row of memory"),
    ],
)
def test_with_no_usable_gpu_there_is_only_the_reason(probe, cards, behaviour, reason):
    ad = probe(cards, state={"behaviour": behaviour}, TIMEOUT=1 if behaviour == "hangs" else 60)
    assert (ad["CondorHooksGPUProblem"], ad["CondorHooksHealthyGPUs"]) == (reason, "")
    assert all(name.startswith("CondorHooks") for name in ad)


def test_a_library_that_cannot_be_loaded_is_no_driver(probe, tmp_path):
    (tmp_path / gpus.LIBRARIES[0]).write_text("broken")
    broken = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert probe([T4], env=broken)["CondorHooksGPUProblem"].startswith("no NVIDIA driver: ")
    assert probe([T4], "--devices", env=broken) == {"DetectedGPUs": 0}


def test_a_gpu_that_has_lost_a_runtime_of_its_ad_takes_no_jobs_until_the_startds_restart(probe):
    older, newer = {"cuda": 11040, "driver": "470.82.01"}, {"cuda": 13000, "driver": "580.65.06"}
    probe([T4], "--startd", "--devices")
    assert probe([T4], "--startd", state=newer)["CondorHooksHealthyGPUs"] == T4.id
    ad = probe([T4], "--startd", f"--offline={T4.id}", state=older)
    assert "no longer runs CUDA 12.9" in ad["CondorHooksGPUProblem"] and not ad["CondorHooksHealthyGPUs"]
    probe([T4], "--startd", "--devices", state=older)
    assert probe([T4], "--startd", state=older)["CondorHooksHealthyGPUs"] == T4.id


def test_a_gpu_that_the_startd_began_without_is_not_promised_until_its_restart(probe):
    assert probe([T4], "--startd", "--devices", state={"behaviour": "mismatched"}) == {"DetectedGPUs": 0}
    for ad in (probe([T4], "--startd", f"--offline={T4.id}"), probe([T4])):
        assert ad["CondorHooksGPUProblem"].endswith("needs condor_restart -startd") and "CUDACapability" not in ad
    probe([T4], "--startd", "--devices")
    assert probe([T4])["CondorHooksHealthyGPUs"] == T4.id


def test_a_wrong_knob_is_published_and_costs_no_gpu(probe):
    ad = probe([T4], TIMEOUT="soon", PREFX="VO")
    assert "CONDOR_HOOKS_GPU_TIMEOUT = 'soon': expected a time" in ad["CondorHooksGPUProblem"]
    assert "did you mean CONDOR_HOOKS_GPU_PREFIX" in ad["CondorHooksGPUProblem"] and ad["CUDACapability"] == 7.5


def test_a_script_that_cannot_start_the_command_still_replaces_the_last_output(tmp_path):
    done = subprocess.run(
        boot.PACKAGE / "share/startd_cron/gpu_probe", env={"PATH": str(tmp_path)}, capture_output=True
    )
    assert done.returncode and done.stdout.startswith(b'CondorHooksGPUProblem = "the GPU script failed')


def test_probe_programs_override_the_table_and_run_once_for_each_driver(probe, tmp_path):
    works, fails = program(tmp_path, "works", f"echo >>{tmp_path}/runs"), program(tmp_path, "fails", "kill -SEGV $$")

    def runtimes(**state):
        ad = probe([T4], "--startd", state=state, RUNTIME_PROBES=f"13.0={works}, 12.9={fails}")
        return ad["CMS_CUDA_SUPPORTED_RUNTIMES"][-14:], (tmp_path / "runs").read_text().count("\n")

    assert [runtimes(), runtimes(), runtimes(driver="535.200")] == [("12.6,12.8,13.0", runs) for runs in (1, 1, 2)]


def test_a_forward_compatible_library_adds_its_runtimes_where_it_starts(probe, tmp_path):
    def runtimes(behaviour):
        (tmp_path / "state").write_text(gpus.state([T4], cuda=12040, behaviour=behaviour))
        ad = probe([T4], state={"cuda": 11040, "driver": "470.82.01"}, COMPAT_DIRS=tmp_path)
        return ad["CMS_CUDA_SUPPORTED_RUNTIMES"][-4:], "MISMATCH" in ad["CondorHooksGPUProblem"]

    build(tmp_path)
    assert (runtimes("works"), runtimes("mismatched")) == (("12.4", False), ("11.8", True))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo fast", "is not a number above 0"),
        ("echo nan", "is not a number above 0"),
        ("echo 5; exit 3", "exited with 3"),
        ("/bin/sleep 600 & echo $! >$0.pid; wait", "gave no answer in"),
    ],
)
def test_a_benchmark_that_fails_costs_only_the_score(probe, tmp_path, script, reason):
    ad = probe([T4], BENCHMARK=program(tmp_path, "score", script), TRIAL_TIMEOUT=1 if "sleep" in script else 60)
    assert reason in ad["CondorHooksGPUProblem"] and "CondorHooksGPUScore" not in ad
    assert ad["CondorHooksHealthyGPUs"] == T4.id
    for left in tmp_path.glob("*.pid"):
        command = Path(f"/proc/{left.read_text().strip()}/cmdline")
        assert not command.exists() or not command.read_bytes()


def test_the_matrix_benchmark_scores_each_device_that_multiplies_rightly(probe):
    slow, wrong = replace(K80, compute_units=4), replace(T4, fault="miscounting")
    found = devices(probe([A100, slow, wrong], "--devices", BENCHMARK="matmul"))
    most = 2 * 4096**3 / 1e9  # since a launch takes the slow one a second
    assert 0 < found[slow.id]["BenchmarkScore"] <= most < found[A100.id]["BenchmarkScore"]
    assert "BenchmarkScore" not in found[T4.id]


WATCH = """
import sys
from condor_hooks.agent.gpus import child, meter, probe
from condor_hooks.testbed.host import wait_for

state, lock, first, second = sys.argv[1:]
watch = probe.GpuMonitor(None, 0, lock, timeout=3)
gauge = meter.UsageMeter([device.id for device in watch.survey.devices])
marks = gauge.read([first]), gauge.read([first, second])
wait_for("a sample", lambda: gauge.average_since(marks[1]))
print(*map(gauge.average_since, marks), gauge.average_since(gauge.read(["GPU-other"])))
child.end(gauge.pid)

text = open(state).read()
open(state, "w").write(text.replace("works", "hangs"))
polls = []
wait_for("the timeout", lambda: polls.append(watch.poll()) or "no answer" in watch.survey.problem, every=0.01)
print(len(polls) > 2, [(one.name, bool(one.problem)) for one in watch.survey.devices])
open(state, "w").write(text)
print(wait_for("the recovery", lambda: not watch.poll().devices[0].problem))
"""


def test_a_node_follows_its_gpus_health_and_use_without_waiting(run, driver, tmp_path):
    cards = [replace(T4, busy=25), replace(V100, busy=100)]
    assert run(cards, "-c", WATCH, str(driver / "state"), str(tmp_path / "lock"), T4.id, V100.id).splitlines() == [
        "0.25 1.25 None",
        f"True {[(T4.name, True), (V100.name, True)]}",
        "True",
    ]


class TestWhatARealH100Gave:
    @staticmethod
    def recorded(name):
        (ad,) = parse_ads((Path(__file__).parent / "h100" / name).read_text())
        return {name: value(ad, name) for name in ad}

    def test_the_fake_driver_leads_to_the_same_attributes(self, probe):
        card = gpus.Gpu("NVIDIA H100 80GB HBM3", "9.0", 81079, 132)
        ours, real = probe([card], state={"cuda": 13000, "driver": "580.178.04"}), self.recorded("probe.txt")
        names = [name for name in real if name.startswith(("CMS", "CUDA")) and name != "CUDAClockMhz"]
        assert len(names) == 10 and [ours[name] for name in names] == [real[name] for name in names]

    def test_the_probe_agreed_with_condor_gpu_discovery_and_nvidia_smi(self):
        (device,) = devices(self.recorded("probe-devices.txt")).values()
        theirs = dict(self.recorded("discovery.txt")["Common"])
        assert {name: device.get(name) for name in theirs} == {**theirs, "DevicePciBusId": None}
        row = (Path(__file__).parent / "h100/nvidia-smi.csv").read_text().splitlines()[1].split(", ")
        total, reserved, clock = (int(row[column].split()[0]) for column in (3, 4, 6))
        names = "Id", "DeviceName", "Capability", "GlobalMemoryMb", "NvidiaDriver", "ClockMhz"
        assert [device[name] for name in names] == [*row[:2], float(row[2]), total - reserved, row[5], clock]
