"""The demo as the user nobody. Only this test's own mounts give that user any ids."""

import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import condor_hooks
from condor_hooks.testbed.rig import DEFAULT_SERIES
from condor_hooks.testbed.root import ensure_root, ensure_tools

AS_NOBODY = """mount --bind "$0/ids" /etc/subuid; mount --bind "$0/ids" /etc/subgid; cd "$0"
exec setpriv --reuid=nobody --regid=nogroup --clear-groups \
    env -i HOME="$0" PATH=/usr/bin:/bin "$@"
"""
BINDINGS = ("classad2", "htcondor2", "htcondor.libs")
IDS = "nobody:300000:65536\n"


@pytest.fixture
def home():
    ensure_tools(print)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        # The user may be unable to read our own Python's folders. The demo needs only HTCondor's bindings from there.
        bindings = map(importlib.metadata.distribution("htcondor").locate_file, BINDINGS)
        for package in (Path(condor_hooks.__file__).parent, *bindings):
            shutil.copytree(package, Path(folder, package.name), ignore=shutil.ignore_patterns("__pycache__"))
        subprocess.run(["chown", "-R", "nobody:nogroup", folder], check=True)
        yield Path(folder)


def as_nobody(home, ids, *command, stdin=None):
    (home / "ids").write_text(ids)
    argv = ["unshare", "--mount", "sh", "-ec", AS_NOBODY, home, *command]
    return subprocess.run(argv, stdin=stdin, capture_output=True, text=True, timeout=900)


def demo(home, ids):
    python = shutil.which("python3", path="/usr/bin") or sys.executable
    return as_nobody(home, ids, python, "-m", "condor_hooks", "demo")


def copy_root(home):
    """Give the user the machine's Debian root under the user's own ids, which is much quicker than a bootstrap."""
    root = ensure_root(DEFAULT_SERIES, print)
    pack = ["tar", "--create", "--numeric-owner", f"--exclude={root.name}/dev/*", "-C", root.parent, root.name]
    unpack = "mkdir -p .cache/condor-hooks/roots; tar --extract --numeric-owner -C .cache/condor-hooks/roots"
    with subprocess.Popen(pack, stdout=subprocess.PIPE) as tar:
        done = as_nobody(home, IDS, "unshare", "--map-root-user", "--map-auto", "sh", "-ec", unpack, stdin=tar.stdout)
    assert (tar.returncode, done.returncode) == (0, 0), done.stderr


@pytest.mark.parametrize("cache", ["filled", pytest.param("empty", marks=pytest.mark.release)])
def test_the_demo_runs_without_root(home, cache):
    if cache == "filled":
        copy_root(home)
    done = demo(home, IDS)
    assert done.returncode == 0, done.stderr
    assert "T3_DEMO_HPC" in done.stdout and "slot1_1@cn" in done.stdout
    assert not list((home / ".cache/condor-hooks/rigs").iterdir())


def test_a_user_without_ids_is_told_what_is_needed(home):
    done = demo(home, "")
    assert done.returncode == 1 and "/etc/subuid and /etc/subgid must give you" in done.stderr
