import json
import os
import subprocess
import sys

import pytest

from condor_hooks.testbed.bench import capacity, scale
from condor_hooks.testbed.pool import Pool
from condor_hooks.testbed.rig import Rig


@pytest.mark.parametrize(
    ("jobs", "options"),
    [
        (24, ["--only=node killed", "--only=link cut beyond the lease"]),
        pytest.param(108, [], marks=pytest.mark.release),
    ],
    ids=["two faults", "every fault"],
)
def test_a_short_chaos_run_loses_nothing(jobs, options):
    done = subprocess.run(
        [sys.executable, "-m", "condor_hooks", "bench", "chaos", f"--jobs={jobs}", "--rounds=1", "--json", *options],
        capture_output=True,
        text=True,
    )
    assert done.stdout, done.stderr
    listed = json.loads(done.stdout)["figures"]
    # The daemons still grow in the first half of so short a run.
    assert [figure for figure in listed if not figure["met"] and figure["unit"] != "x"] == [], done.stderr
    figures = {figure["name"]: figure["value"] for figure in listed}
    assert (figures["jobs"], figures["jobs lost"], figures["files and processes left"]) == (jobs, 0, 0)


def test_remote_operations_do_not_grow_with_running_jobs():
    with Rig(f"scale-{os.getpid()}").running() as rig:
        figures = {figure.name.partition(": ")[2]: figure.value for figure in scale.run(Pool(rig), [(20, 600)])}
    assert figures["remote operations"] > 0
    assert figures["those against no job at all"] < 2  # one operation a heartbeat for each job would triple them
    assert figures["nodes given up by mistake"] == 0


@pytest.mark.release
def test_a_full_bridge_keeps_its_jobs_through_a_crash_and_gives_them_back_with_its_nodes():
    with Rig(f"capacity-{os.getpid()}").running() as rig:
        figures = [*capacity.run(Pool(rig), 3, print, quiet_seconds=5)]
    assert [figure.name for figure in figures if not figure.met] == []
    processes = [figure.value for figure in figures if figure.name.endswith("processes on the bridge")]
    assert processes[1] - processes[0] >= 2 * 2 * capacity.JOBS_PER_NODE  # a starter and a hook for each job
