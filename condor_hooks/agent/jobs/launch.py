"""From a job's manifest to a running process: prologue, container, and HTCondor's own starter."""

import contextlib
import errno
import os
import re
import signal
import subprocess
import tempfile
from typing import IO, Any, Dict, List, Optional, Set, Tuple

from condor_hooks.agent import processes, prologue
from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.errors import JobError, NodeError, blame
from condor_hooks.agent.isolation.account import harmless_environment
from condor_hooks.agent.isolation.apptainer import exec_command, inner_variables, runtime_environment
from condor_hooks.agent.isolation.confinement import Command, Confinement, Container
from condor_hooks.agent.isolation.view import Bind, is_within
from condor_hooks.agent.isolation.visibility import CVMFS, TEMPORARY
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.jobs.starter import Starter
from condor_hooks.agent.limits import cores, rlimits
from condor_hooks.agent.services.cvmfs import CvmfsMount
from condor_hooks.agent.xrootd import endpoint
from condor_hooks.common.files import read_end
from condor_hooks.common.text import excerpt, native
from condor_hooks.protocol.life_cycle import (
    CANNOT_OPEN_INPUT,
    CANNOT_OPEN_OUTPUT,
    CANNOT_START,
    CANNOT_START_CONTAINER,
    Exit,
)
from condor_hooks.protocol.messages import EXITED, SIGNALLED, UNCONFINED, Job

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_SETUP_TIMEOUT = 300
_MAX_ENVIRONMENT = 16 << 20
_RUNTIME_PATHS = ("/.singularity.d", "/dev", "/etc", "/proc", "/sys", *TEMPORARY)
_HIDDEN = ". Jobs see neither the account's home nor its private folders, unless BINDS names them"


