"""Resolves the starter's ads into a manifest, doing what an ordinary starter does before it runs a job."""

from __future__ import annotations

import os
import re

from condor_hooks.common.errors import Error
from condor_hooks.condor import images, jobad
from condor_hooks.condor.jobad import Ad
from condor_hooks.data import owners
from condor_hooks.hook import STAND_IN
from condor_hooks.hook.calls import Terms
from condor_hooks.hook.client import Requeue
from condor_hooks.hook.credentials import FOLDER as CREDENTIAL_FOLDER
from condor_hooks.hook.outputs import returns_output_when_evicted
from condor_hooks.hook.sandbox import Sandbox
from condor_hooks.protocol import disk_request, url_rules
from condor_hooks.protocol.life_cycle import MAIN, POST, PRE, Checkpointing, Exit, Script, Success
from condor_hooks.protocol.messages import (
    EXITED,
    IDENTITY,
    RESERVED,
    RESULT,
    SCRATCH,
    SIGNALLED,
    Job,
    JobServices,
    Policy,
    TransferResult,
    UrlTransfers,
)

_SENT = {".job.ad", ".machine.ad", CREDENTIAL_FOLDER}  # the reserved names that the node does get
_RUNSCRIPT = "/.singularity.d/runscript"  # What `apptainer run` starts, such as a Docker image's ENTRYPOINT.
_LONGEST_XROOTD_REQUEST = "65000"  # Version 5 has 16 bits for these seconds.
_NO_GPU = "10000"  # HTCondor gives this to a job without GPUs.


def resolve(job: Ad, machine: Ad, terms: Terms, sandbox: str, inputs: dict[str, TransferResult]) -> Job:
    _check_inputs(job)
    outputs = _outputs(job, "TransferOutput")
    core_size = job.number("CoreSize") or 0
    stdin = job.text("In") or os.devnull
    # As prepare.sh has named them for the starter.
    out, err = (job.text(f"Original{name}") or job.text(name) or os.devnull for name in ("Out", "Err"))
    services = _needed_services(job, terms.supplies) if terms.supplies else None

    def environment(program: str) -> dict[str, str]:
        return {**_environment(job, program, machine, terms, sandbox), **(services.environment if services else {})}

    scripts = {name: _script(job, name, environment(name)) for name in (PRE, POST) if job.text(f"{name}Cmd")}
    checkpointing, success = _checkpointing(job), _success(job, machine)
    image, policy = _image(job, sandbox), _policy(job, terms)
    target_dir = _target_dir(job, sandbox) if image or policy.default_image else None
    if (scripts or checkpointing or success or target_dir) and not terms.life_cycle:
        raise Requeue("The node's agent is too old for this job")
    stdout = "" if out == os.devnull else "_condor_stdout"
    stderr = "" if err == os.devnull else "_condor_stdout" if err == out else "_condor_stderr"
    streamed = [name for name, flag in ((stdout, "StreamOut"), (stderr, "StreamErr")) if name and job.flag(flag, False)]
    resolved = Job(
        executable=_executable(job),
        arguments=jobad.arguments(job),
        environment=environment(MAIN),
        stdin="" if stdin == os.devnull else os.path.basename(stdin),
        stdout=stdout,
        stderr=stderr,
        append=checkpointing is not None or not job.flag("EraseOutputAndErrorOnRestart", True),
        outputs=outputs,
        output_on_stop=returns_output_when_evicted(job),
        credentials=_credentials(job, sandbox),
        kill_signal=_signal(job, "RemoveKillSig") or _signal(job, "KillSig") or "SIGTERM",
        core_size=None if core_size < 0 else core_size,
        memory_mb=machine.number("Memory") or 0,
        disk_kb=machine.number("Disk") or 0,
        image=image,
        policy=policy,
        routes=_url_transfers(job, terms, inputs) if terms.storage is not None or inputs else None,
        supplies=services,
        gpus=_gpus(machine) or None,
        disk_limit_kb=machine.number("Disk") if terms.limits_disk and disk_request.is_stated(job.number) else None,
        xrootd=terms.xrootd,
        hint_interactive=job.flag("InteractiveJob", False) or None,
        hint_streamed=streamed or None,
    )
    if not terms.life_cycle:
        return resolved
    stack_size = job.number("StackSize") or 0
    core_name = f"core.{job.number('ClusterId') or 0}.{job.number('ProcId') or 0}"
    return resolved._replace(
        stack_size=stack_size if stack_size > 0 else None,
        core_name=core_name if core_size or outputs is None else None,
        success=success,
        checkpointing=checkpointing,
        scripts=scripts or None,
        target_dir=target_dir,
    )


def _signal(job: Ad, name: str) -> str:
    """A starter sends a RemoveKillSig whatever its reason for stopping the job."""
    return job.text(name) or str(job.number(name) or "")


