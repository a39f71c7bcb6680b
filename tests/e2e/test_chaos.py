import json
import subprocess
import sys


def test_a_short_chaos_run_loses_nothing():
    done = subprocess.run(
        [sys.executable, "-m", "condor_hooks", "bench", "chaos", "--jobs=108", "--rounds=1", "--json"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    figures = {figure["name"]: figure["value"] for figure in json.loads(done.stdout)["figures"]}
    assert (figures["jobs"], figures["jobs lost"], figures["files and processes left"]) == (108, 0, 0)
