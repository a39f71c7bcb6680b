"""The knobs of a node type, and those that limit a whole site."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from condor_hooks.backends import AllocationRequest, PodRequest
from condor_hooks.condor import images, knobs
from condor_hooks.condor.knobs import (
    BOOLEAN,
    PATH,
    TEXT,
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
from condor_hooks.gpu import settings as gpu
from condor_hooks.images import references
from condor_hooks.protocol.gpus import Trials
from condor_hooks.protocol.messages import Resources
from condor_hooks.provision import pod_knobs
from condor_hooks.provision.amounts import AMOUNT, FACTOR, Amount, date
from condor_hooks.provision.records import (
    CONNECTED,
    CORE_HOURS,
    GPU_HOURS,
    GRANT,
    LUMBERJACK,
    SPLIT,
    Size,
    Terms,
    WorkloadKind,
)

MAX_CPUS = 4096
DEMAND, VACUUM, REQUEST, FIXED = "demand", "vacuum", "request", "fixed"
BY_SITE_NAME = "stringListIMember(GLIDEIN_CMSSite, TARGET.DESIRED_Sites) =?= true"
PERIODS = ("day", "week", "month", "quarter", "year")


def _submit_options(text: str) -> tuple[str, ...]:
    words = WORDS.parse(text)
    if any(re.match(r"--clusters?(=|$)|-M(?!$|.*@)", word) for word in words):
        raise ValueError(text)
    # To qsub, -M is a mail address.
    if any(word == "-M" and "@" not in following for word, following in zip(words, (*words[1:], ""))):
        raise ValueError(text)
    return words


def _script(text: str) -> str:
    """People put quotes around a whole value. To Bash, that would be the name of one command with spaces in it."""
    found = re.fullmatch(r""""([^"/$][^"]* [^"]*)"|'([^'/][^']* [^']*)'""", text.strip())
    return (found[1] or found[2]) if found else text


_SCRIPT = KnobType(TEXT.expected, _script, verbatim=True)


def _images(text: str) -> tuple[tuple[str, str], ...]:
    found: dict[str, str] = {}
    for entry in re.findall(r"[^,;\s]+", re.sub(r"\s*=\s*", "=", re.sub(r"[\"']", "", text))):
        name, _, path = (part.rstrip("/") for part in entry.partition("="))
        path = path.lower() if path.lower() == images.DEFAULT else path if "=" in entry else name
        if not re.fullmatch(r"[\w./:@+-]+", name, re.ASCII):
            raise knobs.Mistake(f"{entry!r} has no name of letters, digits and ./:@+-_")
        if not path.startswith("/") and path != images.DEFAULT:
            raise knobs.Mistake(f"{entry!r} has no absolute path")
        if found.setdefault(name, path) != path:
            raise knobs.Mistake(f"{name} has two images")
    return tuple(found.items())


