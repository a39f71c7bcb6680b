"""Resolves the starter's ads into a manifest, doing what an ordinary starter does before it runs a job."""

from __future__ import annotations

import os
import re

from condor_hooks.common.errors import Error
from condor_hooks.condor import jobad
from condor_hooks.condor.jobad import Ad
from condor_hooks.data import owners, prefixes
from condor_hooks.hook.calls import Terms
from condor_hooks.hook.sandbox import STAND_IN
from condor_hooks.protocol import disk_request
from condor_hooks.protocol.messages import (
    IDENTITY,
    RESERVED,
    RESULT,
    SCRATCH,
    Job,
    JobServices,
    TransferResult,
    UrlTransfers,
    is_queued_url,
)
from condor_hooks.protocol.tunnel import CVMFS, FRONTIER

CREDENTIAL_FOLDER = ".condor_creds"
_SENT = {".job.ad", ".machine.ad", CREDENTIAL_FOLDER}  # the reserved names that the node does get
_NO_GPU = "10000"  # HTCondor gives this to a job without GPUs.


def resolve(job: Ad, machine: Ad, terms: Terms, sandbox: str, inputs: dict[str, TransferResult]) -> Job:
    _check_inputs(job)
    outputs = job.text("TransferOutput")
    core_size = job.number("CoreSize") or 0
    stdin = job.text("In") or os.devnull
    # As prepare.sh has named them for the starter.
    out, err = (job.text(f"Original{name}") or job.text(name) or os.devnull for name in ("Out", "Err"))
    services = _needed_services(job, terms.supplies) if terms.supplies else None
    stdout = "" if out == os.devnull else "_condor_stdout"
    stderr = "" if err == os.devnull else "_condor_stdout" if err == out else "_condor_stderr"
    streamed = [name for name, flag in ((stdout, "StreamOut"), (stderr, "StreamErr")) if name and job.flag(flag, False)]
    return Job(
        executable=_executable(job),
        arguments=jobad.arguments(job),
        environment={**_environment(job, machine, terms, sandbox), **(services.environment if services else {})},
        stdin="" if stdin == os.devnull else os.path.basename(stdin),
        stdout=stdout,
        stderr=stderr,
        append=not job.flag("EraseOutputAndErrorOnRestart", True),
        outputs=None if outputs is None else _outputs(outputs),
        output_on_stop=job.text("WhenToTransferOutput") == "ON_EXIT_OR_EVICT",
        credentials=_credentials(job, sandbox),
        kill_signal=job.text("KillSig") or str(job.number("KillSig") or "SIGTERM"),
        core_size=None if core_size < 0 else core_size,
        memory_mb=machine.number("Memory") or 0,
        disk_kb=machine.number("Disk") or 0,
        image=_image(job, sandbox),
        policy=terms.policy,
        routes=_url_transfers(job, terms, inputs) if terms.storage is not None or inputs else None,
        supplies=services,
        gpus=_gpus(machine) or None,
        disk_limit_kb=machine.number("Disk") if terms.limits_disk and disk_request.is_stated(job.number) else None,
        hint_interactive=job.flag("InteractiveJob", False) or None,
        hint_streamed=streamed or None,
    )


def identity(job: Ad) -> dict[str, str]:
    """The attributes that say whose the job is. Take them from the hook's copy of the ad, which no input replaces."""
    return {name: text for name in (*IDENTITY, *owners.ATTRIBUTES) if (text := job.text(name))}


def _needed_services(job: Ad, offered: JobServices) -> JobServices:
    """Every job is told where the services are. The node tries and mounts only those that it needs."""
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
        if not is_queued_url(url):
            return url
        scheme, _, host, path = [*url.split("/", 3), ""][:4]
        allowed = prefixes.parse(" ".join(terms.storage or ()))
        return f"scp://{prefixes.admit(f'{scheme}//{host}/{path}', allowed, is_output=True).host}/{path}"

    return UrlTransfers(
        terms.checksum, inputs, admitted(destination), {name: admitted(remaps[name]) for name in remaps}
    )


def _executable(job: Ad) -> str:
    command = job.text("Cmd")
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


def _outputs(listed: str) -> list[str]:
    names = [name.strip() for name in listed.split(",") if name.strip()]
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


def _credentials(job: Ad, sandbox: str) -> list[str]:
    names = [os.path.basename(job.text(attribute) or "") for attribute in ("x509userproxy", "ScitokensFile")]
    if os.path.isdir(os.path.join(sandbox, CREDENTIAL_FOLDER)):
        names += [f"{CREDENTIAL_FOLDER}/{name}" for name in os.listdir(os.path.join(sandbox, CREDENTIAL_FOLDER))]
    return [name for name in names if os.path.isfile(os.path.join(sandbox, name))]


def _gpus(machine: Ad) -> list[str]:
    return [name.removeprefix("CUDA") for name in re.findall(r"[^,\s]+", machine.text("AssignedGPUs") or "")]


def _environment(job: Ad, machine: Ad, terms: Terms, sandbox: str) -> dict[str, str]:
    environment = jobad.environment(job)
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
    if gpus := _gpus(machine):
        environment.update(_CONDOR_AssignedGPUs=machine.text("AssignedGPUs") or "", CUDA_VISIBLE_DEVICES=",".join(gpus))
    elif machine.number("TotalGPUs"):
        environment["CUDA_VISIBLE_DEVICES"] = _NO_GPU
    proxy = job.text("x509userproxy")
    if proxy:
        environment["X509_USER_PROXY"] = f"{SCRATCH}/{os.path.basename(proxy)}"
    if os.path.isdir(os.path.join(sandbox, CREDENTIAL_FOLDER)):
        environment["_CONDOR_CREDS"] = f"{SCRATCH}/{CREDENTIAL_FOLDER}"
    series = re.search(r"\d+", machine.text("CondorVersion") or "")
    if series and int(series.group()) >= 25:
        # The HPC account's home is not the job's. The node fills in the pid.
        environment.update(HOME=SCRATCH, CONDOR_STARTER_PID="")
    return environment
