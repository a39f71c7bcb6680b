"""Confines a job with a set-uid Apptainer or Singularity, on a node that allows no user namespaces.

Each command gets a container of its own, whose root is empty but for the mounts of the view. Such containers cannot
nest, so a job with an image runs in that image directly.
"""

import contextlib
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
from typing import IO, Any, Dict, List, Sequence

import condor_hooks
from condor_hooks.agent import processes
from condor_hooks.agent.errors import JobError, NodeError
from condor_hooks.agent.isolation.binds import Binds, devices
from condor_hooks.agent.isolation.confinement import Command, Confinement, Container, Room, spawn
from condor_hooks.agent.isolation.container_init import Answer, Task
from condor_hooks.agent.isolation.proxy import CLOSING_TIME, read_answer, start_proxy
from condor_hooks.agent.isolation.view import Bind, Mount, View, is_within
from condor_hooks.agent.isolation.visibility import TEMPORARY
from condor_hooks.common.files import read_end, write_atomically

_CODE, _COPY = "/.condor-hooks/code", "/.condor-hooks/image"
_INIT = "import sys; sys.path[:0] = [%r]; import condor_hooks.agent.isolation.container_init as init; init.main()"
_READ_BY_RUNTIME = ("/etc/passwd", "/etc/group")
_SETUP_TIME, _UNPACKING_TIME = 300, 3600


def exec_command(runtime: str) -> List[str]:
    """How every container's command line begins. --containall also leaves out each `bind path` of apptainer.conf."""
    return [runtime, "--silent", "exec", "--containall", "--no-eval"]


def runtime_environment(runtime: str) -> Dict[str, str]:
    """It lacks such variables as APPTAINER_BIND, which a site's modules may set. Its PATH has the runtime's helpers."""
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(runtime)))
    search = "{1}:{0}/libexec/apptainer/bin:{0}/bin:/usr/sbin".format(prefix, os.environ.get("PATH", os.defpath))
    return {"PATH": search, **{name: os.environ[name] for name in ("HOME", "LD_LIBRARY_PATH") if name in os.environ}}


def inner_variables(runtime: str, variables: Dict[str, str]) -> Dict[str, str]:
    """Under these names they mean nothing to the runtime, which sets them in the container."""
    family = "SINGULARITYENV_" if "singularity" in os.path.basename(runtime) else "APPTAINERENV_"
    return {family + name: value for name, value in variables.items()}


