"""An unprivileged startd on a connected node: its folder and its process."""

import contextlib
import glob
import os
import re
import select
import signal
import subprocess
import time

from condor_hooks.agent import processes
from condor_hooks.agent.context import NodeContext, install_program
from condor_hooks.common.files import read_end, write_atomically
from condor_hooks.common.text import bytes_of, native, quoted
from condor_hooks.protocol import layout, readiness
from condor_hooks.protocol.messages import Description, Resources, StartdSettings

_BATCH_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "COBALT_JOBID")
_STOP_TIME = 20


class Startd:
    def __init__(self, context: NodeContext, settings: StartdSettings, node: Description, time_left: float) -> None:
        self._folder = context.scratch
        self.launcher, self.notes = (
            install_program("connected/startd.sh", context.bin, "startd.sh"),
            self._path("notes"),
        )
        install_program("connected/job_wrapper.py", context.bin, "job_wrapper.py")
        for name in ("execute", "log", "spool", "tokens", "notes"):
            os.mkdir(self._path(name), 0o755 if name == "execute" else 0o700)
        with open(os.path.join(context.directory, context.node.allocation, layout.TOKEN), "rb") as token:
            write_atomically(self._path("tokens", "allocation"), [token.read()])
        dies = int(time.time() + time_left)
        knobs = {
            "NUM_CPUS": settings.slot.cpus or node.cpus,
            "MEMORY": settings.slot.memory_mb or node.memory_mb,
            "STARTD_NAME": "%s@$(FULL_HOSTNAME)" % context.node.allocation,
            "CONDOR_HOOKS_NODE_DIR": self._folder,
            "CondorHooksNode": quoted(context.node.host),
            "CondorHooksBatchId": quoted(next(filter(None, map(os.environ.get, _BATCH_IDS)), "")),
            "GLIDEIN_ToDie": dies,
            "GLIDEIN_ToRetire": int(dies - settings.drain),
        }
        head = "".join("%s = %s\n" % knob for knob in knobs.items())
        write_atomically(self._path("condor_config"), [os.fsencode(head), bytes_of(settings.configuration)])
        os.mkfifo(self._path("readiness"), 0o600)
        self._readiness = os.open(self._path("readiness"), os.O_RDWR | os.O_NONBLOCK)
        self.set_problem("")

        argv = ["/bin/sh", self.launcher, self._folder, native(settings.condor_dir)]
        if settings.image:
            binds = [word for bind in (self._folder, *map(native, settings.binds)) for word in ("--bind", bind)]
            argv = [context.container_runtime or "apptainer", "exec", *binds, native(settings.image), *argv]
        if settings.prologue:
            argv = ["bash", "-ec", native(settings.prologue) + '\nexec "$@"', "prologue", *argv]
        environment = {name: value for name, value in os.environ.items() if "CONDOR_" not in name.upper()}
        self._process = subprocess.Popen(
            argv, env=environment, stdin=subprocess.DEVNULL, preexec_fn=processes.quit_with_parent
        )
        # The kernel then reaps a job's orphans. For each starter that leaves a zombie, the startd stands still for 3 s.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def set_problem(self, problem: str) -> None:
        readiness.publish(self._readiness, problem)

    def is_up(self) -> bool:
        """The startd reads the pipe once it has set its slots up."""
        return not select.select([self._readiness], [], [], 0)[0]

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def log_excerpt(self) -> str:
        lines = read_end(self._path("log", "StartLog")).splitlines()
        errors = [line for line in lines if re.search("ERROR|DENIED|AUTHENTICATE|Failed to (start|connect)", line)]
        return " ".join((errors or lines)[-2:])[-300:] or "it wrote no log"

    def used(self) -> Resources:
        """What the running jobs' slots have. HTCondor 25 keeps their ads a folder deeper."""
        total = Resources()
        for sandbox in glob.glob(os.path.join(glob.escape(self._folder), "execute", "dir_*")):
            ad = "".join(read_end(os.path.join(sandbox, part, ".machine.ad")) for part in ("", "scratch"))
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
