"""The knobs of the bridge and of its sites. provision/, staging/ and services/ each have their own."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from condor_hooks.backends import kubernetes
from condor_hooks.backends.registry import BATCH_SYSTEMS
from condor_hooks.condor.knobs import (
    BOOLEAN,
    EXPRESSION,
    PATH,
    WORDS,
    KnobType,
    count,
    duration,
    knob,
    list_of,
    matching,
    one_of,
    size,
)
from condor_hooks.data.settings import TransferSettings
from condor_hooks.images.references import Registry
from condor_hooks.protocol.messages import Policy
from condor_hooks.provision.settings import Limits, NodeType
from condor_hooks.services.settings import ServiceSettings
from condor_hooks.ssh import HOST_PATTERN

PREFIX = "CONDOR_HOOKS_"
NO_HOST = "none"
OWN, JOINED, BOTH = "own", "joined", "both"  # the pools that get a site's ads


def _uid_range(text: str) -> range:
    first, last = map(int, text.split("-"))
    if not 1000 <= first <= last < 2**31:
        raise ValueError(text)
    return range(first, last + 1)


_HOST = matching(HOST_PATTERN, "")
_NAMES = list_of(matching(r"[A-Za-z]\w{0,23}", ""), "a list of short names of letters, digits and _")


@dataclass(frozen=True)
class Site:
    id: str
    types: Mapping[str, NodeType]
    limits: Limits
    staging: TransferSettings
    services: ServiceSettings
    setup: str  # the site's own value of a node type's knob
    type_knobs: tuple[str, ...]  # the names of those that are set for a single node type

    login_hosts: tuple[str, ...] = knob(
        list_of(_HOST, "a list of [user@]host[:port]", least=1),
        None,
        "The login hosts, tried in turn. With none, this is the login host and there is no SSH. Kubernetes needs none.",
    )
    ssh_key: str = knob(PATH, "", "The private key, which only HTCondor's user may read.")
    ssh_known_hosts: str = knob(PATH, "", "The login hosts' keys. A host with an unknown key is refused.")
    ssh_options: tuple[str, ...] = knob(
        WORDS, "", "More options for ssh. A jump host needs -F FILE, with its own key and known hosts."
    )
    totp_secret: str = knob(
        PATH, "", "A file, which only HTCondor's user may read, with the secret of the account's one-time passwords."
    )
    login_command: tuple[str, ...] = knob(
        WORDS, "", "A command that answers the login's prompts. It gets each as an argument, and prints the answer."
    )
    attended_login: bool = knob(BOOLEAN, "false", "Whether only a person logs in, with `condor-hooks login`.")
    login_retry: float = knob(duration(0), "0", "How long after a refused login it is tried again. If 0, never.")
    expiry_warning: float = knob(
        duration(0),
        "0",
        "How long before a certificate or a token expires an alarm is raised. "
        "If 0, a third of its validity, within 3 h to 7 d.",
    )
    link_timeout: float = knob(
        duration(2), "60s", "After this long without an answer, a link is replaced and slots take no jobs."
    )
    directory: str = knob(
        PATH,
        None,
        "A folder on the shared filesystem, by the path under which login and compute nodes see it. "
        "Kubernetes needs none.",
    )
    mounted_directory: str = knob(PATH, "", "That folder's path on the bridge, if it is mounted. Else SFTP is used.")

    batch_system: str = knob(one_of(*BATCH_SYSTEMS, kubernetes.NAME), "slurm", "What starts the allocations.")
    kubeconfig: str = knob(
        PATH, "", "Kubernetes: a file that only HTCondor's user may read. If empty, the account of the bridge's pod."
    )
    namespace: str = knob(
        matching(r"([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)?", "a name of small letters, digits and -"),
        "",
        "Kubernetes: where the pods go. If empty, the namespace of the kubeconfig's context or of that account.",
    )
    batch_poll_interval: float = knob(duration(0.1), "20s", "How often it is asked. Each time is one cycle.")
    node_types: tuple[str, ...] = knob(
        _NAMES, "DEFAULT", "The kinds of node. A job that matches several has the first that the caps allow."
    )
    schedds: tuple[str, ...] = knob(
        list_of(matching(r"\w[\w.@:-]*", ""), "a list of schedds' names"),
        "",
        "Whose idle jobs count as demand. If empty, those of all schedds in the pool.",
    )
    demand_constraint: str = knob(EXPRESSION, "true", "Which jobs count. The others use a free slot, but cause none.")
    min_idle_time: float = knob(duration(0), "1m", "A job counts once other slots have had this long to take it.")
    queue_poll_interval: float = knob(duration(0.1), "1m", "How often idle jobs and requests are read.")
    requesters: tuple[str, ...] = knob(
        list_of(
            matching(r"[\w.+/-]+@[\w.-]+(?<!@unmapped)(?<!@unmappeduser)", ""), "a list of authenticated user@domain"
        ),
        "",
        "Whose requests the POLICY request follows, by the identity that the collector gives them.",
    )
    request_timeout: float = knob(duration(1), "15m", "A frontend's request expires unless it is renewed so often.")

    heartbeat_interval: float = knob(
        duration(0.1), "20s", "How often a node reports, with its jobs' usage and the ends of their output."
    )
    usage_interval: float = knob(duration(1), "5m", "How often a starter passes its job's usage on to the schedd.")
    heartbeat_timeout: float = knob(
        duration(1), "5m", "A node that is silent for this long while the link works is lost, and its jobs rerun."
    )
    lease: float = knob(duration(1), "2h", "A node that hears nothing from the bridge for this long stops.")
    takeover_timeout: float = knob(
        duration(0), "4h", "How long after a reboot of the bridge a job can take over its run. 0 ends all such runs."
    )
    max_node_failures: int = knob(count(1, 10**6), "8", "A node that fails this many jobs in a row rests.")
    node_rest: float = knob(duration(1), "30m", "How long it rests. One more failure then rests it again.")

    collector: str = knob(
        matching(r"[^\n$]*", "a list of host[:port]"), "", "The pool that the slots join, if not the bridge's own."
    )
    token_directory: str = knob(PATH, "", "A folder with that pool's IDTOKEN, which only root may read.")
    ccb: bool = knob(BOOLEAN, "true", "Whether the other pool reaches the slots through its collector's CCB.")
    query_token_directory: str = knob(
        PATH, "", "A folder, which only HTCondor's user may read, with a token for a pool that lets no stranger read."
    )
    signing_key: str = knob(
        PATH, "", "Connected: the key that signs the allocations' tokens. The collector has it under the same name."
    )
    trust_domain: str = knob(
        matching(r"[^\s,]*", "a name"), "", "Connected: the pool's TRUST_DOMAIN, if it is not the bridge's own."
    )

    export_schedd: str = knob(
        matching(r"(\w[\w.@:-]*)?", "a schedd's name"), "", "Lumberjack: the schedd whose jobs are exported."
    )
    export_host: str = knob(
        matching(f"({HOST_PATTERN})?", "[user@]host[:port]"),
        "",
        "Lumberjack: where ssh finds that schedd's host, whose key is in SSH_KNOWN_HOSTS. If empty, root on that host.",
    )
    export_key: str = knob(PATH, "", "Lumberjack: the private key for that host. If empty, SSH_KEY.")
    export_timeout: float = knob(
        duration(1), "14d", "Lumberjack: a job that has not come home after this long is idle again."
    )

    enforce_memory: bool = knob(BOOLEAN, "true", "Whether a job that uses more than its slot's memory is held.")
    enforce_disk: bool = knob(
        BOOLEAN, "true", "Whether a job that uses more than its request_disk is held while the node still has room."
    )
    chirp_attrs: tuple[str, ...] = knob(
        list_of(matching(r"[\w*]+", ""), "a list of names, with * for any text"),
        "Chirp*",
        "The job attributes that condor_chirp may set.",
    )
    tail_size: int = knob(size("B"), "2KB", "How much new stdout and stderr each report brings for condor_tail.")
    output_allowance: int = knob(size("MB"), "20GB", "By how much a job's output may exceed its request_disk.")
    max_output_files: int = knob(count(2, 10**7), "100000", "How many files and folders a job may return.")
    cache_size: int = knob(
        size("GB"), "100GB", "The most that images from REGISTRIES and common input files take up in DIRECTORY."
    )
    max_report_size: int = knob(size("MB"), "16MB", "The largest report from a node that is read.")

    advertise: str = knob(
        one_of(BOTH, OWN, JOINED, "none"),
        BOTH,
        "Which pools get the site's ads: the bridge's, or the one of COLLECTOR.",
    )
    quota_command: tuple[str, ...] = knob(
        WORDS, "", "What shows the disk quota on the login host, such as mmlsquota -Y or lfs quota. If empty, df."
    )
    quota: int = knob(size("GB"), "0", "The disk quota, where that command prints none or a larger one.")
    quota_interval: float = knob(duration(1), "10m", "How often it is run.")

    @property
    def has_link(self) -> bool:
        return self.login_hosts != (NO_HOST,)

    @property
    def has_pods(self) -> bool:
        return self.batch_system == kubernetes.NAME

    @property
    def export_login_host(self) -> str:
        return self.export_host or f"root@{self.export_schedd.rpartition('@')[2]}"

    @property
    def registries(self) -> list[Registry]:
        return [entry for kind in self.types.values() if kind.workload.slots_on_bridge for entry in kind.registries]

    def node_type(self, name: str) -> NodeType:
        """An allocation can outlast its node type, and then drains under the knobs of the first."""
        return self.types.get(name) or next(iter(self.types.values()))

    def knob_name(self, node_type: NodeType, name: str) -> str:
        """The full name of the knob from which a node type has this value."""
        own = type_prefix(self.id, node_type.id) + name
        return own if own in self.type_knobs else site_prefix(self.id) + name

    def own_knob(self, node_type: NodeType, name: str) -> str:
        """The full name of the knob that changes this value for this node type alone."""
        return type_prefix(self.id, node_type.id) + name if len(self.types) > 1 else self.knob_name(node_type, name)

    def starter_updates(self, node_type: NodeType) -> int:
        """The most in one job's life. Each costs the starter file descriptors, which it never closes."""
        return int(node_type.lifetime / self.usage_interval)

    def policy(self, node_type: NodeType) -> Policy:
        return Policy(
            prologue=node_type.prologue,
            default_image=node_type.default_image,
            binds=list(node_type.binds),
            starter=node_type.node_starter,
            enforce_memory=self.enforce_memory,
            output_allowance=self.output_allowance,
            max_files=self.max_output_files,
            tail_bytes=self.tail_size,
            chirp_attributes=list(self.chirp_attrs),
        )