class JobProcess:
    """The job's main process. Making one starts it. All that the job has a say in runs in its confinement."""

    def __init__(
        self,
        job: Job,
        sandbox: Sandbox,
        context: NodeContext,
        confinement: Confinement,
        cvmfs: Optional[CvmfsMount],
        cpus: Set[int],
    ) -> None:
        self._job, self._sandbox, self._context, self._cvmfs = job, sandbox, context, cvmfs
        self._confinement, self._start, self._cpus = confinement, confinement.start, cpus
        self._added: Dict[str, str] = {}  # To the search paths, by the prologue.
        image = job.image or job.policy.default_image
        # A confined starter could not start a set-uid container.
        has_starter = job.policy.starter and (confinement.NESTS or not image)
        self._starter = Starter(native(job.policy.starter), sandbox) if has_starter else None
        if cvmfs is not None:
            cvmfs.check_use(context.mechanism, contained=bool(image))
        with contextlib.ExitStack() as files:
            mode = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if job.append else os.O_TRUNC)
            outputs = {name: files.enter_context(self._open_stream(name, mode)) for name in {job.stdout, job.stderr}}
            stdin = files.enter_context(self._open_stream(job.stdin, os.O_RDONLY))
            command = self._command([sandbox.expand(job.executable), *map(native, job.arguments)], self._environment())
            own_words = len(command.argv)
            if image:
                command = self._in_container(command, sandbox.expand(image))
            self.beside = command._replace(argv=command.argv[:-own_words])  # For the shells of condor_ssh_to_job.
            self._program = command.argv[0]
            if self._starter is None:
                self.pid = self._spawn(command, [stdin, outputs[job.stdout], outputs[job.stderr]])
            else:
                self.pid = self._spawn(self._under_starter(self._starter, command), [subprocess.DEVNULL] * 3)

    def stop(self) -> None:
        """Deliver the job's kill signal. A starter passes its own SIGTERM on as that signal."""
        wanted = signal.SIGTERM if self._starter else self._kill_signal()
        with contextlib.suppress(OSError):
            os.kill(self.pid, wanted)

    def ending(self, status: int) -> Exit:
        """How the job ended, given the wait status of the process that was started."""
        if self._starter is None:
            was_killed = os.WIFSIGNALED(status)
            return Exit(SIGNALLED, os.WTERMSIG(status)) if was_killed else Exit(EXITED, os.WEXITSTATUS(status))
        number = self._starter.exec_errno()
        if number is not None:
            raise self._cannot_execute(number)
        return self._starter.ending(status)

    def _kill_signal(self) -> signal.Signals:
        name = self._job.kill_signal.upper()
        return next((known for known in signal.Signals if name in (known.name, str(known.value))), signal.SIGTERM)

    def _command(self, argv: List[str], environment: Dict[str, str]) -> Command:
        return Command(argv, environment, self._sandbox.scratch)

    def _environment(self) -> Dict[str, str]:
        environment = {native(name): self._sandbox.expand(value) for name, value in self._job.environment.items()}
        environment = {**(endpoint.variables() if self._job.xrootd else {}), **environment}
        environment["_CONDOR_BIN"] = self._context.bin
        environment["PATH"] = environment.get("PATH", _DEFAULT_PATH) + ":" + self._context.bin
        if "CONDOR_STARTER_PID" in environment:
            environment["CONDOR_STARTER_PID"] = str(os.getpid())
        self._own_variables = dict(environment)
        if not self._job.policy.prologue:
            return environment
        # The prologue sees the account's module system. The job gets only what the prologue changed.
        before = {**prologue.starting_variables(), **environment, **prologue.module_system()}
        script = "set -e\n{\n%s\n} >&2\nexec /usr/bin/env -0" % prologue.script(native(self._job.policy.prologue))
        status, printed, problem = self._run_setup(self._command(["/bin/bash", "-c", script], before))
        if status:
            raise NodeError("The site's prologue failed: %s%s" % (problem, self._hint(problem)))
        after = prologue.parse(printed)
        self._added = prologue.additions(before, after)
        return {**environment, **prologue.exports(before, after)}

    def _in_container(self, command: Command, image: str) -> Command:
        runtime, scratch = self._context.container_runtime, self._sandbox.scratch
        # A set-uid runtime starts outside the confinement, where nothing that a job has had a say in may lead.
        added = self._added if self._confinement.NESTS else {}
        if not self._context.settings.container_runtime:
            runtime = prologue.runtime_among(added) or runtime
        if runtime is None:
            raise NodeError("The node has no Apptainer or Singularity: load one in SETUP, or set CONTAINER_RUNTIME")
        binds = [self._context.bin, *map(native, self._job.policy.binds)]
        if self._job.supplies is not None:
            binds += ["%s:%s:ro" % (native(path), native(path)) for path in self._job.supplies.mirrors.values()]
        if self._job.xrootd:
            binds.append("%s:%s:ro" % (endpoint.HOSTS, endpoint.HOSTS))
        if self._cvmfs is not None:
            binds.append("%s:%s:ro" % (self._seen(CVMFS), CVMFS))
        bound = [scratch, *(Bind.parse(bind).target for bind in binds)]
        target, path = self._target_dir(bound), self._seen(os.path.join(scratch, image))
        is_from_registry = self._job.image_size is not None
        container = Container(path, not self._job.image, binds, scratch, target, self._sandbox.work, is_from_registry)
        prefix = [*exec_command(runtime), "--home", scratch, "--pwd", target or scratch]
        try:
            with cores.running_on(self._cpus):
                prefix += [*(["--nv"] if self._job.gpus else []), *self._confinement.image_options(container)]
        except JobError as error:
            raise JobError("%s%s" % (error, self._hint(str(error))), CANNOT_START_CONTAINER) from None
        self._start = self._confinement.start_in_image
        inside = prologue.for_container(self._own_variables, command.environment, bound)
        if target:
            self._sandbox.alias, pattern = target, re.compile(re.escape(scratch) + r"(?![\w.-])")
            inside = {name: pattern.sub(target, value) for name, value in inside.items()}
            command = command._replace(argv=[pattern.sub(target, command.argv[0]), *command.argv[1:]])
        first, default, last = inside["PATH"].partition(_DEFAULT_PATH + ":" + self._context.bin)
        if default and self._own_variables["PATH"] == default:  # The image's own PATH then takes its place.
            del inside["PATH"]
            inside["APPEND_PATH"] = self._context.bin + last
            inside.update({"PREPEND_PATH": first.rstrip(":")} if first else {})
        inside.pop("HOME", None)
        outside = {**prologue.extended(runtime_environment(runtime), added), **inner_variables(runtime, inside)}
        # The runtime's own failures would look like exit codes of the job.
        probe = ["/bin/sh", "-c", 'test -x "$0" || command -v "$0" || exit 93', command.argv[0]]
        status, _, problem = self._run_setup(self._command(prefix + probe, outside))
        if status == 93:
            raise JobError(
                "Failed to execute '%s': it is not an executable in the container" % command.argv[0],
                CANNOT_START,
                errno.ENOENT,
            )
        if status:
            reason = "Cannot start a container from %s: %s%s" % (image, problem, self._hint(problem))
            raise JobError(reason, CANNOT_START_CONTAINER) if self._job.image else NodeError(reason)
        return self._command(prefix + command.argv, outside)

    def _target_dir(self, bound: List[str]) -> str:
        """The job's own files must not take the place of what the runtime mounts or reads."""
        if not self._job.target_dir:
            return ""
        target = "/" + os.path.normpath(self._job.target_dir).lstrip("/")
        if not re.match(r"/[A-Za-z0-9_./+@-]+\Z", self._job.target_dir):
            raise JobError("container_target_dir must be an absolute path of letters, digits and _./+@-")
        for path in (*bound, *_RUNTIME_PATHS):
            if is_within(path, target) or is_within(target, path):
                raise JobError("container_target_dir cannot be %s, since the container needs %s" % (target, path))
        return target

    def _seen(self, path: str) -> str:
        """Where a container runtime finds a path. Without a confinement, an unpacked /cvmfs is in no such place."""
        if self._cvmfs is not None and self._confinement.NAME == UNCONFINED and is_within(path, CVMFS):
            return self._cvmfs.mount.source + path[len(CVMFS) :]
        return path

    def _hint(self, problem: str) -> str:
        return _HIDDEN if self._confinement.NAME != UNCONFINED and "no such file" in problem.lower() else ""

    def _under_starter(self, starter: Starter, command: Command) -> Command:
        streams = {"In": self._job.stdin, "Out": self._job.stdout, "Err": self._job.stderr}
        attributes = {attribute: self._stream_path(name) for attribute, name in streams.items()}
        attributes["KillSig"] = self._kill_signal().name
        argv, settings = starter.prepare(command.argv, command.environment, attributes, self._job)
        return self._command(argv, {**harmless_environment(), **settings})

    def _stream_path(self, name: str) -> str:
        return self._sandbox.path(name) if name else os.devnull

    def _open_stream(self, name: str, mode: int) -> IO[Any]:
        is_input = mode == os.O_RDONLY
        try:
            return open(self._sandbox.open_stream(name, mode), "rb" if is_input else "wb")
        except OSError as error:
            reason = "Failed to open a standard stream: %s" % error
            if blame(error) is NodeError:
                raise NodeError(reason) from None
            raise JobError(reason, CANNOT_OPEN_INPUT if is_input else CANNOT_OPEN_OUTPUT, error.errno or 0) from None

    def _spawn(self, command: Command, streams: List[Any]) -> int:
        try:
            with rlimits.of_job(self._job.core_size, self._job.stack_size):
                return self._start_on_cpus(command, streams)
        except ValueError as error:
            raise JobError("Failed to execute '%s': %s" % (self._program, error)) from None
        except OSError as error:
            if blame(error) is NodeError or command.argv[0] != self._program:
                raise NodeError("Cannot start %s: %s" % (command.argv[0], error.strerror)) from None
            raise self._cannot_execute(error.errno or 0) from None

    def _start_on_cpus(self, command: Command, streams: List[Any]) -> int:
        with cores.running_on(self._cpus):
            return self._start(command, streams)

    def _cannot_execute(self, number: int) -> JobError:
        reason = "Failed to execute '%s': (errno=%d: '%s')" % (self._program, number, os.strerror(number))
        interpreter = self._missing_interpreter()
        hint = "; the node has no interpreter %a" % interpreter if interpreter else ""
        return JobError(reason + hint, CANNOT_START, number)

    def _missing_interpreter(self) -> str:
        view, scratch = self._sandbox.view, self._sandbox.scratch
        with contextlib.suppress(OSError), view.pinned(os.path.join(scratch, self._program)) as path:
            with open(os.open(path, os.O_NONBLOCK), "rb", buffering=0) as program:
                found = re.match(rb"#![ \t]*([^ \t\n]+)", program.read(256) or b"")
            if found and not view.shows(os.path.join(scratch, os.fsdecode(found.group(1)))):
                return os.fsdecode(found.group(1))
        return ""

    def _run_setup(self, command: Command) -> Tuple[int, bytes, str]:
        """Run a preparatory command. Returns its exit code, its output and the end of its stderr."""
        folder = self._sandbox.home
        with tempfile.TemporaryFile(dir=folder) as output, tempfile.TemporaryFile(dir=folder) as errors:
            try:
                pid = self._start_on_cpus(command, [subprocess.DEVNULL, output, errors])
            except (OSError, ValueError) as error:
                kind = JobError if getattr(error, "errno", errno.E2BIG) == errno.E2BIG else NodeError
                raise kind("Cannot start %s: %s" % (command.argv[0], error)) from None
            status = processes.wait(pid, _SETUP_TIMEOUT)
            if status is None:
                raise NodeError("%s did not finish in %d s" % (command.argv[0], _SETUP_TIMEOUT))
            code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
            problem = excerpt(read_end("/proc/self/fd/%d" % errors.fileno(), 2000), 300)
            return code, os.pread(output.fileno(), _MAX_ENVIRONMENT, 0), problem or "exit status %d" % code