def _stated_exit(job: Ad, prefix: str) -> Exit | None:
    code, signal = job.number(f"{prefix}ExitCode"), job.number(f"{prefix}ExitSignal")
    if code is None and signal is None:
        return None
    kind, number = (SIGNALLED, signal) if job.flag(f"{prefix}ExitBySignal", False) else (EXITED, code)
    return Exit(kind, number if 0 < number < 256 else 256) if number else Exit(EXITED, 0)


def _script(job: Ad, name: str, environment: dict[str, str]) -> Script:
    program = os.path.join(SCRATCH, job.text(f"{name}Cmd") or "")
    return Script(program, jobad.arguments(job, name), environment, _stated_exit(job, f"Success{name}"))


def _success(job: Ad, machine: Ad) -> Success | None:
    stated, files = _stated_exit(job, "JobSuccess"), _outputs(job, "FailureFiles")
    is_streamed = job.flag("StreamOut", False) or job.flag("StreamErr", False)
    with_streams = files is not None or is_streamed or machine.version("CondorVersion") >= (23, 10)
    return stated and Success(stated, files or [], with_streams)


def _checkpointing(job: Ad) -> Checkpointing | None:
    if not job.flag("WantFTOnCheckpoint", False):
        return None
    files = _outputs(job, "TransferCheckpoint")
    listed = [*files, *(job.files("TransferOutput") or ())] if files is not None else []
    if any(os.path.normpath(name).split("/")[0] == STAND_IN for name in listed):
        raise Error(f"An output is named {STAND_IN}, which a split slot needs for itself")
    return Checkpointing(_stated_exit(job, "SuccessCheckpoint") or Exit(EXITED, 0), files)


def _policy(job: Ad, terms: Terms) -> Policy:
    """The site's image for the name that the job gives takes the place of its default."""
    names = images.names_in(job)
    if names is None:
        return terms.policy
    image = images.choose(terms.images or {}, names)
    if image is None:
        raise Error(f"This site has no container image for {', '.join(names)}")
    return terms.policy._replace(default_image=image or terms.policy.default_image)


def identity(job: Ad) -> dict[str, str]:
    """The attributes that say whose the job is. Take them from the hook's copy of the ad, which no input replaces."""
    return {name: text for name in (*IDENTITY, *owners.ATTRIBUTES) if (text := job.text(name))}


def _needed_services(job: Ad, offered: JobServices) -> JobServices:
    """Every job is told where the services are. The node tries and mounts only those that it needs."""
    from condor_hooks.protocol.tunnel import CVMFS, FRONTIER

    wanted = job.text("WantServices")
    needs = {name.lower() for name in (offered.defaults if wanted is None else re.findall(r"[^,\s]+", wanted))}
    cvmfs = offered.cvmfs
    if cvmfs is not None and CVMFS not in needs:
        cvmfs = cvmfs.only([*needs]) if needs & {*map(str.lower, cvmfs.repositories)} else None
    return offered._replace(
        mirrors={name: path for name, path in offered.mirrors.items() if name in needs},
        frontier_port=offered.frontier_port if FRONTIER in needs else 0,
        cvmfs=cvmfs,
    )


def _url_transfers(job: Ad, terms: Terms, inputs: dict[str, TransferResult]) -> UrlTransfers:
    destination, remaps = job.text("OutputDestination") or "", jobad.remaps(job)
    if destination:  # A stream then goes to a URL only if its own name is a URL.
        names = {"_condor_stdout": "Out", "_condor_stderr": "Err"}
        remaps = {name: job.text(f"Original{names[name]}") or job.text(names[name]) or "" for name in names}

    def admitted(url: str) -> str:
        """Refuse a URL outside the writable storage before the job runs, and spell each host in one way."""
        if not url_rules.is_queued(url, terms.schemes):
            return url
        from condor_hooks.data import prefixes

        scheme, _, host, path = [*url.split("/", 3), ""][:4]
        allowed = prefixes.parse(" ".join(terms.storage or ()))
        found = prefixes.admit(f"{scheme}//{host}/{path}", allowed, is_output=True)
        service = scheme[: scheme.rfind("+") + 1]
        return f"{service}{'scp' if found.scheme == 'sftp' else found.scheme}://{found.host}/{path}"

    remaps = {name: admitted(remaps[name]) for name in remaps}
    return UrlTransfers(terms.checksum, inputs, admitted(destination), remaps, terms.schemes)


def _executable(job: Ad) -> str:
    command = job.text("Cmd")
    if not command and job.text("ContainerImage"):
        return _RUNSCRIPT
    if not command:
        raise Error("The job has no executable")
    if job.flag("TransferExecutable", True):
        return f"{SCRATCH}/{os.path.basename(command)}"
    if job.flag("PreserveRelativeExecutable", False):
        return command
    return os.path.join(SCRATCH, command)


