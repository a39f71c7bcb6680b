"""Stand-ins for PBS Professional and Cobalt, which no distribution packages.

They are written from those systems' manual pages and refuse any option that those lack. Behind them is the
testbed's Slurm, so that allocations run on real nodes, where they see none of Slurm's variables.
"""

import contextlib
import shutil
from pathlib import Path

from condor_hooks.testbed.boot import NODES

COMMANDS = {"pbs": ["qsub", "qstat", "qdel", "pbsdsh"], "cobalt": ["qsub", "qstat", "qdel", "aprun"]}
_FOLDER = "/gpfs/fakes"


@contextlib.contextmanager
def installed(pool, system):
    shutil.copytree(
        Path(__file__).parent,
        pool.login.path(_FOLDER),
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    pool.login.run("chmod", "-R", "a+rX", _FOLDER)
    paths = [(pool.rig[host], f"/usr/local/bin/{name}") for host in ("login", *NODES) for name in COMMANDS[system]]
    for host, path in paths:
        host.write(path, f'#!/bin/sh\nexec /usr/bin/python3 -B {_FOLDER}/{system}.py {Path(path).name} "$@"\n', 0o755)
    try:
        yield
    finally:
        for host, path in paths:
            host.path(path).unlink()
