"""The bridge's knobs."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from condor_hooks import Error
from condor_hooks.condor import knobs
from condor_hooks.condor.knobs import BOOLEAN, PATH, TEXT, WORDS, Kind, count, duration, knob, list_of, matching, size
from condor_hooks.rendezvous.messages import AgentSettings, Policy

PREFIX = "CONDOR_HOOKS_"
MAX_CPUS = 4096
_MAX_STARTER_UPDATES = 15000
# condor_master's own knobs for the two daemons.
_MASTER_KNOBS = [
    PREFIX + daemon + ending for daemon in ("BRIDGE", "SLOTS") for ending in ("", "_ARGS", "_ENVIRONMENT", "_LOG")
]


def _uid_range(text: str) -> range:
    first, last = map(int, text.split("-"))
    if not 1000 <= first <= last < 2**31:
        raise ValueError(text)
    return range(first, last + 1)


def _submit_options(text: str) -> tuple[str, ...]:
    words = WORDS.parse(text)
    if any(word.startswith(("-M", "--cluster=", "--clusters")) for word in words):
        raise ValueError(text)
    return words


_HOST = matching(r"(\w[\w.@-]*@)?\w[\w.-]*(:\d{1,5})?", "")


@dataclass(frozen=True)
class Site:
    id: str

    login_hosts: tuple[str, ...] = knob(
        list_of(_HOST, "a list of [user@]host[:port]", least=1), None, "The login hosts, tried in turn."
    )
    ssh_key: str = knob(PATH, "", "The private key, which only HTCondor's user may read.")
    ssh_known_hosts: str = knob(PATH, "", "The login hosts' keys. A host with an unknown key is refused.")
    ssh_options: tuple[str, ...] = knob(
        WORDS, "", "More options for ssh. A jump host needs -F FILE, with its own key and known hosts."
    )
    link_timeout: float = knob(
        duration(2), "60s", "After this long without an answer, a link is replaced and slots take no jobs."
    )
    directory: str = knob(
        PATH, None, "A folder on the shared filesystem, by the path under which login and compute nodes see it."
    )
    mounted_directory: str = knob(PATH, "", "That folder's path on the bridge, if it is mounted. Else SFTP is used.")

    allocations: int = knob(count(0, 10000), "1", "How many allocations to hold. Surplus ones finish their jobs.")
    nodes: int = knob(count(1, 10000), "1", "Whole nodes in each allocation.")
    lifetime: float = knob(duration(60), "24h", "The time limit of an allocation.")
    submit_options: tuple[str, ...] = knob(
        Kind("words, quoted as in a shell, without --clusters", _submit_options),
        "",
        "More options for sbatch, such as --account=NAME --partition=NAME.",
    )
    batch_poll_interval: float = knob(duration(0.1), "20s", "How often the batch system is asked.")

    python: str = knob(matching(r"[^\n]+", "a command or a path"), "python3", "Python 3.6 or newer on the nodes.")
    scratch: str = knob(
        matching(r"([/$].*)?", "an absolute path, which may use the node's $VARIABLES"),
        "",
        "Where jobs run on a node. If empty, $TMPDIR or else /tmp.",
    )
    heartbeat_interval: float = knob(
        duration(0.1), "20s", "How often a node reports, with its jobs' usage and the ends of their output."
    )
    usage_interval: float = knob(duration(1), "5m", "How often a starter passes its job's usage on to the schedd.")
    heartbeat_timeout: float = knob(
        duration(1), "5m", "A node that is silent for this long while the link works is lost, and its jobs rerun."
    )
    lease: float = knob(duration(1), "2h", "A node that hears nothing from the bridge for this long stops.")
    max_node_failures: int = knob(count(1, 10**6), "8", "A node that fails this many jobs in a row rests.")
    node_rest: float = knob(duration(1), "30m", "How long it rests. One more failure then rests it again.")

    collector: str = knob(
        matching(r"[^\n$]*", "a list of host[:port]"), "", "The pool that the slots join, if not the bridge's own."
    )
    token_directory: str = knob(PATH, "", "A folder with that pool's IDTOKEN, which only root may read.")
    ccb: bool = knob(BOOLEAN, "true", "Whether the other pool reaches the slots through its collector's CCB.")
    slot_attrs: tuple[tuple[str, str], ...] = knob(
        knobs.ATTRIBUTES, "", "Attributes for the slots. Unless set here, GLIDEIN_CMSSite is the site's name."
    )
    start: str = knob(
        knobs.EXPRESSION,
        "stringListIMember(GLIDEIN_CMSSite, TARGET.DESIRED_Sites) =?= true",
        "Which jobs the slots take, among those that can run there.",
    )
    cpus: int = knob(count(0, MAX_CPUS), "0", "Cores that a slot advertises. If 0, the node's.")
    memory: int = knob(size("MB"), "0", "Memory that a slot advertises. If 0, the node's.")
    startd_config: str = knob(PATH, "", "A file with further HTCondor configuration for the slots' startds.")

    prologue: str = knob(
        TEXT, "", "Bash lines that run on the node before each job, such as module load. The job gets what they export."
    )
    container_runtime: str = knob(
        PATH, "", "Apptainer or Singularity on the nodes. If empty, it is sought on the PATH."
    )
    default_image: str = knob(PATH, "", "The container image, on the nodes, for jobs that name none.")
    binds: tuple[str, ...] = knob(
        list_of(matching(r"/\S*", ""), "a list of /source[:/target[:ro]]"), "", "Bind mounts for containers."
    )
    node_starter: str = knob(PATH, "", "A condor_starter on the nodes under which jobs run. If empty, none is used.")
    enforce_memory: bool = knob(BOOLEAN, "true", "Whether a job that uses more than its slot's memory is held.")
    chirp_attrs: tuple[str, ...] = knob(
        list_of(matching(r"[\w*]+", ""), "a list of names, with * for any text"),
        "Chirp*",
        "The job attributes that condor_chirp may set.",
    )
    tail_size: int = knob(size("B"), "2KB", "How much new stdout and stderr each report brings for condor_tail.")
    output_allowance: int = knob(size("MB"), "20GB", "By how much a job's output may exceed its request_disk.")
    max_output_files: int = knob(count(2, 10**7), "100000", "How many files and folders a job may return.")
    max_report_size: int = knob(size("MB"), "16MB", "The largest report from a node that is read.")

    @property
    def starter_updates(self) -> int:
        """The most in one job's life. Each costs the starter a file descriptor, which it never closes."""
        return int(self.lifetime / self.usage_interval)

    @property
    def agent_settings(self) -> AgentSettings:
        return AgentSettings(self.heartbeat_interval, self.lease, self.scratch, self.container_runtime)

    @property
    def policy(self) -> Policy:
        return Policy(
            prologue=self.prologue,
            default_image=self.default_image,
            binds=list(self.binds),
            starter=self.node_starter,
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

    sites: tuple[str, ...] = knob(
        list_of(matching(r"[A-Za-z]\w{0,23}", ""), "a list of short names of letters, digits and _"),
        "",
        "The HPC sites that this bridge serves.",
    )
    command: str = knob(PATH, "/usr/local/bin/condor-hooks", "Where the condor-hooks command is installed.")
    bridge_name: str = knob(
        matching(r"(\w[\w.-]{0,99})?", "a name of letters, digits, _, . and -"),
        "",
        "What sets this bridge's files and allocations apart from another's. If empty, the host's full name.",
    )
    job_uids: range = knob(
        Kind("a range FIRST-LAST, from 1000 up", _uid_range),
        "1900000000-1900999999",
        "User and group ids for jobs on the bridge, one for each core. They need no accounts and must have none.",
    )
    state_dir: str = knob(
        matching(r"(/[\w.+-]+)+/?", "an absolute path without spaces or quotes"),
        "/var/lib/condor-hooks",
        "The daemons' state and the jobs' sandboxes, on a local filesystem with POSIX ACLs.",
    )

    @property
    def daemon_dir(self) -> Path:
        return Path(self.state_dir, "bridge")

    @property
    def slots_dir(self) -> Path:
        return Path(self.state_dir, "slots")

    @property
    def socket(self) -> Path:
        return self.daemon_dir / "socket"

    @property
    def slot_list(self) -> Path:
        return self.daemon_dir / "slots"

    def rendezvous(self, site: Site, parent: str) -> str:
        """This bridge's own folder for a site, below the site's directory or its mount."""
        return posixpath.join(parent, f"{self.bridge_name}.{site.id}")


def site_prefix(site: str) -> str:
    return f"{PREFIX}SITE_{site}_"


def load(config: Mapping[str, str]) -> Bridge:
    """The settings, or an Error with one line for each knob that is wrong."""
    problems: list[str] = []
    values = knobs.load(Bridge, PREFIX, config, problems)
    ids = values["sites"] = tuple(dict.fromkeys(name.upper() for name in values.get("sites", ())))
    sites = {site: knobs.load(Site, site_prefix(site), config, problems) for site in ids}
    known = [*_MASTER_KNOBS, *knobs.names(Bridge, PREFIX)]
    known += [name for site in ids for name in knobs.names(Site, site_prefix(site))]
    unlisted = _of_unlisted_sites(config, known)
    problems += [
        f"{name} = {config[name]!r}: expected the site {site} in {PREFIX}SITES" for name, site in unlisted.items()
    ]
    problems += knobs.unknown({name: config[name] for name in config if name not in unlisted}, PREFIX, known)
    if problems:
        raise Error("\n".join(problems))
    values["bridge_name"] = values["bridge_name"] or config.get("FULL_HOSTNAME", "bridge")
    bridge = Bridge(
        hpc_sites={site: Site(id=site, **sites[site]) for site in ids},
        thread_variables=tuple(re.findall(r"\w+", config.get("STARTER_NUM_THREADS_ENV_VARS", ""))),
        condor_ids=config.get("CONDOR_IDS") or os.environ.get("CONDOR_IDS", ""),
        **values,
    )
    problems = [problem for site in bridge.hpc_sites.values() for problem in _contradictions(site)]
    if problems:
        raise Error("\n".join(problems))
    return bridge


def _of_unlisted_sites(config: Mapping[str, str], known: list[str]) -> dict[str, str]:
    pattern = re.compile(site_prefix(r"(\w+?)") + "(?:" + "|".join(knobs.names(Site, "")) + ")")
    found = {name: match.group(1) for name in config if name not in known and (match := pattern.fullmatch(name))}
    # A misspelt knob of a listed site can end like another knob.
    return {name: site for name, site in found.items() if site_prefix(site.split("_")[0]) + "LEASE" not in known}


def _contradictions(site: Site) -> list[str]:
    prefix, problems = site_prefix(site.id), []
    for name, seconds in (("HEARTBEAT_TIMEOUT", site.heartbeat_timeout), ("LEASE", site.lease)):
        if seconds < 3 * site.heartbeat_interval:
            least = f"{3 * site.heartbeat_interval:g} s"
            problems.append(f"{prefix}{name} = {seconds:g}: expected at least three heartbeat intervals, {least}")
    if site.starter_updates > _MAX_STARTER_UPDATES:
        least = f"{site.lifetime / _MAX_STARTER_UPDATES:.0f} s"
        problems.append(
            f"{prefix}USAGE_INTERVAL = {site.usage_interval:g}: expected at least {least} for this LIFETIME"
        )
    if site.token_directory and not site.collector:
        problems.append(f"{prefix}TOKEN_DIRECTORY = {site.token_directory!r}: expected {prefix}COLLECTOR with it")
    return problems