def _check_inputs(job: Ad) -> None:
    """The starter's files stay on the bridge, and an input of the same name cannot be told from them."""
    paths = [*(job.text("TransferInput") or "").split(","), job.text("In") or ""]
    for name in {os.path.basename(path.strip()) for path in paths} & {*RESERVED} - _SENT:
        raise Error(f"An input is named {name}, which a split slot needs for itself")


def _outputs(job: Ad, attribute: str) -> list[str] | None:
    names = job.files(attribute)
    if names is None:
        return None
    for name in names:
        if os.path.isabs(name) or ".." in name.split("/"):
            raise Error(f"The output {name!r} is outside the job's scratch directory, which this slot cannot return")
    tops = {os.path.normpath(name).split("/")[0] for name in names}
    for name in tops & {RESULT, *([STAND_IN] if "." in tops else [])}:
        raise Error(f"An output is named {name}, which a split slot needs for itself")
    return names


def _image(job: Ad, sandbox: str) -> str:
    image = job.text("ContainerImage") or ""
    name = os.path.basename(image.rstrip("/"))
    transferred = job.flag("TransferContainer", True) and name and os.path.exists(os.path.join(sandbox, name))
    return f"{SCRATCH}/{name}" if transferred else image and os.path.join(SCRATCH, image)


def _target_dir(job: Ad, sandbox: str) -> str | None:
    """Where a starter keeps the sandbox in a further folder, as that of HTCondor 25 does, it mounts the outer one."""
    target, name = job.text("ContainerTargetDir") or None, os.path.basename(sandbox)
    return target and (os.path.join(target, name) if name == "scratch" else target)


def _credentials(job: Ad, sandbox: str) -> list[str]:
    names = Sandbox.credential_names(job)
    if os.path.isdir(os.path.join(sandbox, CREDENTIAL_FOLDER)):
        names += [f"{CREDENTIAL_FOLDER}/{name}" for name in os.listdir(os.path.join(sandbox, CREDENTIAL_FOLDER))]
    return [name for name in names if os.path.isfile(os.path.join(sandbox, name))]


def _gpus(machine: Ad) -> list[str]:
    return [name.removeprefix("CUDA") for name in re.findall(r"[^,\s]+", machine.text("AssignedGPUs") or "")]


def _gpu_variables(machine: Ad) -> dict[str, str]:
    """They also hide any GPU that the node has and the slot does not advertise."""
    gpus = _gpus(machine)
    return {
        "_CONDOR_AssignedGPUs": machine.text("AssignedGPUs") or _NO_GPU,
        "CUDA_VISIBLE_DEVICES": ",".join(gpus) or _NO_GPU,
        "NVIDIA_VISIBLE_DEVICES": ",".join(gpus) or "none",
        **({} if gpus else {"GPU_DEVICE_ORDINAL": _NO_GPU}),
    }


def _environment(job: Ad, program: str, machine: Ad, terms: Terms, sandbox: str) -> dict[str, str]:
    environment = jobad.environment(job, program)
    for name in terms.thread_variables:
        environment[name] = environment.get(name) or str(machine.number("Cpus") or 1)
    for name in ("_CONDOR_SCRATCH_DIR", "_CONDOR_JOB_IWD", "TMPDIR", "TEMP", "TMP"):
        environment[name] = SCRATCH
    environment.update(
        APPTAINER_CACHEDIR=SCRATCH,
        SINGULARITY_CACHEDIR=SCRATCH,
        BATCH_SYSTEM="HTCondor",
        _CHIRP_DELAYED_UPDATE_PREFIX=",".join(terms.policy.chirp_attributes),
        _CONDOR_CHIRP_CONFIG=f"{SCRATCH}/.chirp.config",
        _CONDOR_JOB_AD=f"{SCRATCH}/.job.ad",
        _CONDOR_JOB_PIDS="",
        _CONDOR_MACHINE_AD=f"{SCRATCH}/.machine.ad",
        _CONDOR_SLOT=(machine.text("Name") or "").partition("@")[0],
    )
    environment.update(_gpu_variables(machine))
    if terms.xrootd:  # The client counts the time for which it is told to wait.
        environment.setdefault("XRD_REQUESTTIMEOUT", _LONGEST_XROOTD_REQUEST)
    proxy = job.text("x509userproxy")
    if proxy:
        environment["X509_USER_PROXY"] = f"{SCRATCH}/{os.path.basename(proxy)}"
    if os.path.isdir(os.path.join(sandbox, CREDENTIAL_FOLDER)):
        environment["_CONDOR_CREDS"] = f"{SCRATCH}/{CREDENTIAL_FOLDER}"
    if machine.version("CondorVersion") >= (25,):
        # The HPC account's home is not the job's. The node fills in the pid.
        environment.update(HOME=SCRATCH, CONDOR_STARTER_PID="")
    return environment
