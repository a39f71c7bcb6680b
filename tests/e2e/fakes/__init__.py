"""Stand-ins for PBS and Cobalt, which no distribution packages.

Their options, output, refusals and exit statuses follow the source of OpenPBS 14 to 23 and of Cobalt 1.4. Behind them
is the testbed's Slurm, so that allocations run on real nodes, where they see none of Slurm's variables.
"""

import contextlib
import json
import shutil
from pathlib import Path

from condor_hooks.testbed.boot import NODES

COMMANDS = {
    "pbs": ["qsub", "qstat", "qdel", "pbsdsh", "pbsnodes", "pbs_rstat"],
    "cobalt": ["qsub", "qstat", "qdel", "aprun"],
}
_FOLDER = "/gpfs/fakes"


def configure(pool, **settings):
    """Replace the settings that `backstage.SETTINGS` lists."""
    pool.login.write(f"{_FOLDER}/settings.new", json.dumps(settings))
    pool.login.path(f"{_FOLDER}/settings.new").replace(pool.login.path(f"{_FOLDER}/settings.json"))


@contextlib.contextmanager
def installed(pool, system):
    shutil.copytree(
        Path(__file__).parent,
        pool.login.path(_FOLDER),
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    pool.login.run("chmod", "-R", "a+rX", _FOLDER)
    configure(pool)
    paths = [(pool.rig[host], f"/usr/local/bin/{name}") for host in ("login", *NODES) for name in COMMANDS[system]]
    for host, path in paths:
        script = f'#!/bin/sh\nexec /usr/bin/python3 -BS {_FOLDER}/{system}.py {Path(path).name} "$@"\n'
        host.write(path, script, 0o755)
    try:
        yield
    finally:
        for host, path in paths:
            host.path(path).unlink()
