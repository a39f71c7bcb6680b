"""How long the startd's GPU script takes beyond the driver's own start-up."""

from __future__ import annotations

import json
from collections.abc import Iterator

from condor_hooks.common.errors import Error
from condor_hooks.testbed import boot, gpus
from condor_hooks.testbed.bench import Figure
from condor_hooks.testbed.pool import Pool

_DROP_IN = "50-condor-hooks-gpu.conf"


def run(pool: Pool) -> Iterator[Figure]:
    """On a host with eight fake GPUs, as the startd runs it."""
    host = pool.rig["conditions"]
    gpus.install(host, gpus.state(gpus.A100.numbered(8)))
    gpus.install_script(host)
    host.write(f"/etc/condor/config.d/{_DROP_IN}", (boot.DROP_INS / _DROP_IN).read_text())
    host.shell("install -d -o condor -g condor /run/lock/condor")
    host.run(gpus.SCRIPT, "--startd", "--devices", user="condor")
    if 'CondorHooksGPUProblem = ""' not in host.run(gpus.SCRIPT, "--startd", user="condor"):
        raise Error("the GPU script does not find the fake driver's devices")
    python = ["python3", "-c", "import ctypes"]
    driver = ["python3", "-c", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"]
    variable = host.run("condor_config_val", "STARTD_CRON_CONDOR_HOOKS_GPU_ENV").strip().strip('"').replace("'", "")
    commands = json.dumps([python, driver, [gpus.SCRIPT, "--startd"]])
    bare, started, script = json.loads(
        host.run("env", variable, "python3", "/opt/testbed/stopwatch.py", commands, user="condor")
    )
    yield Figure("Python's own start-up", bare, "ms")
    yield Figure("GPU script, beyond the driver's start-up", script - max(started - bare, 0), "ms", at_most=100)