@dataclass(frozen=True)
class NodeType:
    id: str

    node_cpus: int = knob(
        count(1, MAX_CPUS), None, "The cores of a node. The caps and the budget count what an allocation really gets."
    )
    node_memory: int = knob(size("MB", 1 << 20), None, "The memory that jobs can have on a node. It is requested.")
    node_gpus: int = knob(count(0, 64), "0", "The GPUs of a node. They are requested, and the slot advertises them.")
    node_arch: str = knob(one_of("X86_64", "aarch64", "ppc64le"), "X86_64", "The architecture of a node.")
    nodes: int = knob(count(1, 10000), "1", "Whole nodes in each allocation. It is released when all are empty.")
    partition: str = knob(matching(r"(\w[\w.,@-]*)?", "a name"), "", "The partition or queue, if not the default.")
    clusters: tuple[str, ...] = knob(
        list_of(matching(r"\w[\w.-]*", ""), "a list of names"),
        "",
        "Slurm's clusters, if not the login host's own. Of several, Slurm takes the one that starts first.",
    )
    submit_options: tuple[str, ...] = knob(
        KnobType("words, quoted as in a shell, with any clusters left to CLUSTERS", _submit_options),
        "",
        "More options for sbatch or qsub, such as --account=NAME.",
    )
    launcher: str = knob(
        matching(r"[^\n]*", "one line for a shell"),
        "",
        "What starts a command once on each of $NODES nodes, if not srun, pbsdsh, or Cobalt's aprun or mpiexec.",
    )
    lifetime: float = knob(duration(60), "24h", "The time limit of an allocation.")
    drain_period: float = knob(duration(0), "2h", "For this last part of its life an allocation starts no job.")
    max_lost_time: float = knob(
        duration(0),
        "0",
        "An old allocation may evict its jobs in place of a drain, if on average they lose less. If 0, it may not.",
    )
    min_lifetime: float = knob(
        duration(60), "5m", "Before a downtime, allocations are shortened to fit, but not below this."
    )
    backfill_lifetime: float = knob(
        duration(0), "0", "Slurm may cut an allocation's LIFETIME to this, if it then starts sooner. If 0, it may not."
    )
    queue_wait_alarm: float = knob(duration(0), "6h", "A longer wait in the batch queue is an alarm. If 0, none is.")

    policy: str = knob(
        one_of(DEMAND, VACUUM, REQUEST, FIXED),
        DEMAND,
        "Whether idle jobs, the slots' use, the site's REQUESTERS, or nothing asks for allocations.",
    )
    allocations: int = knob(count(0, 10000), "0", "How many allocations are held even when they are empty.")
    max_allocations: int = knob(
        count(0, 10000),
        "10",
        "The most that wait, run and drain at once. The site's value caps all its types together.",
    )
    max_cores: int = knob(count(0, 10**9), "0", "The same for their cores. If 0, there is no such cap.")
    charge_factor: float = knob(FACTOR, "1", "What each core-, node- or GPU-hour of this type costs the BUDGET.")
    idle_timeout: float = knob(duration(1), "10m", "An allocation that no job has used or needed for this long goes.")
    shrink: bool = knob(BOOLEAN, "false", "Slurm: whether an allocation of several NODES gives back its empty ones.")
    scouts: int = knob(count(1, 1000), "2", "Vacuum: how many allocations find out whether there is work.")
    scout_interval: float = knob(duration(1), "1h", "Vacuum: how long after they have found none the next are sent.")
    ramp_threshold: int = knob(
        count(1, 100), "80", "Vacuum: the allocations double while this percentage of cores, memory or GPUs is in use."
    )

    site_name: str = knob(
        matching(r"[\w.-]*", "a name of letters, digits, _, . and -"),
        "",
        "GLIDEIN_CMSSite and GLIDEIN_Site. An allocation keeps the one it was submitted with. If empty, <SITE>.",
    )
    slot_attrs: tuple[tuple[str, str], ...] = knob(knobs.ATTRIBUTES, "", "Attributes for the slots.")
    start: str = knob(knobs.EXPRESSION, BY_SITE_NAME, "Which jobs the slots take, among those that can run there.")
    run_time: str = knob(
        knobs.EXPRESSION,
        "(60 * TARGET.MaxWallTimeMins) ?: TARGET.MaxRuntime ?: TARGET.BatchRuntime ?: TARGET.AllowedJobDuration "
        "?: TARGET.AllowedExecuteDuration",
        "The seconds that a job declares. It starts only where that much is left.",
    )
    cpus: int = knob(count(0, MAX_CPUS), "0", "Cores that a slot advertises, such as 56 on 48. If 0, the node's.")
    memory: int = knob(size("MB"), "0", "Memory that a slot advertises. If 0, the node's.")
    startd_config: str = knob(PATH, "", "A file on the bridge with further HTCondor configuration for the startds.")

    setup: str = knob(
        _SCRIPT,
        "",
        "Bash lines, such as module load, that prepare a login shell for the agent. The site's value also prepares "
        "the batch commands and QUOTA_COMMAND on the login host. Jobs get none of it.",
    )
    python: str = knob(matching(r"[^\n]+", "a command or a path"), "python3", "Python 3.6 or newer on the nodes.")
    scratch: str = knob(
        matching(r"([/$].*)?", "an absolute path, which may use the node's $VARIABLES"),
        "",
        "Where jobs run on a node. It is made if need be, and then removed. If empty, $TMPDIR or else /tmp.",
    )
    prologue: str = knob(
        _SCRIPT,
        "",
        "Bash lines, such as module load, that run on the node before each job, which gets what they export. "
        "On a connected node they run once, before the startd.",
    )
    self_test: str = knob(
        _SCRIPT,
        "",
        "Shell lines, or a script's path on the nodes, that each node runs as a job before it takes any other.",
    )
    self_test_timeout: float = knob(duration(1), "5m", "A node whose self-test lasts longer than this has failed it.")
    container_runtime: str = knob(
        PATH, "", "Apptainer or Singularity on the nodes. If empty, it is sought on the PATH, after SETUP and PROLOGUE."
    )
    binds: tuple[str, ...] = knob(
        list_of(matching(r"/\S*", ""), "a list of /source[:/target[:ro]]"),
        "",
        "Further folders that jobs see, in containers too. They can write there, unless it says ro.",
    )
    unconfined_owners: tuple[str, ...] = knob(
        list_of(matching(r"\w[\w.+-]*(@[\w.-]+)?", ""), "a list of name or name@domain"),
        "",
        "Whose jobs may run on a node that cannot confine them. They can do all that the HPC account can.",
    )
    ssh_to_job: bool = knob(knobs.BOOLEAN, "true", "Whether condor_ssh_to_job and condor_submit -interactive work.")
    default_image: str = knob(PATH, "", "Split: the container image, on the nodes, for jobs that name none.")
    images: tuple[tuple[str, str], ...] = knob(
        KnobType("NAME = /path or NAME = default, separated by commas or lines", _images),
        "",
        "Split: the image on the nodes for each name that jobs may give in SingularityImage or REQUIRED_OS. "
        "A path alone stands for itself. Jobs with other names do not match.",
    )
    registries: tuple[references.Registry, ...] = knob(
        KnobType("a list of host[:port][/path], with http:// before a host that has no TLS", references.registries),
        "",
        "Split: from where the bridge fetches the images that jobs name by docker:// or oras://. "
        "Jobs with other such images do not match.",
    )
    node_starter: str = knob(PATH, "", "Split: a condor_starter on the nodes under which jobs run, if any.")

    gpu_reserved_cpus: int = knob(
        count(0, MAX_CPUS),
        "1",
        "For each idle GPU, jobs that ask for none leave this many cores free, with their share of memory and disk.",
    )
    gpu_prefix: str = knob(gpu.ATTRIBUTE_PREFIX, "CMS", "As CONDOR_HOOKS_GPU_PREFIX on an ordinary host.")
    gpu_runtime_probes: tuple[str, ...] = knob(gpu.PROBES, "", "Programs on the nodes that each try a runtime.")
    gpu_compat_dirs: tuple[str, ...] = knob(gpu.FOLDERS, "", "Forward-compatible drivers on the nodes.")
    gpu_benchmark: tuple[str, ...] = knob(gpu.BENCHMARK, "", "What gives each of a node's GPUs its score.")

    connected: bool = knob(BOOLEAN, "false", "Whether the nodes can reach the pool, and so run a startd of their own.")
    condor_dir: str = knob(PATH, "", "Connected: the folder with HTCondor's sbin. If empty, it is sought on the PATH.")
    startd_image: str = knob(PATH, "", "Connected: a container image, on the nodes, in which the startd runs.")
    max_queue_wait: float = knob(
        duration(1), "3d", "Connected: a token lasts for this plus LIFETIME, so an allocation waits no longer."
    )

    lumberjack: bool = knob(
        BOOLEAN, "false", "Whether each allocation takes a batch of jobs along, and runs it with no contact with home."
    )
    export_run_time: float = knob(
        duration(1), "1h", "Lumberjack: the run time by which a batch is sized, for a job that declares none."
    )

    pod_image: str = knob(pod_knobs.IMAGE, "", "Kubernetes: the pods' image, which has HTCondor and python3.")
    pod_selector: tuple[tuple[str, str], ...] = knob(
        pod_knobs.SELECTOR, "", "Kubernetes: the labels that a pod's host must have, beside its NODE_ARCH."
    )
    pod_tolerations: tuple[tuple[str, str, str], ...] = knob(
        pod_knobs.TOLERATIONS, "", "Kubernetes: the taints that a pod tolerates, as `kubectl taint` writes them."
    )
    pod_gpu_resource: str = knob(pod_knobs.RESOURCE, "nvidia.com/gpu", "Kubernetes: what NODE_GPUS is requested as.")
    pod_disk: int = knob(
        size("GB"), "0", "Kubernetes: a pod's ephemeral storage, and its slot's disk. If 0, whatever is free."
    )
    pod_template: str = knob(
        PATH, "", "Kubernetes: a file on the bridge with a Pod in YAML or JSON, for all else, such as volumes."
    )

    @property
    def pod(self) -> PodRequest | None:
        where = self.pod_template, self.pod_selector, self.pod_tolerations, self.pod_gpu_resource, self.pod_disk >> 20
        return PodRequest(self.pod_image, self.node_arch, *where) if self.pod_image else None

    @property
    def workload(self) -> WorkloadKind:
        return LUMBERJACK if self.lumberjack else CONNECTED if self.connected else SPLIT

    def request(self, lifetime: float, needed: float = 0.0) -> AllocationRequest:
        """`needed` is the lifetime without which the allocation would be of no use to the job that brings it."""
        least = max(self.backfill_lifetime, needed)
        least = least if self.backfill_lifetime and least < lifetime and not self.lumberjack else 0.0
        place = self.partition, ",".join(self.clusters), self.submit_options
        shape = self.nodes, lifetime, self.node_cpus, self.node_gpus
        start = self.python, self.launcher, self.setup, self.prologue
        return AllocationRequest(*shape, *place, *start, self.node_memory >> 20, self.pod, least)

    @property
    def slot(self) -> Resources:
        """What a slot has, until a real one has been seen."""
        return Resources(self.cpus or self.node_cpus, (self.memory or self.node_memory) >> 20, self.node_gpus)

    @property
    def image_paths(self) -> list[str]:
        """Those that IMAGES adds to the default image."""
        return sorted({path for _, path in self.images} - {images.DEFAULT, self.default_image})

    @property
    def gpu_trials(self) -> Trials:
        return gpu.trials(self.gpu_runtime_probes, self.gpu_compat_dirs, self.gpu_benchmark)

    @property
    def cores(self) -> int:
        return self.nodes * self.node_cpus

    @property
    def size(self) -> Size:
        return Size(self.cores, self.nodes, self.nodes * self.node_gpus)


