"""Tries on the login host what the knobs name for the nodes: their files, programs and scripts.

A node may have what a login host lacks. So a failure here is only a warning where that is likely, or where a node has
passed its self-test with these knobs.
"""

from __future__ import annotations

import posixpath
import re
import shutil
import subprocess
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

from condor_hooks.check import DOUBTFUL, FAILED, GOOD, Finding
from condor_hooks.common.text import bytes_of, text_of
from condor_hooks.config.settings import Site, site_prefix
from condor_hooks.provision.settings import NodeType
from condor_hooks.ssh.link import Link, LocalShell, Shell
from condor_hooks.ssh.site_shell import SiteShell

_ANY, _FOLDER, _PROGRAM, _FILE = "something", "a folder", "a program", "a file"
_TRY_PROLOGUE = (resources.files(__package__) / "try_prologue.sh").read_text()
_LISTED = re.compile(r"([-dbcps])([-rwxsStT]{9})\S?\s+\d+ ")
_OWN_TO_A_HOST = r"/(s?bin|cvmfs|dev|etc|lib\w*|local\w*|lscratch|nvme|opt|raid|run|scratch|ssd|sys|tmp|usr|var)\b"
_OWN_MOUNTS = ("/", "/dev/shm", "/run", "/tmp", "/var", "/var/tmp")
# A prologue with any of these needs a job or a node, or could do harm on a login host, where nothing confines it.
_FOR_NODES_ALONE = re.compile(
    r"\$\{?(SLURM|PBS|COBALT|CUDA|_CONDOR_(?!SCRATCH)|CONDOR_HOOKS|FRONTIER|HOSTNAME|PWD)|/(cvmfs|dev/(?!null|std)|proc|sys)"
    r"|\b(hostname|uname|nvidia|rocm|rm|rmdir|mv|find|dd|rsync|chmod|chown|u?mount|p?kill|killall|srun|scontrol)\b"
)


class _Named(NamedTuple):
    knob: str
    kind: str
    paths: tuple[str, ...]  # one of which must exist


def syntax(site: Site) -> Iterator[Finding]:
    """This needs no link."""
    for node_type in site.types.values() if shutil.which("bash") else ():
        for name in ("SETUP", "PROLOGUE", "SELF_TEST", "LAUNCHER"):
            if problem := _syntax_problem(getattr(node_type, name.lower())):
                advice = "HTCondor expands $(...) itself, so write $(DOLLAR)(...) for the shell's"
                yield Finding(FAILED, name.lower(), f"{site.knob_name(node_type, name)}: {problem}. {advice}")


def _syntax_problem(script: str) -> str:
    argv = ["bash", "-n", "-O", "extglob"]
    done = subprocess.run(argv, input=bytes_of(script), capture_output=True, check=False) if script else None
    return text_of(done.stderr).partition("\n")[0].removeprefix("bash: ") if done and done.returncode else ""


def directory(site: Site, shell: Shell) -> Iterator[Finding]:
    """Nodes see no folder on the login host's own disk, unless they are that host."""
    path, knob = site.directory, f"{site_prefix(site.id)}DIRECTORY"
    mounts = re.findall(r"\d+% +(/\S*)", shell.run(["df", "-Pk", path]).stdout) if site.batch_system != "local" else []
    if mounts and mounts[-1] in _OWN_MOUNTS:
        text = f"{path} lies on the login host's own filesystem {mounts[-1]}, which nodes do not see"
        advice = f"Set {knob} to a shared folder, or prove this one with `condor-hooks check --node {site.id}`"
        yield Finding(FAILED, "directory", f"{text}. {advice}", is_guess=True)


