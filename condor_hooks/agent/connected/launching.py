"""Starts one of the agent's programs where HTCondor is: after the site's prologue, and inside any STARTD_IMAGE."""

import os
import subprocess
import zipfile
from typing import Dict, Sequence

from condor_hooks.agent import processes, prologue
from condor_hooks.agent.context import NodeContext, bundled, install_program
from condor_hooks.common.environment import unprepared
from condor_hooks.common.files import write_atomically
from condor_hooks.common.text import native
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import StartdSettings

SCRIPT = "startd.sh"
_BATCH_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "COBALT_JOBID")
# A site's modules may set these. They could show a private path under a name that nothing hides.
_MOUNTING_VARIABLES = [
    family + name for family in ("APPTAINER_", "SINGULARITY_") for name in ("BIND", "BINDPATH", "MOUNT", "HOME")
]


def batch_id() -> str:
    return next(filter(None, map(os.environ.get, _BATCH_IDS)), "")


def install(context: NodeContext) -> None:
    """A zip would be compiled anew for each job, and a STARTD_IMAGE may not show it."""
    library = os.path.join(context.scratch, "lib")
    if not os.path.exists(library):
        install_program("connected/" + SCRIPT, context.bin, SCRIPT)
        with zipfile.ZipFile(context.shared(os.path.join(context.node.allocation, layout.AGENT))) as bundle:
            bundle.extractall(library)
        write_atomically(os.path.join(library, "__main__.py"), [bundled("connected/programs.py")])


def environment(settings: StartdSettings) -> Dict[str, str]:
    """That before the prologue."""
    variables = dict(os.environ)
    if settings.prologue:
        searched = {name: variables[name] for name in prologue.SEARCH_PATHS if name in variables}
        variables = {**unprepared(variables), **prologue.module_system(), **searched}
    return {name: value for name, value in variables.items() if "CONDOR_" not in name.upper()}


def start(
    context: NodeContext, settings: StartdSettings, program: str, folders: Sequence[str] = ()
) -> "subprocess.Popen[bytes]":
    """The program needs these `folders`, beside the agent's own."""
    argv = ["/bin/sh", os.path.join(context.bin, SCRIPT), program, context.scratch, native(settings.condor_dir)]
    if settings.image:
        paths = (context.scratch, *folders, *map(native, settings.binds))
        binds = [word for path in paths for word in ("--bind", path)]
        argv = [context.container_runtime or "apptainer", "exec", *binds, native(settings.image), *argv]
        argv = ["env", *("--unset=" + name for name in _MOUNTING_VARIABLES), *argv]  # After the prologue.
    if settings.prologue:
        argv = ["bash", "-ec", prologue.script(native(settings.prologue)) + '\nexec "$@"', "prologue", *argv]
    variables = environment(settings)
    return subprocess.Popen(argv, env=variables, stdin=subprocess.DEVNULL, preexec_fn=processes.quit_with_parent)
