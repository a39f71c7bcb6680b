"""The package as an administrator gets it: a wheel that pip builds from a git URL, in a virtual environment."""

import shutil
import subprocess
import sys
from pathlib import Path

TOP = Path(__file__).parents[2]
# The testbed has no network, so the dependencies are Debian's.
PIP_INSTALL = "/opt/condor-hooks/bin/python -m pip install --quiet --no-index --no-deps"


def of_commit(commit, folder, repository=TOP):
    """Returns the folder that holds the wheel."""
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={folder / 'dist'}"]
    subprocess.run([*pip, f"git+{repository.as_uri()}@{commit}"], check=True)
    return folder / "dist"


def of_working_tree(folder):
    repository = folder / "condor-hooks"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "test-logs")
    shutil.copytree(TOP, repository, symlinks=True, ignore=ignored)
    for words in ("init -q -b main", "add .", "-c user.name=test -c user.email=test@testbed.test commit -q -m all"):
        subprocess.run(["git", *words.split()], cwd=repository, check=True)
    return of_commit("main", folder, repository)


def install(host, wheels):
    """Install the wheel in this folder of the host, in place of the testbed's own copy of the package."""
    host.shell(
        "rm -rf /usr/local/{bin/condor-hooks,libexec/condor-hooks,lib/python3*/*/condor_hooks}\n"
        "python3 -m venv --system-site-packages --without-pip /opt/condor-hooks\n"
        f"{PIP_INSTALL} {wheels}/*.whl\n"
        "ln -s /opt/condor-hooks/bin/condor-hooks /usr/local/bin/"
    )


def join_pool(host, bridge):
    """Configure HTCondor on a host that has none running."""
    host.shell("install -d -o condor -g condor /run/condor /run/lock/condor; rm -f /etc/condor/passwords.d/*")
    host.write("/etc/condor/config.d/10-pool.conf", host.path("/opt/testbed/pool.conf").read_text())
    host.write("/etc/condor/tokens.d/pool", bridge.path("/etc/condor/tokens.d/pool").read_text(), 0o600)
