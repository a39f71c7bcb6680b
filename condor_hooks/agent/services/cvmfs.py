"""One job's /cvmfs: the replicas through cvmfsexec, or an unpacked tree."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
from typing import Dict, Optional, Type

from condor_hooks.agent import processes
from condor_hooks.agent.context import bundled
from condor_hooks.agent.errors import ServiceError
from condor_hooks.agent.isolation.confinement import Confinement, Unconfined
from condor_hooks.agent.isolation.namespaces import Namespaces
from condor_hooks.agent.isolation.view import Mount
from condor_hooks.agent.isolation.visibility import CVMFS as MOUNT_POINT
from condor_hooks.common.files import read_end, remove_tree
from condor_hooks.common.text import native
from condor_hooks.protocol.messages import Cvmfs
from condor_hooks.protocol.tunnel import CVMFS

_MOUNT_TIME = 120
_HOLDER = 'echo >"$0"; read -r line'


class CvmfsMount:
    """The job does not run under cvmfsexec, which would print into its output, hide its signals and change its
    exit status. cvmfsexec runs an idle shell, the `holder`, and the job's confinement starts from that shell's mounts.
    """

    def __init__(self, orders: Cvmfs, folder: str) -> None:
        self._orders, self._folder = orders, folder
        self._process: Optional["subprocess.Popen[bytes]"] = None
        self.holder = 0
        tree = orders.tree and os.path.realpath(native(orders.tree))  # A mirror's link may change.
        self.mount = Mount(tree or MOUNT_POINT)
        os.makedirs(folder)
        if tree and not (os.path.isdir(tree) and os.listdir(tree)):
            raise ServiceError(CVMFS, "The node has nothing in %s: check CVMFS_TREE" % orders.tree)
        if not tree:
            try:
                self._mount()
            except OSError as error:
                raise ServiceError(CVMFS, "Cannot run %s: %s; check CVMFSEXEC" % (orders.cvmfsexec, error)) from None

    def check_use(self, mechanism: Type[Confinement], contained: bool) -> None:
        """Raises ServiceError unless a job can have it. A container runtime binds a tree, even with no confinement."""
        is_usable = contained or mechanism is not Unconfined if self._orders.tree else mechanism is Namespaces
        if not is_usable:
            knob = "CVMFS_TREE" if self._orders.tree else "CVMFSEXEC"
            raise ServiceError(CVMFS, "Cannot give the job /cvmfs, as %s needs user namespaces" % knob)

    def close(self) -> None:
        """cvmfsexec is given time to unmount, which on old kernels does not follow from its death."""
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
            try:
                self._process.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()

    def _mount(self) -> None:
        ready = self._path("ready")
        argv = [self._install(), *self._orders.repositories, "--", "/bin/sh", "-c", _HOLDER, ready]
        with open(self._path("log"), "wb") as log:
            self._process = subprocess.Popen(
                argv,
                env={**os.environ, "TMPDIR": self._folder},
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        if not processes.wait_for_file(ready, self._process, _MOUNT_TIME):
            self.close()
            raise ServiceError(CVMFS, "CVMFSEXEC did not mount the replicas: %s" % self._log_excerpt())
        table = processes.ProcessTable()
        for pid in (self._process.pid, *(process.pid for process in table.descendants(self._process.pid))):
            if read_end("/proc/%d/cmdline" % pid).split("\0")[:3] == ["/bin/sh", "-c", _HOLDER]:
                self.holder = pid

    def _install(self) -> str:
        """cvmfsexec writes beside itself, so each job has its own, with links to the client's programs."""
        script = native(self._orders.cvmfsexec)
        source, target = os.path.dirname(script), self._path("cvmfsexec")
        os.makedirs(os.path.join(target, "dist"))
        for name in (os.path.basename(script), "mountrepo", "umountrepo"):
            shutil.copy(os.path.join(source, name), target)
        for entry in os.scandir(os.path.join(source, "dist")):
            if entry.name == "etc":
                shutil.copytree(entry.path, os.path.join(target, "dist", "etc"), symlinks=True)
            elif entry.name not in ("var", "cvmfs"):
                os.symlink(entry.path, os.path.join(target, "dist", entry.name))
        folder = os.path.join(target, "dist", "etc", "cvmfs", "config.d")
        os.makedirs(folder, exist_ok=True)
        for name in self._orders.repositories:
            # mountrepo moves a path that starts with /var, /etc or /cvmfs into its dist, and drops single backslashes.
            path = "/." + os.path.join(native(self._orders.replicas), name)
            cache = "CVMFS_ALIEN_CACHE=%s\n" % shlex.quote(path).replace("\\", "\\\\")
            with open(os.path.join(folder, name + ".local"), "ab") as local:
                local.writelines([b"\n", bundled("services/cvmfs.conf"), os.fsencode(cache)])
        return os.path.join(target, os.path.basename(script))

    def _log_excerpt(self) -> str:
        return " ".join(read_end(self._path("log")).split())[-200:] or "it said nothing"

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)


def problems(orders: Cvmfs, folder: str, mechanism: Type[Confinement]) -> Dict[str, str]:
    """What is wrong with /cvmfs, by service name. If the repositories cannot all be mounted, each is tried alone."""
    found = {CVMFS: _problem(orders, folder, mechanism)}
    if found[CVMFS] and len(orders.repositories) > 1:
        found.update((name, _problem(orders.only([name.lower()]), folder, mechanism)) for name in orders.repositories)
    return found


def _problem(orders: Cvmfs, folder: str, mechanism: Type[Confinement]) -> str:
    """Mount as for a job, and return what went wrong."""
    try:
        with contextlib.closing(CvmfsMount(orders, folder)) as mount:
            mount.check_use(mechanism, orders.contained)
    except (ServiceError, OSError) as error:
        return str(error)
    finally:
        remove_tree(folder)
    return ""