@dataclass(frozen=True)
class Bridge:
    hpc_sites: Mapping[str, Site]
    thread_variables: tuple[str, ...]
    condor_ids: str
    own_collector: str
    own_token_directory: str
    log_directory: str

    sites: tuple[str, ...] = knob(_NAMES, "", "The HPC sites that this bridge serves.")
    command: str = knob(PATH, "/usr/local/bin/condor-hooks", "Where the condor-hooks command is installed.")
    bridge_name: str = knob(
        matching(r"(\w[\w.-]{0,99})?", "a name of letters, digits, _, . and -"),
        "",
        "What sets this bridge's files and allocations apart from another's. If empty, the host's full name.",
    )
    job_uids: range = knob(
        KnobType("a range FIRST-LAST, from 1000 up", _uid_range),
        "1900000000-1900999999",
        "User and group ids for jobs on the bridge, one for each core. They need no accounts and must have none.",
    )
    state_dir: str = knob(
        matching(r"(/[\w.+-]+)+/?", "an absolute path without spaces or quotes"),
        "/var/lib/condor-hooks",
        "The daemons' state and the jobs' sandboxes, on a local filesystem with POSIX ACLs.",
    )

    apptainer: str = knob(
        matching(r"[\w.+-]+|/[^\n]+", "a command or an absolute path"),
        "apptainer",
        "Apptainer on the bridge, which converts the images from a site's REGISTRIES.",
    )

    monitor_interval: float = knob(duration(0.1), "30s", "How often ads, metrics and alarms are renewed.")
    metrics_port: int = knob(count(0, 65535), "0", "The port on 127.0.0.1 that serves Prometheus. If 0, none.")
    metrics_file: str = knob(
        matching(r"(/[^\n]*\.prom)?", "an absolute path that ends in .prom"),
        "",
        "A file for node_exporter's textfile collector, in a folder that HTCondor's user can write.",
    )
    webhook: str = knob(
        matching(r"(https?://[^\s/]\S*|/[^\n]*)?", "an http or https URL, or an absolute path"),
        "",
        "Where alarms are posted. A secret URL belongs in a file that only HTCondor's user may read.",
    )
    alarm_delay: float = knob(duration(0), "2m", "How long trouble lasts before it is an alarm, and its end likewise.")
    alarm_percent: int = knob(count(1, 100), "90", "The share of a budget or a disk quota that raises an alarm.")

    @property
    def daemon_dir(self) -> Path:
        return Path(self.state_dir, "bridge")

    @property
    def slots_dir(self) -> Path:
        return Path(self.state_dir, "slots")

    @property
    def slot_logs(self) -> Path:
        return Path(self.log_directory, "condor-hooks")

    @property
    def lock(self) -> Path:
        return self.daemon_dir / "lock"

    @property
    def socket(self) -> Path:
        return self.daemon_dir / "socket"

    @property
    def slot_list(self) -> Path:
        return self.daemon_dir / "slots"

    @property
    def pinned_knobs(self) -> Path:
        return self.daemon_dir / "pinned"

    @property
    def statistics(self) -> Path:
        return self.daemon_dir / "statistics.json"

    @property
    def links_dir(self) -> Path:
        return self.daemon_dir / "links"

    def rendezvous(self, site: Site, parent: str) -> str:
        """This bridge's own folder for a site, below the site's directory or its mount."""
        return posixpath.join(parent, f"{self.bridge_name}.{site.id}")


def site_prefix(site: str) -> str:
    return f"{PREFIX}SITE_{site}_"


def type_prefix(site: str, node_type: str) -> str:
    return f"{site_prefix(site)}TYPE_{node_type}_"