class Apptainer(Confinement):
    NAME = "apptainer"
    NESTS = False

    def __init__(self, room: Room) -> None:
        super().__init__(room)
        if not room.container_runtime:
            raise NodeError("The node has no Apptainer or Singularity")
        self._runtimes: List[int] = []
        self._proxies: List[int] = []
        profile = os.path.join(room.folder, "seccomp.json")
        write_atomically(profile, [_bundled("seccomp.json")])
        self._options = ["--no-mount=home,hostfs,tmp,cwd", "--security=seccomp:" + profile]

    def start(self, command: Command, streams: Sequence[Any]) -> int:
        return self._start(command, streams, {})

    def image_options(self, container: Container) -> List[str]:
        view, shown, image, is_the_sites = self.room.view, {}, container.image, container.is_the_sites
        for source, target, options in map(Bind.parse, (*TEMPORARY, *container.all_binds, container.scratch)):
            path, target = view.resolve(source), os.path.normpath(target)
            if view.shows(path):
                top = view.mounts[view.mount_point(path) or ""]._replace(source=view.source(path))
                for point, mount in {**view.mounts, path: top}.items():
                    if is_within(point, path):
                        shown[target + point[len(path) :]] = mount._replace(writable=mount.writable and options != "ro")
        root, mounts = self._safe_image(container), Binds(View(shown, {}), self.room.folder)
        # The runtime reads these two with the account's rights. And a link would lead a cover away from its place.
        inner = [path for path in mounts.mounts if View(shown, {}).mount_point(os.path.dirname(path))]
        inner += [container.target] if container.target else []
        for path in () if is_the_sites and not is_within(root, self.room.folder) else (*_READ_BY_RUNTIME, *inner):
            if os.path.realpath(root + path) != root + path:
                raise JobError("Cannot start a container from %s: it has a link on the way to %s" % (image, path))
        return [*self._options, *mounts.options(), root]

    def start_in_image(self, command: Command, streams: Sequence[Any]) -> int:
        """An empty entry in a search path stands for the working directory, so the runtime's is not the job's."""
        return spawn(command._replace(folder="/"), streams)

    def close(self) -> None:
        for pid in self._proxies:
            with contextlib.suppress(ChildProcessError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
        for pid in self._runtimes:  # Each passes its container's CPU time on as it ends.
            with contextlib.suppress(ChildProcessError):
                processes.wait(pid, CLOSING_TIME)
        self._runtimes, self._proxies = [], []

    def _safe_image(self, container: Container) -> str:
        """The runtime opens an image outside the confinement, and follows its links.

        So one that a job could have made, or could change once it has been examined, is copied inside it first.
        """
        view, image, kind = self.room.view, container.image, NodeError if container.is_the_sites else JobError
        if not view.shows(image):
            raise kind("Cannot start a container from %s: no such file or directory" % image)
        path = view.resolve(image)
        source, is_writable = view.source(path), view.mounts[view.mount_point(path) or ""].writable
        is_whole = not any(point != path and is_within(point, path) for point in view.mounts)
        is_fixed = os.path.isdir(source) and os.statvfs(source).f_flag & os.ST_RDONLY  # as in CVMFS
        is_ours = os.stat(source).st_uid in (0, os.getuid()) and not container.is_from_registry
        if is_whole and not is_writable and (container.is_the_sites or is_fixed or is_ours):
            return source
        folder, runtime = tempfile.mkdtemp(dir=self.room.folder), self.room.container_runtime
        argv = ["/bin/sh", "-c", os.fsdecode(_bundled("unpack_image.sh")), "sh", runtime, path, _COPY]
        command, root = Command(argv, runtime_environment(runtime), "/"), os.path.join(folder, "root")
        with tempfile.TemporaryFile(dir=self.room.folder) as log:
            pid = self._start(command, [subprocess.DEVNULL, log, log], {_COPY: Mount(folder, writable=True)})
            status = processes.wait(pid, _UNPACKING_TIME)
            self.close()
            if status != 0 or os.path.islink(root) or not os.path.isdir(root):
                raise kind("Cannot start a container from %s: %s" % (image, _excerpt(log)))
        return root

    def _start(self, command: Command, streams: Sequence[Any], more: Dict[str, Mount]) -> int:
        runtime, folder, binds = self.room.container_runtime, self.room.folder, self._binds(more)
        argv = [*exec_command(runtime), "--no-init", "--pwd=/", *self._options, *binds.options()]
        argv += [*("--bind=" + path for path in devices()), binds.root, _python(), "-IS", "-c", _INIT % _CODE]
        environment = runtime_environment(runtime)
        for_python = {name: environment[name] for name in environment.keys() & {"LD_LIBRARY_PATH"}}
        environment.update(inner_variables(runtime, for_python))
        blocked = [*map(int, signal.pthread_sigmask(signal.SIG_BLOCK, ()))]
        ours, theirs = socket.socketpair()
        with ours, tempfile.TemporaryFile(dir=folder) as log:
            with theirs, tempfile.TemporaryFile(dir=folder) as file, contextlib.ExitStack() as held:
                passed, own = [_duplicate(stream, held) for stream in streams], [file.fileno(), theirs.fileno()]
                task = Task(command, passed, blocked, binds.mounts, binds.entries, os.readlink("/proc/self/ns/ipc"))
                file.write(task.encode())
                file.seek(0)
                outer = Command([*argv, *map(str, own)], environment, "/", [*own, *passed, *command.descriptors])
                try:
                    self._runtimes.append(spawn(outer, [subprocess.DEVNULL, log, log]))
                except OSError as error:
                    raise NodeError("Cannot start %s: %s" % (runtime, error.strerror)) from None
            answer = read_answer(ours, _SETUP_TIME) or Answer(_excerpt(log))
            if answer.errno is not None:
                raise OSError(answer.errno, os.strerror(answer.errno)) if answer.errno else ValueError(answer.problem)
            if answer.problem:
                raise NodeError("Cannot confine a job with %s: %s" % (runtime, answer.problem))
            self._proxies.append(start_proxy(ours))
        return self._proxies[-1]

    def _binds(self, more: Dict[str, Mount]) -> Binds:
        """The view, and what the container's first process needs. The runtime mounts a /sys of its own."""
        view, package = self.room.view, os.path.realpath(os.path.dirname(condor_hooks.__file__))
        mounts = {path: mount for path, mount in view.mounts.items() if not is_within(path, "/sys")}
        if os.path.isdir(package):
            mounts[_CODE + "/condor_hooks"] = Mount(package)
        else:
            mounts[_CODE] = Mount(os.path.dirname(package))  # The agent's zip.
        libraries = [os.path.realpath(os.path.join(sys.base_prefix, name)) for name in ("lib", "lib64")]
        mounts.update((path, Mount(path)) for path in (_python(), *libraries) if not view.shows(path))
        binds = Binds(View({**mounts, **more}, view.links), self.room.folder)
        for path in ("/dev", "/proc", "/sys"):
            binds.make(path)
            binds.entries.pop(path, None)  # The runtime fills them.
        return binds


def _bundled(name: str) -> bytes:
    return pkgutil.get_data("condor_hooks.agent.isolation", name) or b""


def _python() -> str:
    return os.path.realpath(sys.executable)


def _duplicate(stream: Any, held: contextlib.ExitStack) -> int:
    if stream == subprocess.DEVNULL:
        stream = held.enter_context(open(os.devnull, "r+b"))  # noqa: SIM115
    descriptor = os.dup(stream if isinstance(stream, int) else stream.fileno())
    held.callback(os.close, descriptor)
    return descriptor


def _excerpt(log: IO[bytes]) -> str:
    return " ".join(read_end("/proc/self/fd/%d" % log.fileno(), 2000).split())[-300:] or "it said nothing"
