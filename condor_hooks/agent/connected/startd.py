"""An unprivileged startd on a connected node: its folder and its process."""

import contextlib
import glob
import math
import os
import re
import select
import signal
import subprocess
import time
from typing import Dict

from condor_hooks.agent import processes, self_test
from condor_hooks.agent.connected import launching, setup
from condor_hooks.agent.connected.gpus import NodeGpus
from condor_hooks.agent.connected.starter_folder import open_fifo
from condor_hooks.agent.context import NodeContext, install_program
from condor_hooks.agent.isolation.view import Bind, is_within
from condor_hooks.common.files import read_end, write_atomically
from condor_hooks.common.text import bytes_of, native, quoted
from condor_hooks.protocol import readiness
from condor_hooks.protocol.messages import TESTING, Description, Resources, StartdSettings

_STOP_TIME = 20


class Startd:
    def __init__(
        self, context: NodeContext, settings: StartdSettings, node: Description, time_left: float, token_file: str
    ) -> None:
        self._folder = context.scratch
        self.launcher, self.notes = os.path.join(context.bin, launching.SCRIPT), self._path("notes")
        launching.install(context)
        for name in ("job_wrapper.py", "prepare.sh"):
            install_program("connected/" + name, context.bin, name)
        for name in ("address", "execute", "log", "spool", "tokens", "notes"):
            os.mkdir(self._path(name), 0o755 if name == "execute" else 0o700)
        self.gpus = NodeGpus(context, settings) if context.settings.gpus else None
        if self.gpus is not None:
            self.gpus.update()
        with open(token_file, "rb") as token:
            write_atomically(self._path("tokens", "allocation"), [token.read()])
        self._dies = int(time.time() + time_left)
        self._retires = int(self._dies - settings.drain)
        knobs = {
            "NUM_CPUS": settings.slot.cpus or node.cpus,
            "MEMORY": settings.slot.memory_mb or node.memory_mb,
            "STARTD_NAME": "%s@$(FULL_HOSTNAME)" % context.node.allocation,
            "CONDOR_HOOKS_NODE_DIR": self._folder,
            "CondorHooksNode": quoted(context.node.host),
            "CondorHooksBatchId": quoted(os.uname().nodename if context.settings.pod else launching.batch_id()),
            "GLIDEIN_ToDie": self._dies,
            "GLIDEIN_ToRetire": self._retires,
        }
        if context.settings.pod is not None:
            knobs.update(dict.fromkeys(("DETECTED_CPUS", "DETECTED_CORES", "DETECTED_PHYSICAL_CPUS"), node.cpus))
            knobs.update(DETECTED_MEMORY=node.memory_mb, DISK=node.disk_kb)
        head = "".join("%s = %s\n" % knob for knob in knobs.items())
        write_atomically(self._path("condor_config"), [os.fsencode(head), bytes_of(settings.configuration)])
        self._readiness, self._holds = open_fifo(self._path("readiness")), open_fifo(self._path("holds"))
        self.self_test = self_test.shipped(context.shared(context.node.allocation))
        self.set_problem(TESTING if self.self_test else "")

        environment = launching.environment(settings)
        setup.write(self._folder, _setup(context, settings, node, environment)._replace(self_test=self.self_test))
        self._process = launching.start(context, settings, "connected.launcher")
        # The kernel then reaps a job's orphans. For each starter that leaves a zombie, the startd stands still for 3 s.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def set_problem(self, problem: str, retires: float = math.inf, dies: float = math.inf) -> None:
        """The times are those of a drain. What comes down the pipe takes the place of the configured attributes."""
        times = {"GLIDEIN_ToRetire": min(self._retires, retires), "GLIDEIN_ToDie": min(self._dies, dies)}
        attributes = {name: "%d" % value for name, value in times.items()}
        if self.only_user:
            attributes["CondorHooksOnlyUser"] = '"%s"' % self.only_user
        readiness.publish(self._readiness, problem, attributes)

    @property
    def only_user(self) -> str:
        """As the job's ad spells the name between its quotes."""
        return setup.only_user(self._folder)

    def follow_gpus(self) -> None:
        """A device that has failed goes offline. The startd must be up."""
        with contextlib.suppress(OSError, ValueError):  # The scratch space may be full, or the startd gone.
            if self.gpus is not None and self.gpus.update():
                os.kill(int(read_end(self._path("pid"))), signal.SIGHUP)

    def is_up(self) -> bool:
        """The startd reads the pipe once it has set its slots up."""
        return not select.select([self._readiness], [], [], 0)[0]

    def is_launched(self) -> bool:
        """Whether the prologue, the image and the search for HTCondor are behind it."""
        return os.path.exists(self._path("bin", "starter"))

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def is_deaf(self) -> bool:
        """Whether its condor_shared_port has ended, once it is up."""
        return not os.path.exists("/proc/%s/cwd" % read_end(self._path("shared_port_pid")))

    def log_excerpt(self) -> str:
        lines = (read_end(self._path("log", "StartLog")) or read_end(self._path("log", "SharedPortLog"))).splitlines()
        errors = [line for line in lines if re.search("ERROR|DENIED|AUTHENTICATE|Failed to (start|connect)", line)]
        return " ".join((errors or lines)[-2:])[-300:] or "it wrote no log"

    def used(self) -> Resources:
        """What the running jobs' slots have."""
        total = Resources()
        for sandbox in glob.glob(os.path.join(glob.escape(self._folder), "execute", "dir_*")):
            ad = read_end(os.path.join(sandbox, ".machine.ad"))
            found = [re.search(r"(?im)^%s = ([0-9]{1,9})$" % name, ad) for name in ("Cpus", "Memory", "GPUs")]
            cpus, memory_mb, gpus = (int(number.group(1)) if number else 0 for number in found)
            total = Resources(total.cpus + max(cpus, 1), total.memory_mb + memory_mb, total.gpus + gpus)
        return total

    def stop(self) -> None:
        """A fast shutdown, which requeues the jobs."""
        pid = read_end(self._path("pid")).strip()  # Our own child may be a container runtime.
        if not self.has_ended():
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                os.kill(int(pid) if pid.isdigit() else self._process.pid, signal.SIGQUIT)
                self._process.wait(_STOP_TIME)
        processes.kill_descendants()

    def _path(self, *names: str) -> str:
        return os.path.join(self._folder, *names)


def _setup(
    context: NodeContext, settings: StartdSettings, node: Description, environment: Dict[str, str]
) -> setup.Setup:
    private, binds = [*context.private, *map(native, settings.private)], [*map(native, settings.binds)]
    if settings.image:  # There a bind is at its target already, and may show a private path under another name.
        parts = [*map(Bind.parse, binds)]
        binds = [":".join([target, target, options]) for _, target, options in parts]
        # The container lacks the host's links, and has the binds of apptainer.conf too.
        real = [*map(os.path.realpath, filter(os.path.isabs, private))]
        private += real + [
            os.path.join(target, os.path.relpath(path, os.path.realpath(source)))
            for path in real
            for source, target, _ in parts
            if is_within(path, os.path.realpath(source))
        ]
    return setup.Setup(
        private=private,
        binds=binds,
        container_runtime="" if settings.image else context.container_runtime or "",
        account_environment=environment,
        memory_mb=settings.slot.memory_mb or node.memory_mb,
        enforce_memory=settings.enforce_memory,
        enforce_disk=settings.enforce_disk,
        disk_interval=context.settings.heartbeat_interval,
        is_pod=context.settings.pod is not None,
        has_pod_disk=bool(context.settings.pod and context.settings.pod.disk_mb),
    )
