"""A node that allows no user namespaces, and has a real set-uid Apptainer."""

import contextlib
from pathlib import Path

import apps

from condor_hooks.testbed.boot import FILES
from condor_hooks.testbed.host import wait_for

HERE = Path(__file__).parent


def restart_slurmd(node, *prefix):
    (pid,) = node.programs("^slurmd ")
    node.kill("TERM", [pid])
    wait_for("slurmd to end", lambda: not node.pids("^slurmd "))
    node.run(*prefix, "slurmd", "-N", node.name)


@contextlib.contextmanager
def setuid_apptainer(node, python="/usr/bin/python3"):
    """Yields that Apptainer's folder, which lies only in the node's own filesystem. New allocations use it."""
    prefix = node.shell((HERE / "setuid-apptainer.sh").read_text(), str(apps.install("apptainer").parent)).strip()
    with contextlib.ExitStack() as undo:
        undo.callback(node.shell, f"rm -r {prefix} /usr/local/bin/{{apptainer,squashfuse_ll,unsquashfs}}")
        restart_slurmd(node, python, "-c", (FILES / "forbid_user_namespaces.py").read_text())
        undo.callback(restart_slurmd, node)
        yield prefix
