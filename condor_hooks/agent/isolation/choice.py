"""Finds out how this node can confine jobs, by trying each way."""

import subprocess
import tempfile
from typing import Iterable, Tuple, Type

from condor_hooks.agent import processes
from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.isolation.apptainer import Apptainer
from condor_hooks.agent.isolation.confinement import Command, Confinement, Room, Unconfined
from condor_hooks.agent.isolation.landlock import Landlock
from condor_hooks.agent.isolation.namespaces import Namespaces
from condor_hooks.agent.isolation.visibility import ViewBuilder
from condor_hooks.common.files import remove_tree

MECHANISMS = (Namespaces, Apptainer)  # The best is first.
OF_A_POD = (Namespaces, Landlock)  # Nothing set-uid works there.
_TRIAL_TIME = 120


def choose(
    scratch: str, private: Iterable[str], container_runtime: str, mechanisms: Iterable[Type[Confinement]] = MECHANISMS
) -> Tuple[Type[Confinement], str]:
    """The first mechanism that works, or else Unconfined and why none does. The caller must adopt orphans."""
    problems, view = [], ViewBuilder(private).view()
    for mechanism in mechanisms:
        folder = tempfile.mkdtemp(dir=scratch)
        try:
            _try(mechanism(Room(view, folder, 1, container_runtime)), folder)
        except (NodeError, OSError, ImportError) as error:
            problems.append(str(error))
        else:
            return mechanism, ""
        finally:
            remove_tree(folder)
    return Unconfined, ". ".join(problems)


def _try(confinement: Confinement, hidden: str) -> None:
    script = 'test ! -e "$0"' if confinement.HAS_MOUNTS else '! touch "$0/new"'
    try:
        command = Command(["/bin/sh", "-c", script, hidden], {}, "/")
        status = processes.wait(confinement.start(command, [subprocess.DEVNULL] * 3), _TRIAL_TIME)
    finally:
        confinement.close()
    if status != 0:
        raise NodeError("A trial job failed under %s, with the wait status %s" % (confinement.NAME, status))
