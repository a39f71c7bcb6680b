"""A split slot has its node's GPUs, behind a fake driver, and never the bridge's."""

import json
from dataclasses import replace

import pytest
from gated import Gated
from tunnelled import refuses

from condor_hooks.testbed import gpus
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE

TELL = "echo $CUDA_VISIBLE_DEVICES >gpu"
CMS = 'request_gpus = 1\n+RequiresGPU = {}\n+CUDACapability = "{}"\n+CUDARuntime = "11.2"\n+GPUMemoryMB = 8000'


@pytest.fixture
def bridge_gpu(pool):
    gpus.install(pool.bridge, gpus.state([gpus.A100]))
    yield
    gpus.remove(pool.bridge)


@pytest.fixture
def transform(pool):
    with gpus.transform(pool.ap):
        yield


@pytest.mark.both_series(release=True)
def test_jobs_bring_a_node_and_get_its_devices_while_those_are_healthy(empty, two_gpus, bridge_gpu, transform):
    t4, v100 = two_gpus
    node = empty.rig["cn2"]
    gpus.install(node, gpus.state([t4, replace(v100, busy=50)]))
    empty.configure(NODE_GPUS=2, MAX_ALLOCATIONS=1, HEARTBEAT_INTERVAL="1s", GPU_BENCHMARK="matmul")
    optional = empty.submit(TELL, CMS.format(0, "7.5"))
    assert not json.loads(empty.bridge.run("condor-hooks", "preview", "--json"))[0]["decisions"]
    assert not empty.allocations()
    large = Gated(empty, CMS.format(1, "6.0,7.0"), then=TELL, first=None)
    (slot,) = empty.settle(1)
    assert (slot["TotalGPUs"], slot["CUDACapability"], slot["CUDAGlobalMemoryMB"]) == (2, 7.0, t4.memory_mb)
    assert slot["CMS_NVIDIA_DRIVER_VERSION"] == "535.104.05" and ",11.8," in slot["CMS_CUDA_SUPPORTED_RUNTIMES"]
    assert slot["CondorHooksGPUScore"] > 0 and "CUDADeviceName" not in slot

    large.running(), optional.wait()
    assert optional.read("gpu") == f"{t4.id}\n"
    greedy = empty.submit("true", "request_cpus = 7")
    plain = Gated(empty, then=TELL, first=None)
    plain.running()
    wait_for("the GPU's use", lambda: large.job.queued()[0].get("GPUsAverageUsage"))

    gpus.install(node, gpus.state([replace(t4, fault="ecc"), replace(v100, busy=50)]))
    wait_for("the problem to show", lambda: t4.id in empty.slots()[0]["CondorHooksGPUProblem"])
    small = Gated(empty, "request_gpus = 1\nrequire_gpus = GlobalMemoryMb < 20000", then=TELL, first=None)
    assert refuses(empty, small.job) and not greedy.count(EXECUTE)
    gpus.install(node, gpus.state([t4, replace(v100, busy=50)]))
    small.running()
    for job in (large, plain, small):
        job.finish()
    assert [job.job.read("gpu") for job in (large, plain, small)] == [f"{v100.id}\n", "10000\n", f"{t4.id}\n"]
    assert large.job.history()[0]["GPUsAverageUsage"] == 0.5
    assert "GPUsAverageUsage" not in plain.job.history()[0]

    usage = 'condor_history -long "$@" | condor-hooks gpus usage --json --file -'
    (row,) = json.loads(empty.ap.shell(usage, large.job.id, plain.job.id))
    hours = large.job.history()[0]["RemoteWallClockTime"] / 3600
    score = slot["GPUs_" + v100.id.replace("-", "_")]["BenchmarkScore"]
    assert (row["user"], row["model"], row["jobs"], row["average_use"]) == ("alice", v100.name, 1, 0.5)
    assert (row["gpu_hours"], row["weighted_hours"]) == pytest.approx((hours, hours * score))


def test_a_node_without_a_driver_has_no_gpus_and_says_why(empty, bridge_gpu):
    empty.configure(NODE_GPUS=2, POLICY="fixed", ALLOCATIONS=1)
    (slot,) = empty.settle(1)
    assert not slot.get("TotalGPUs") and "libcuda.so.1" in slot["CondorHooksGPUProblem"]
    empty.submit("true").wait()
