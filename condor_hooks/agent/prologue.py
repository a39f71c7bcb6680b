"""The site's prologue: what it starts from, and what its result means for a container."""

import contextlib
import functools
import logging
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from typing import Dict, Iterable, List, Mapping, Optional

from condor_hooks.agent import processes
from condor_hooks.agent.isolation.account import harmless_environment
from condor_hooks.agent.isolation.confinement import Command, Confinement
from condor_hooks.agent.isolation.view import is_within
from condor_hooks.common import environment

RUNTIMES = ("apptainer", "singularity")
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
# What says where the module system and its files are, but not which modules are loaded.
_MODULE_SYSTEM = re.compile(
    r"BASH_ENV$|BASH_FUNC_(module|ml|_module_raw)\W|MODULE(PATH|S?_|SHOME|RCFILE)|LMOD_(?!FAMILY_)"
)
_OF_LOADED_MODULES = re.compile(r"^_|^LOADEDMODULES$|PATH")
_HOST_PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PERL5LIB", "PYTHONHOME", "PYTHONPATH")
_SOURCED = re.compile(r"""(?:^|[\s;&|'"])(?:source|\.|(?:module|ml) +use(?: +-\S+)*) +["']?(/[^\s;&|'"]+)""")
_OF_BASH = ("_", "PWD", "OLDPWD", "SHLVL")
_PATIENCE = 60  # The bridge waits only so long for a first report.


def starting_variables() -> Dict[str, str]:
    """The account's variables and its module system.

    What SETUP has loaded is left out. A job gets only what its prologue changes, and loading a module a second time
    changes nothing.
    """
    return {**environment.unprepared(harmless_environment()), **module_system()}


def script(prologue: str) -> str:
    """The prologue, after lines that let it read what SETUP has set."""
    agent, start = harmless_environment(), starting_variables()
    names = [name for name in environment.changed(agent) if name in agent and name not in start]
    names = [name for name in names if not _OF_LOADED_MODULES.search(name)]
    return "".join('[ "${%s+set}" ] || %s=%s\n' % (name, name, shlex.quote(agent[name])) for name in names) + prologue


@functools.lru_cache(maxsize=1)
def module_system() -> Dict[str, str]:
    """`module` is a shell function, which only a login shell has unless that has exported it."""
    variables = dict(os.environ)
    if not any(name.startswith("BASH_FUNC_module") for name in variables):
        with contextlib.suppress(OSError, subprocess.SubprocessError), tempfile.TemporaryFile() as output:
            inherited = {**environment.unprepared(variables), **_of_module_system(variables)}
            argv = [*environment.BASH, "-c", environment.preparation("") + "exec /usr/bin/env -0"]
            subprocess.run(argv, env=inherited, stdin=subprocess.DEVNULL, stdout=output, timeout=_PATIENCE, check=True)
            output.seek(0)
            found = parse(output.read())
            paths = [*entries(variables.get("MODULEPATH", "")), *entries(found.get("MODULEPATH", ""))]
            variables = {**found, "MODULEPATH": ":".join(sorted({*paths}, key=paths.index))}
    return _of_module_system(variables)


def parse(printed: bytes) -> Dict[str, str]:
    """The output of `env -0`."""
    parts = (os.fsdecode(entry).partition("=") for entry in printed.split(b"\0") if entry)
    return {name: value for name, _, value in parts}


def entries(search_path: str) -> List[str]:
    return [entry for entry in search_path.split(":") if entry]


def additions(before: Mapping[str, str], after: Mapping[str, str]) -> Dict[str, str]:
    """The folders that the prologue has added to each of the SEARCH_PATHS."""
    added = {
        name: [path for path in entries(after.get(name, "")) if path not in entries(before.get(name, ""))]
        for name in SEARCH_PATHS
    }
    return {name: ":".join(filter(os.path.isabs, paths)) for name, paths in added.items() if paths}


def extended(variables: Mapping[str, str], added: Mapping[str, str]) -> Dict[str, str]:
    joined = {name: ":".join(filter(None, (added[name], variables.get(name)))) for name in added}
    return {**variables, **joined}


def runtime_among(added: Mapping[str, str]) -> Optional[str]:
    return next(filter(None, (shutil.which(name, path=added.get("PATH", "")) for name in RUNTIMES)), None)


def rehearse(prologue: str, confinement: Confinement, folder: str, patience: float) -> Dict[str, str]:
    """Run it without a job, in this empty folder, and return its `additions`. It may fail for want of the job."""
    before = {**starting_variables(), "_CONDOR_SCRATCH_DIR": folder, "TMPDIR": folder}
    lines = "exec 3>&1 >&2; trap '/usr/bin/env -0 >&3' EXIT\n" + script(prologue)
    with tempfile.TemporaryFile(dir=folder) as output, contextlib.closing(confinement):
        command = Command(["/bin/bash", "-c", lines], before, folder)
        pid = confinement.start(command, [subprocess.DEVNULL, output, subprocess.DEVNULL])
        if processes.wait(pid, patience) is None:
            logging.warning("the PROLOGUE has not ended within %g s", patience)
        output.seek(0)
        return additions(before, parse(output.read()))


def exports(before: Mapping[str, str], after: Mapping[str, str]) -> Dict[str, str]:
    """What the job gets: the variables that the prologue has changed.

    A module that the account's profile had loaded already changes only the job's own PATH. So the job also gets the
    search paths that lead into the same installations.
    """
    found = {name: value for name, value in after.items() if before.get(name) != value and name not in _OF_BASH}
    prefixes = {os.path.dirname(path) for path in entries(additions(before, after).get("PATH", ""))} - {"/", "/usr"}
    for name in (name for name in _HOST_PATHS if name not in found):
        if any(is_within(path, prefix) for path in entries(after.get(name, "")) for prefix in prefixes):
            found[name] = after[name]
    return found


def for_container(own: Mapping[str, str], variables: Mapping[str, str], bound: Iterable[str]) -> Dict[str, str]:
    """Without the node's folders that the prologue has named and that a container with these binds lacks.

    A module's PYTHONHOME would otherwise break the image's Python. `own` are the job's variables.
    """
    found, shown = dict(variables), ["/usr", "/lib", "/lib64", *bound]

    def is_lacking(path: str) -> bool:
        return os.path.exists(path) and not any(is_within(path, folder) for folder in shown)

    for name in (name for name in _HOST_PATHS if variables.get(name) != own.get(name)):
        wanted = entries(own.get(name, ""))
        kept = [path for path in entries(found.pop(name, "")) if path in wanted or not is_lacking(path)]
        found.update({name: ":".join(kept)} if kept else {})
    return found


def trusted_paths(*scripts: str) -> List[str]:
    """What later agents will run outside any confinement as they prepare their environment, as far as can be told."""
    searched = [path for name in (*SEARCH_PATHS, "MODULEPATH") for path in entries(os.environ.get(name, ""))]
    return [path for path in (*searched, *_SOURCED.findall("\n".join(scripts))) if os.path.exists(path)]


def _of_module_system(variables: Mapping[str, str]) -> Dict[str, str]:
    return {name: value for name, value in variables.items() if _MODULE_SYSTEM.match(name)}
