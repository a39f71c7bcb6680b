"""From a job's manifest to a running process: prologue, container, and HTCondor's own starter."""

import contextlib
import errno
import os
import re
import resource
import signal
import subprocess
from typing import IO, Any, Dict, List, NamedTuple, Optional, Tuple

from condor_hooks.node import JobFault, NodeFault
from condor_hooks.node.sandbox import Sandbox, native
from condor_hooks.rendezvous.messages import EXITED, SIGNALLED, Job

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_SETUP_TIMEOUT = 300
_NODE_ERRORS = (errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE)


class Tools(NamedTuple):
    """What the agent provides to every job."""

    bin: str
    container_runtime: Optional[str]


class Command(NamedTuple):
    argv: List[str]
    environment: Dict[str, str]


class Launch:
    """Starts the job's main process."""

    def __init__(self, job: Job, sandbox: Sandbox, tools: Tools) -> None:
        self._job, self._sandbox, self._tools = job, sandbox, tools
        self._result_ad = os.path.join(sandbox.home, "result.ad")
        command = Command([sandbox.expand(job.executable), *map(native, job.arguments)], self._environment())
        image = job.image or job.policy.default_image
        if image:
            command = self._in_container(command, sandbox.expand(image))
        self._program = command.argv[0]
        with contextlib.ExitStack() as files:
            mode = "ab" if job.append else "wb"
            outputs = {name: files.enter_context(self._open_stream(name, mode)) for name in {job.stdout, job.stderr}}
            streams = [
                files.enter_context(self._open_stream(job.stdin, "rb")),
                outputs[job.stdout],
                outputs[job.stderr],
            ]
            if job.policy.starter:
                self._check_executable()
                self._process = self._spawn(self._under_starter(command), [subprocess.DEVNULL] * 3)
            else:
                self._process = self._spawn(command, streams)
        self.pid = self._process.pid

    def stop(self) -> None:
        """Deliver the job's kill signal. A starter passes its own SIGTERM on as that signal."""
        wanted = signal.SIGTERM if self._job.policy.starter else self._kill_signal()
        with contextlib.suppress(OSError):
            os.kill(self.pid, wanted)

    def ending(self, status: int) -> Tuple[str, int]:
        """How the job ended, given the wait status of the process that was started."""
        if not self._job.policy.starter:
            return (SIGNALLED, os.WTERMSIG(status)) if os.WIFSIGNALED(status) else (EXITED, os.WEXITSTATUS(status))
        text = ""
        with contextlib.suppress(OSError), open(self._result_ad, encoding="latin-1") as ad:
            text = ad.read()
        by_signal = re.search(r"^ExitBySignal = true$", text, re.MULTILINE)
        code = re.search(r"^%s = (\d+)$" % ("ExitSignal" if by_signal else "ExitCode"), text, re.MULTILINE)
        if code is None:
            raise NodeFault("%s ended with status %d and no result" % (self._job.policy.starter, status))
        return SIGNALLED if by_signal else EXITED, int(code.group(1))

    def _kill_signal(self) -> int:
        name = self._job.kill_signal.upper()
        return int(name) if name.isdigit() else getattr(signal.Signals, name, signal.SIGTERM)

    def _environment(self) -> Dict[str, str]:
        environment = {native(name): self._sandbox.expand(value) for name, value in self._job.environment.items()}
        environment["_CONDOR_BIN"] = self._tools.bin
        environment["PATH"] = environment.get("PATH", _DEFAULT_PATH) + ":" + self._tools.bin
        if "CONDOR_STARTER_PID" in environment:
            environment["CONDOR_STARTER_PID"] = str(os.getpid())
        if not self._job.policy.prologue:
            return environment
        # The prologue sees the account and its module system. The job gets only what the prologue changed.
        before = {**os.environ, **environment}
        script = "set -e\n{\n%s\n} >&2\nexec /usr/bin/env -0" % native(self._job.policy.prologue)
        status, printed, complaint = self._set_up(Command(["/bin/bash", "-c", script], before))
        if status:
            raise NodeFault("The site's prologue failed: %s" % complaint)
        for name, _, value in (os.fsdecode(entry).partition("=") for entry in printed.split(b"\0") if entry):
            if before.get(name) != value and name not in ("_", "PWD", "OLDPWD", "SHLVL"):
                environment[name] = value
        return environment

    def _in_container(self, command: Command, image: str) -> Command:
        runtime, scratch = self._tools.container_runtime, self._sandbox.scratch
        if runtime is None:
            raise NodeFault("The node has no Apptainer or Singularity")
        work = os.path.join(self._sandbox.home, "container")
        os.mkdir(work)
        prefix = [runtime, "--silent", "exec", "--containall", "--no-eval", "--workdir", work]
        prefix += ["--home", scratch, "--pwd", scratch]
        for bind in [self._tools.bin, *map(native, self._job.policy.binds)]:
            prefix += ["--bind", bind]
        prefix.append(image)
        outside = {name: os.environ[name] for name in ("PATH", "HOME", "LD_LIBRARY_PATH") if name in os.environ}
        inside = dict(command.environment)
        if inside["PATH"] == _DEFAULT_PATH + ":" + self._tools.bin:  # then the image's own PATH applies
            del inside["PATH"]
            inside["APPEND_PATH"] = self._tools.bin
        inside.pop("HOME", None)
        family = "SINGULARITYENV_" if "singularity" in os.path.basename(runtime) else "APPTAINERENV_"
        outside.update((family + name, value) for name, value in inside.items())
        # The runtime's own failures would look like exit codes of the job.
        probe = ["/bin/sh", "-c", 'test -x "$0" || command -v "$0" || exit 93', command.argv[0]]
        status, _, complaint = self._set_up(Command(prefix + probe, outside))
        if status == 93:
            raise JobFault("Failed to execute '%s': it is not an executable in the container" % command.argv[0])
        if status:
            fault = JobFault if self._job.image else NodeFault
            raise fault("Cannot start a container from %s: %s" % (image, complaint))
        return Command(prefix + command.argv, outside)

    def _under_starter(self, command: Command) -> Command:
        job, home = self._job, self._sandbox.home
        attributes = {
            "Cmd": command.argv[0],
            "Arguments": _join(command.argv[1:]),
            "Environment": _join(["%s=%s" % pair for pair in command.environment.items()]),
            "Iwd": self._sandbox.scratch,
            "In": self._stream_path(job.stdin),
            "Out": self._stream_path(job.stdout),
            "Err": self._stream_path(job.stderr),
            "KillSig": signal.Signals(self._kill_signal()).name,
            "WhenToTransferOutput": "ON_EXIT_OR_EVICT" if job.append else "ON_EXIT",
        }
        lines = ['%s = "%s"\n' % (name, value.replace('"', '\\"')) for name, value in attributes.items()]
        job_ad = os.path.join(home, "job.ad")
        with open(job_ad, "wb") as ad:
            ad.write(os.fsencode("".join(lines)) + b"JobUniverse = 5\nTransferExecutable = false\n")
        knobs = {"LOG": home, "EXECUTE": self._sandbox.scratch, "USE_PROCD": "false", "USE_SHARED_PORT": "false"}
        environment = {**os.environ, "CONDOR_CONFIG": "ONLY_ENV"}
        environment.update(("_condor_" + name, value) for name, value in knobs.items())
        options = ["-f", "-gridshell", "-job-input-ad", job_ad, "-job-output-ad", self._result_ad]
        return Command([native(job.policy.starter), *options], environment)

    def _check_executable(self) -> None:
        """A starter that cannot start the job leaves no result, which would be taken for the node's fault."""
        if not os.access(self._program, os.X_OK) or self._missing_interpreter():
            raise self._cannot_execute(errno.EACCES if self._not_executable() else errno.ENOENT)

    def _not_executable(self) -> bool:
        return os.path.exists(self._program) and not os.access(self._program, os.X_OK)

    def _stream_path(self, name: str) -> str:
        return self._sandbox.path(name) if name else os.devnull

    def _open_stream(self, name: str, mode: str) -> IO[Any]:
        try:
            return open(self._stream_path(name), mode)
        except OSError as error:
            fault = NodeFault if error.errno in _NODE_ERRORS else JobFault
            raise fault("Failed to open a standard stream: %s" % error) from None

    def _spawn(self, command: Command, streams: List[Any]) -> "subprocess.Popen[bytes]":
        _, ceiling = resource.getrlimit(resource.RLIMIT_CORE)
        wanted = self._job.core_size
        if wanted is None or 0 <= ceiling < wanted:
            wanted = ceiling
        resource.setrlimit(resource.RLIMIT_CORE, (wanted, ceiling))
        try:
            return subprocess.Popen(
                command.argv,
                env=command.environment,
                cwd=self._sandbox.scratch,
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                start_new_session=True,
            )
        except ValueError as error:
            raise JobFault("Failed to execute '%s': %s" % (self._program, error)) from None
        except OSError as error:
            if error.errno in _NODE_ERRORS or command.argv[0] != self._program:
                raise NodeFault("Cannot start %s: %s" % (command.argv[0], error.strerror)) from None
            raise self._cannot_execute(error.errno or 0) from None

    def _cannot_execute(self, number: int) -> JobFault:
        reason = "Failed to execute '%s': (errno=%d: '%s')" % (self._program, number, os.strerror(number))
        interpreter = self._missing_interpreter()
        return JobFault(reason + ("; the node has no interpreter %a" % interpreter if interpreter else ""))

    def _missing_interpreter(self) -> str:
        with contextlib.suppress(OSError), open(self._program, "rb") as program:
            found = re.match(rb"#![ \t]*([^ \t\n]+)", program.read(256))
            if found and not os.path.exists(os.path.join(os.fsencode(self._sandbox.scratch), found.group(1))):
                return os.fsdecode(found.group(1))
        return ""

    def _set_up(self, command: Command) -> Tuple[int, bytes, str]:
        """Run a preparatory command. Returns its status, its output and its last words."""
        try:
            done = subprocess.run(
                command.argv,
                env=command.environment,
                cwd=self._sandbox.scratch,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                timeout=_SETUP_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise NodeFault("%s did not finish in %d s" % (command.argv[0], _SETUP_TIMEOUT)) from None
        except (OSError, ValueError) as error:
            fault = JobFault if getattr(error, "errno", errno.E2BIG) == errno.E2BIG else NodeFault
            raise fault("Cannot start %s: %s" % (command.argv[0], error)) from None
        said = done.stderr.decode("utf-8", "replace").strip()[-300:]
        return done.returncode, done.stdout, said or "exit status %d" % done.returncode


def _join(words: List[str]) -> str:
    """HTCondor's second syntax for arguments and environments."""
    return " ".join("'%s'" % word.replace("'", "''") for word in words)