class NodeSoftware:
    def __init__(
        self, site: Site, node_type: NodeType, shell: Link | LocalShell, software: str, is_proven: bool
    ) -> None:
        """`software` is where the daemon puts replicas and mirrors."""
        self._site, self._type, self._shell = site, node_type, shell
        self._software, self._is_proven = software, is_proven
        self._advice = f"`condor-hooks check --node {site.id}` tries it on a node"

    def findings(self) -> Iterator[Finding]:
        named = [entry for entry in self._named() if not self._is_supplied(entry.paths[0])]
        problems = [*filter(None, map(self._missing, named))]
        if named and not problems:
            knobs = ", ".join(dict.fromkeys(entry.knob for entry in named))
            yield Finding(GOOD, "paths", f"the login host has what is named in {knobs}")
        yield from problems
        yield from self._launcher()
        yield from self._unwritable()
        if self._type.prologue and not _syntax_problem(self._type.prologue):
            yield self._prologue()

    def _named(self) -> Iterator[_Named]:
        kind, services = self._type, self._site.services
        paths = {"CONTAINER_RUNTIME": (_PROGRAM, [kind.container_runtime])}
        paths["BINDS"] = _ANY, [bind.partition(":")[0] for bind in kind.binds]
        paths["SELF_TEST"] = _FILE, re.findall(r"""\A["']?(/[\w./+@-]+)(?:["']?\Z|["']? [^\n]*\Z)""", kind.self_test)
        paths["LAUNCHER"] = _PROGRAM, re.findall(r"\A/[\w./+@-]+(?= |\Z)", kind.launcher)
        if kind.workload.slots_on_bridge:
            paths["DEFAULT_IMAGE"], paths["IMAGES"] = (_ANY, [kind.default_image]), (_ANY, kind.image_paths)
            paths["NODE_STARTER"] = _PROGRAM, [kind.node_starter]
            paths["CVMFSEXEC"], paths["CVMFS_TREE"] = (_PROGRAM, [services.cvmfsexec]), (_FOLDER, [services.cvmfs_tree])
        else:
            paths["STARTD_IMAGE"] = _ANY, [kind.startd_image]
        if kind.workload.slots_on_bridge and kind.node_gpus:
            trials = kind.gpu_trials
            paths["GPU_RUNTIME_PROBES"] = _PROGRAM, [*trials.probes.values()]
            paths["GPU_COMPAT_DIRS"] = _FOLDER, trials.compat_dirs
            paths["GPU_BENCHMARK"] = _PROGRAM, trials.benchmark[:1]
        for knob, (expected, some) in paths.items():
            yield from (_Named(knob, expected, (path,)) for path in some if path.startswith("/"))
        if kind.condor_dir and not (kind.workload.slots_on_bridge or kind.startd_image):
            startds = (posixpath.join(kind.condor_dir, folder, "condor_startd") for folder in ("sbin", "usr/sbin"))
            yield _Named("CONDOR_DIR", _PROGRAM, (*startds,))

    def _is_supplied(self, path: str) -> bool:
        """The daemon may have yet to make it."""
        has_cvmfs = self._site.services.mounts_cvmfs
        return path.startswith(f"{self._software}/") or (has_cvmfs and path.startswith("/cvmfs/"))

    def _missing(self, named: _Named) -> Finding | None:
        problems = [self._path_problem(path, named.kind) for path in named.paths]
        if not all(problems):
            return None
        path, is_of_site = named.paths[0], named.knob.startswith("CVMFS")
        knob = site_prefix(self._site.id) + named.knob if is_of_site else self._site.knob_name(self._type, named.knob)
        text = f"{knob} names {path}, which {problems[0]} on the login host"
        if self._is_shared(path):
            return Finding(FAILED, "paths", f"{text}. Correct it")
        verdict = DOUBTFUL if self._is_proven or re.match(_OWN_TO_A_HOST, path) else FAILED
        return Finding(verdict, "paths", f"{text}. If the nodes have it, {self._advice}", is_guess=True)

    def _path_problem(self, path: str, kind: str) -> str:
        done = self._shell.run(["ls", "-ldL", "--", path])
        listed = _LISTED.search(done.stdout)
        if done.returncode or listed is None:
            return "is out of the account's reach" if "denied" in done.stderr else "does not exist"
        is_folder, is_executable = listed[1] == "d", bool({*listed[2]} & {*"xst"})
        fits = {_ANY: True, _FOLDER: is_folder, _FILE: not is_folder, _PROGRAM: is_executable and not is_folder}
        return "" if fits[kind] else f"is not {kind}"

    def _is_shared(self, path: str) -> bool:
        """Whether the nodes surely see there what the login host sees."""
        return self._site.batch_system == "local" or path.split("/")[:2] == self._site.directory.split("/")[:2]

    def _launcher(self) -> Iterator[Finding]:
        for program in re.findall(r"\A[A-Za-z][\w.+-]*(?= |\Z)", self._type.launcher):
            if self._in_login_shell('command -v -- "$1" || exit 93', program).returncode == 93:
                text = f"{self._site.knob_name(self._type, 'LAUNCHER')} runs {program}, which the login host lacks"
                yield Finding(DOUBTFUL, "paths", f"{text}. {self._advice}")

    def _unwritable(self) -> Iterator[Finding]:
        """These folders are made if need be."""
        site, scratch = self._site, self._type.scratch
        folders = {site_prefix(site.id) + "SOFTWARE_DIRECTORY": site.services.software_directory}
        if scratch and "$" not in scratch and self._is_shared(scratch):
            folders[site.knob_name(self._type, "SCRATCH")] = scratch
        for knob, folder in (pair for pair in folders.items() if pair[1]):
            nearest = folder
            while nearest.strip("/") and self._path_problem(nearest, _ANY):
                nearest = posixpath.dirname(nearest)
            if self._shell.run(["test", "-d", nearest, "-a", "-w", nearest]).returncode and self._may_test():
                yield Finding(FAILED, "paths", f"{knob} names {folder}, but the account cannot write in {nearest}")

    def _may_test(self) -> bool:
        """A restricted key may refuse the command."""
        return not self._shell.run(["test", "-d", "/"]).returncode

    def _prologue(self) -> Finding:
        prologue, knob = self._type.prologue, self._site.knob_name(self._type, "PROLOGUE")
        if _FOR_NODES_ALONE.search(prologue):
            return Finding(GOOD, "prologue", f"{knob} has a right syntax, and is for nodes alone. {self._advice}")
        found = re.search(r"prologue:(\d+):(.*)", self._in_login_shell(_TRY_PROLOGUE, prologue).stdout, re.DOTALL)
        if found is None:
            return Finding(DOUBTFUL, "prologue", f"{knob} was not tried, as Bash cannot be run there. {self._advice}")
        if found[1] == "0":
            return Finding(GOOD, "prologue", f"{knob} works on the login host")
        said = " ".join(found[2].split())
        ending = "does not end within a minute" if found[1] == "137" else f"exits {found[1]}"
        text = f"{knob} {ending} on the login host{said and ': '}{said[:300].rstrip('.')}"
        is_alike = self._type.node_arch.lower() in self._shell.run(["uname", "-sm"]).stdout.split()
        names_own_path = (
            re.search(rf"(?<![\w./]){_OWN_TO_A_HOST}\S*: No such file", said) and self._site.batch_system != "local"
        )
        if self._is_proven or names_own_path or not is_alike:
            return Finding(DOUBTFUL, "prologue", f"{text}. It may work on the nodes all the same: {self._advice}")
        return Finding(FAILED, "prologue", f"{text}. If it needs what only nodes have, {self._advice}", is_guess=True)

    def _in_login_shell(self, script: str, argument: str) -> subprocess.CompletedProcess[str]:
        """There `module` works, as it does in a prologue."""
        return SiteShell(self._shell, self._type.setup or ":").run(["bash", "-c", script, "bash", argument])
