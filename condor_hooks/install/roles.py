"""What a host can be, and which of the shipped files each role needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from condor_hooks.common.errors import Error

SHARE = Path(__file__).parents[1] / "share"
DROP_INS = SHARE / "etc/condor/config.d"
SITE_FILES = Path(__file__).with_name("site_files")
_COMMAND = "CONDOR_HOOKS_COMMAND"
_UPGRADE = "50-condor-hooks-upgrade.conf"


def _all_in(*folders: str) -> tuple[str, ...]:
    return tuple(f"{folder}/{path.name}" for folder in folders for path in sorted(SHARE.glob(f"{folder}/*")))


@dataclass(frozen=True)
class Role:
    name: str
    purpose: str
    drop_in: str  # which no other role has, so it shows that this one is installed
    then: str  # the commands that make HTCondor take it
    other_drop_ins: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()  # below SHARE
    data: tuple[str, ...] = ()
    rendered: tuple[str, ...] = ()  # the drop-ins that another command writes from the role's knobs
    program_knobs: tuple[str, ...] = ()  # which name what HTCondor runs
    # HTCondor's own knobs that the drop-in adds to, each with a part of what it adds.
    additions: Mapping[str, str] = field(default_factory=dict)

    @property
    def file_names(self) -> list[str]:
        return [Path(name).name for name in (self.drop_in, *self.other_drop_ins, *self.programs, *self.data)]

    @property
    def site_file(self) -> Path | None:
        """A role without knobs has none."""
        path = SITE_FILES / f"{self.name}.conf"
        return path if path.exists() else None


BRIDGE = Role(
    "bridge",
    "makes slots of a supercomputer's nodes",
    "50-condor-hooks-bridge.conf",
    "condor-hooks check && condor_reconfig",
    other_drop_ins=("50-condor-hooks-accounting.conf", _UPGRADE),
    data=_all_in("print_formats", "monitoring", "k8s"),
    program_knobs=(_COMMAND,),
    additions={"DAEMON_LIST": "CONDOR_HOOKS_BRIDGE"},
)
CE = Role(
    "ce",
    "routes the jobs of an HTCondor-CE, or of another JobRouter",
    "50-condor-hooks-routes.conf",
    "condor-hooks routes render",
    programs=("job_router_routes/peer_cron", "job_router_routes/peer_gridmanager", "job_router_routes/token_plugin"),
    rendered=("zz-condor-hooks-routes.conf", "zz-condor-hooks-pool.conf"),
)
EXECUTE = Role(
    "execute",
    "gives the jobs of an execute host scp:// and sftp://",
    "50-condor-hooks-scp.conf",
    "condor-hooks check && condor_restart -peaceful -startd",
    programs=("file_transfer_plugins/scp_plugin",),
    program_knobs=(_COMMAND, "CONDOR_HOOKS_SCP_PLUGIN"),
    additions={"FILETRANSFER_PLUGINS": "$(CONDOR_HOOKS_SCP_PLUGIN)"},
)
GPU = Role(
    "gpu",
    "describes the NVIDIA GPUs of an execute host",
    "50-condor-hooks-gpu.conf",
    "condor-hooks check && condor_restart -peaceful -startd",
    programs=("startd_cron/gpu_probe",),
    program_knobs=(_COMMAND, "CONDOR_HOOKS_GPU_SCRIPT"),
)
ACCESS_POINT = Role(
    "access-point",
    "matches GPU jobs with devices, and records where jobs ran",
    "50-condor-hooks-gpu-jobs.conf",
    "condor-hooks check && condor_reconfig",
    other_drop_ins=("50-condor-hooks-report.conf",),
    data=_all_in("print_formats"),
    additions={
        "SYSTEM_JOB_MACHINE_ATTRS": "CondorHooksSite",
        "JOB_TRANSFORM_NAMES": "CondorHooksGPUs",
        "SUBMIT_REQUIREMENT_NAMES": "CondorHooksGPUs",
    },
)
CENTRAL_MANAGER = Role(
    "central-manager",
    "admits connected nodes, and can revoke them",
    "50-condor-hooks-collector.conf",
    "condor-hooks check && condor_restart -collector",
    additions={"ALLOW_ADVERTISE_STARTD": "*@condor-hooks", "COLLECTOR_REQUIREMENTS": "AuthenticatedIdentity"},
)
XROOTD = Role(
    "xrootd",
    "runs a regional xrootd redirector",
    "50-condor-hooks-xrootd.conf",
    "condor-hooks check --knobs && condor_reconfig",
    other_drop_ins=(_UPGRADE,),
    program_knobs=(_COMMAND,),
    additions={"DAEMON_LIST": "CONDOR_HOOKS_XROOTD_DAEMON"},
)
PILOT = Role(
    "pilot",
    "keeps I/O-bound payloads off a pilot that a peer has sent on",
    "95-condor-hooks-pilot.conf",
    "condor-hooks check && condor_reconfig",
    additions={"START": "CondorHooksReroutedFrom"},
)
ROLES = {role.name: role for role in (BRIDGE, CE, EXECUTE, GPU, ACCESS_POINT, CENTRAL_MANAGER, XROOTD, PILOT)}
_OTHER_NAMES = {"ap": ACCESS_POINT, "cm": CENTRAL_MANAGER, "ep": EXECUTE}


def named(words: list[str]) -> list[Role]:
    text = " ".join(words).lower().replace("_", "-").replace(",", " ")
    for name in ROLES:
        text = text.replace(name.replace("-", " "), name)
    known = {**ROLES, **_OTHER_NAMES}
    for word in text.split():
        if word not in known:
            raise Error(f"there is no role {word!r}: choose from {', '.join(ROLES)}")
    return [*{known[word].name: known[word] for word in text.split()}.values()]