@dataclass(frozen=True)
class Limits:
    # The site's own values of a node type's knobs.
    max_allocations: int
    max_cores: int

    max_submissions: int = knob(count(1, 10000), "20", "The most allocations that one cycle submits.")
    max_job_wait: float = knob(
        duration(0), "0", "Demand: an idle job brings no allocation if others will make room for it within this time."
    )
    max_failures: int = knob(
        count(1, 1000), "8", "A node type stops when its allocations have failed at start-up this often in a row."
    )
    budget: Amount = knob(
        AMOUNT, "0", "What allocations may use in a period, or in a grant. Core-hours by default. If 0, any number."
    )
    budget_period: str = knob(one_of(*PERIODS), "month", "That period, by the calendar in UTC.")
    budget_start: float = knob(date(), "", "The first day of a grant, which takes the place of BUDGET_PERIOD.")
    budget_end: float = knob(date(end=True), "", "The last day of a grant. No allocation runs beyond it.")
    budget_spent: Amount = knob(
        AMOUNT, "0", "What is spent already, by the centre's own count. The bridge adds only what it uses afterwards."
    )
    budget_spent_at: float = knob(
        date(), "", "When that was counted. If empty, when the bridge first reads the figure."
    )
    budget_spread: bool = knob(BOOLEAN, "false", "Whether what is left is spent evenly up to the end.")

    @property
    def terms(self) -> Terms:
        return Terms(
            hours=self.budget.hours,
            unit=self.budget.unit or CORE_HOURS,
            period=GRANT if self.budget_end else self.budget_period,
            start=self.budget_start,
            end=self.budget_end,
            spent=self.budget_spent.hours,
            spent_at=self.budget_spent_at,
            spread=self.budget_spread,
        )

    def contradictions(self, node_types: Iterable[NodeType], has_period: bool) -> Iterator[tuple[str, str]]:
        """Each wrong knob, with what was expected. `has_period` says whether BUDGET_PERIOD is set."""
        terms = self.terms
        if terms.start and not terms.end:
            yield "BUDGET_END", "the grant's last day, since it has a BUDGET_START"
        elif terms.end and not terms.start:
            yield "BUDGET_START", "the grant's first day, since it has a BUDGET_END"
        elif terms.end and terms.end <= terms.start:
            yield "BUDGET_END", "a date after BUDGET_START"
        if terms.end and has_period:
            yield "BUDGET_PERIOD", "no period with BUDGET_START and BUDGET_END, since BUDGET is then the whole grant"
        if not terms.hours and (terms.spent or terms.spread):
            yield "BUDGET", f"an amount, since {'BUDGET_SPENT' if terms.spent else 'BUDGET_SPREAD'} is set"
        elif self.budget_spent.unit not in ("", terms.unit):
            yield "BUDGET_SPENT", f"{terms.unit}, as the BUDGET has"
        if terms.spent_at and terms.spent_at < terms.start:
            yield "BUDGET_SPENT_AT", "no date before BUDGET_START, since the figure is then of an earlier grant"
        if terms.hours and terms.unit == GPU_HOURS and not any(node_type.node_gpus for node_type in node_types):
            yield "BUDGET", "core-hours or node-hours, since no node type has NODE_GPUS"
