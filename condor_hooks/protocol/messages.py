"""What the bridge and a node tell each other.

Orders and reports are whole states, not events: the newest one makes up for any that were lost.
The names of the fields are the wire format, and cannot change. capabilities.py says how to add a field.
Text that stands for bytes, such as a file name, is UTF-8 with surrogate escapes.
"""

from typing import Dict, List, NamedTuple, Optional

from condor_hooks.protocol.capabilities import AgentInfo
from condor_hooks.protocol.gpus import Survey, Trials
from condor_hooks.protocol.life_cycle import Checkpointing, Exit, HoldCode, Script, Success

# HTCondor's own stand-in for a scratch directory whose path is not known yet.
SCRATCH = "#CoNdOrScRaTcHdIr#"
RESULT = ".job.ad.out"  # The starter reads from this file in the sandbox how the job has ended.
# That file, and HTCondor's own, which an ordinary slot does not return either.
RESERVED = (
    ".chirp.config",
    ".condor_creds",
    ".execution_overlay.ad",
    ".job.ad",
    RESULT,
    ".machine.ad",
    ".update.ad",
    ".update.ad.tmp",
)

# How an attempt ended.
EXITED = "exited"  # The job ran and exited with `code`.
SIGNALLED = "signalled"  # The job ran and signal `code` ended it.
HOLD = "hold"  # Something is wrong with the job.
RETRY = "retry"  # Something is wrong with the node, so the job should run again.
STOPPED = "stopped"  # The orders said to stop the job.
KINDS = (EXITED, SIGNALLED, HOLD, RETRY, STOPPED)

CHECKPOINT_PLACES = 3  # One file may be read, one is the newest, and one is being written.

# What an attempt goes through on a split node.
RECEIVED, STARTED, ENDED, PACKED = NODE_STEPS = ("received", "started", "ended", "packed")
# The attributes of a job that say whose it is.
IDENTITY = (
    "Owner",
    "AcctGroup",
    "RoutedBy",
    "x509userproxysubject",
    "x509UserProxyVOName",
    "x509UserProxyFirstFQAN",
    "AuthTokenIssuer",
    "AuthTokenSubject",
    "AuthTokenGroups",
    "orig_AuthTokenIssuer",
    "orig_AuthTokenSubject",
    "orig_AuthTokenGroups",
)

TESTING = "the node is testing itself"  # Why it takes no jobs yet.
CACHE_DAMAGED = "A file in the site's cache did not arrive whole"  # The reason of such a RETRY begins so.
UNCONFINED = "none"  # In place of the name of a node's way to confine its jobs.
LANDLOCK = "landlock"  # The way that keeps a pod's token from its jobs, but not one job from another.

CHECKSUMS = ("adler32", "sha256")
MAX_JOB_TRANSFERS = 16  # The most transfers that one running job has in the queue.
MAX_STAGED_FILES = 50  # The most files in one of those.
MAX_STAGED_FOLDERS = 1000  # The most inputs in use, or folders of output, that a report names for one job.
# What a job's xrootd client wants of a URL. The second and the third move no file, and the last replaces none.
PURPOSES = ("read", "status", "checksum", "write", "create")
FOR_READ, FOR_STATUS, FOR_CHECKSUM, FOR_WRITE, FOR_CREATION = PURPOSES
MAX_CONNECTED_JOBS = 1000  # The most that one report may have.


class Blob(NamedTuple):
    """The size and checksum that an archive must have."""

    size: int
    crc32: int


class Resources(NamedTuple):
    cpus: int = 0
    memory_mb: int = 0
    gpus: int = 0


class PodLimits(NamedTuple):
    """What a pod may use. Its /proc shows the whole host."""

    cpus: int
    memory_mb: int
    disk_mb: int  # 0 stands for no limit.


class StartdSettings(NamedTuple):
    """For a connected node, where the agent runs a startd in place of jobs."""

    configuration: str
    condor_dir: str
    image: str
    binds: List[str]
    prologue: str
    slot: Resources  # 0 stands for the node's own.
    drain: float
    idle_timeout: float
    enforce_memory: bool
    enforce_disk: bool
    private: List[str]  # The bridge's secrets, which a node can see if the bridge runs on a login host.
    gpu_prefix: Optional[str] = None  # It is set if the agent describes the GPUs to the startd.
    gpu_reserved_cpus: Optional[int] = None


class AgentSettings(NamedTuple):
    heartbeat_interval: float
    lease: float
    scratch: str
    container_runtime: str
    lifetime: float
    startd: Optional[StartdSettings] = None
    gpus: Optional[Trials] = None  # It is set for a node that should have GPUs.
    prologue: Optional[str] = None  # As at the submission. The container runtime may come from there.
    binds: Optional[List[str]] = None  # What that prologue sees.
    has_batch: Optional[bool] = None  # The startd joins a private pool, which runs exported jobs.
    pod: Optional[PodLimits] = None


class OutputFile(NamedTuple):
    """A file in the staging area, bound for storage."""

    name: str
    url: str
    size: int
    checksum: str  # It is empty for a folder.


class TransferRequest(NamedTuple):
    """One transfer for the queue: either the `url` of an input, or output files (`parcels`) for one host."""

    url: str
    algorithm: str
    parcels: List[OutputFile]
    purpose: Optional[str] = None  # One of PURPOSES, if an xrootd client waits for the result.


class TransferResult(NamedTuple):
    error: str = ""
    rerun: bool = False  # The error is not the job's.
    source: str = ""  # Where an input now is, or where output that was not stored is kept.
    size: int = 0
    mode: int = 0
    is_folder: bool = False
    algorithm: str = ""
    checksum: str = ""
    waited: float = 0.0
    active: float = 0.0
    # These are set only if the request has a purpose.
    errno: Optional[int] = None
    changed: Optional[int] = None  # In seconds, by the storage's clock.
    adler32: Optional[str] = None  # Of the whole file.


class UrlTransfers(NamedTuple):
    """How a job's files come from URLs and go to them, at a site that has storage."""

    algorithm: str
    inputs: Dict[str, TransferResult]  # By file name. The archive has an empty stand-in for each.
    destination: str
    remaps: Dict[str, str]
    schemes: Optional[List[str]] = None  # Those of the queue. None stands for scp and sftp.


class Order(NamedTuple):
    input: Blob
    stop: bool = False
    credentials: Optional[Blob] = None
    credentials_serial: int = 0
    verdicts: Optional[Dict[str, TransferResult]] = None  # The results of the `stages` in the last report.
    cpus: Optional[int] = None  # The job is kept to this many cores.
    checkpoint: Optional[int] = None  # The serial of the newest checkpoint that the bridge has.
    streams: Optional[Dict[str, str]] = None  # The kind of each open stream, by its name.
    suspended: Optional[bool] = None


class TunnelEnd(NamedTuple):
    """Where a tunnel from the bridge ends."""

    host: str  # A login host, or empty for the node itself.
    port: int  # The port on that host's loopback.
    salt: Optional[str] = None  # It is new each time that the port is opened, and so are the passwords.


class Tunnels(NamedTuple):
    key: str  # The secret by which the bridge knows this node.
    ports: Dict[str, int]  # The port at which jobs find each service.
    hops: Dict[str, TunnelEnd]  # The end of each open tunnel, by the tunnel's name.
    closed: Dict[str, str]  # Why each other tunnel is closed.
    probe_url: str
    timeout: float
    ssh_options: List[str]


class Cvmfs(NamedTuple):
    """Either cvmfsexec with the replicas that are whole, or a tree."""

    cvmfsexec: str
    replicas: str
    repositories: List[str]
    tree: str
    contained: bool  # All jobs run in containers.

    def only(self, names: List[str]) -> "Cvmfs":
        """With these repositories, and those for configuration, which have that word in their names."""
        wanted = [name for name in self.repositories if name.lower() in names or "config" in name]
        return self._replace(repositories=wanted)


class ServiceOrders(NamedTuple):
    run: str  # It changes when the daemon restarts, which makes the node report its services anew.
    tunnels: Optional[Tunnels]
    cvmfs: Optional[Cvmfs]


class JobServices(NamedTuple):
    """What the site's services give a job."""

    defaults: List[str]  # The services that a job needs unless it names its own.
    environment: Dict[str, str]
    mirrors: Dict[str, str]  # The path of the job's version of each mirror.
    frontier_port: int
    probe_url: str
    cvmfs: Optional[Cvmfs]


class Policy(NamedTuple):
    """The site's part in how a job runs."""

    prologue: str
    default_image: str
    binds: List[str]
    starter: str
    enforce_memory: bool
    output_allowance: int
    max_files: int
    tail_bytes: int
    chirp_attributes: List[str]


class SelfTest(NamedTuple):
    """What a node tries before it takes jobs."""

    key: str  # It changes with the knobs that the result depends on.
    policy: Policy
    script: str
    timeout: float
    supplies: Optional[JobServices] = None
    lacking: str = ""  # Which service does not work on the node. The prologue or the image may need it.
    images: Optional[List[str]] = None  # Beside the default one. A further trial job runs in each.


class SelfTestResult(NamedTuple):
    key: str
    problem: str = ""
    conclusive: bool = True  # No missing service can be the cause.

    @property
    def reason(self) -> str:
        return self.problem and "the node failed its self-test: " + self.problem


class Orders(NamedTuple):
    """All that a node should be running. An attempt that is absent is killed and forgotten."""

    attempts: Dict[str, Order]
    leave: bool = False
    problem: str = ""  # Why a connected node should take no jobs.
    drain: bool = False  # It should leave once it is empty.
    services: Optional[ServiceOrders] = None
    retires: Optional[float] = None  # The age from which a drain lets no job start on a connected node.
    dies: Optional[float] = None  # The age at that drain's deadline.
    self_test: Optional[SelfTest] = None


class Description(NamedTuple):
    cpus: int
    memory_mb: int
    disk_kb: int
    arch: str
    kernel: str
    os_id: str
    os_version: str
    os_name: str
    cpu_flags: List[str]
    containers: bool
    confinement: Optional[str] = None  # None stands for an agent that has not tried.
    confinement_problem: Optional[str] = None  # Why it is UNCONFINED.


class Usage(NamedTuple):
    user_cpu: float = 0.0
    system_cpu: float = 0.0
    memory_kb: int = 0  # The highest so far.
    disk_kb: int = 0
    gpus: Optional[float] = None  # How many were busy on average, if that can be measured.


class Tail(NamedTuple):
    """The last bytes, in base64, of the `size` that the job has written to a stream."""

    size: int
    data: str


class Chirp(NamedTuple):
    expression: str
    delayed: bool


class Checkpoint(NamedTuple):
    """An archive of the files from which a job can go on."""

    serial: int
    place: int  # Which of the attempt's CHECKPOINT_PLACES holds it.
    blob: Blob


class Outcome(NamedTuple):
    kind: str
    code: int = 0
    reason: str = ""
    seconds: float = 0.0
    output: Optional[Blob] = None
    service: Optional[str] = None  # The service whose failure is the cause, so that the node is not to blame.
    hold: Optional[HoldCode] = None
    exits: Optional[Dict[str, Exit]] = None  # Of the PROGRAMS that have ended, whatever the kind of the outcome.
    core_dumped: Optional[bool] = None
    staged: Optional[List[str]] = None  # The numbers of its folders in the staging area. The last has `output`.


class Progress(NamedTuple):
    usage: Usage = Usage()
    stdout: Optional[Tail] = None
    stderr: Optional[Tail] = None
    chirps: Optional[Dict[str, Chirp]] = None
    outcome: Optional[Outcome] = None
    stages: Optional[Dict[str, TransferRequest]] = None  # The transfers that the running job waits for, by number.
    steps: Optional[Dict[str, float]] = None  # The allocation's age at each of NODE_STEPS.
    checkpoints: Optional[List[Checkpoint]] = None  # The first stays until the bridge has it or a newer one.
    suspended: Optional[int] = None  # How many processes are stopped, once the job has ever been suspended.
    wanted_streams: Optional[List[str]] = None  # The kinds of stream that the job waits for.
    inputs_in_use: Optional[List[str]] = None  # The `source` of each fetched input that must stay in the cache.
    data_wait: Optional[float] = None  # The seconds in which the running job has waited for an input.


class Ending(NamedTuple):
    job: str  # Its GlobalJobId.
    outcome: Outcome


class ConnectedJob(NamedTuple):
    """A job on a connected node."""

    job: str  # Its GlobalJobId.
    identity: Dict[str, str]
    cpus: int
    began: float  # The allocation's age at the job's start.
    seconds: float = 0.0
    usage: Usage = Usage()
    outcome: Optional[Outcome] = None


class StartdLoad(NamedTuple):
    """What a connected node's startd is doing."""

    used: Resources
    idle_for: float
    worked: bool  # It has had a job.
    endings: Dict[str, Ending]  # The last jobs that ended by themselves, under serial numbers.
    claims: Optional[Dict[str, ConnectedJob]] = None  # A job that has ended stays until the bridge has read it.
    starter_problem: Optional[str] = None  # How its starters die, if they do so again and again.
    has_only_user: Optional[bool] = None  # It takes no other user's jobs than those of its first.


class Report(NamedTuple):
    description: Description
    orders_seen: int
    attempts: Dict[str, Progress]
    problem: str = ""
    leaving: bool = False
    age: float = 0.0  # The seconds since the allocation began.
    left: float = 0.0  # The seconds until the agent stops.
    load: Optional[StartdLoad] = None
    services: Optional[Dict[str, str]] = None  # The problem of each service, which is empty if it works.
    gpus: Optional[Survey] = None
    agent: Optional[AgentInfo] = None  # None stands for RELEASE_AGENT.
    orders_problem: Optional[str] = None  # What the agent has ignored of its orders or settings, or could not read.
    self_test: Optional[SelfTestResult] = None  # None while the first trial runs.


class CommonInput(NamedTuple):
    """An archive in the site's cache, with input files that many jobs have."""

    path: str
    blob: Blob


class Job(NamedTuple):
    """The manifest of an input archive: a job with all of its ClassAd logic resolved."""

    executable: str
    arguments: List[str]
    environment: Dict[str, str]
    stdin: str  # A name in the scratch directory, or empty for none.
    stdout: str
    stderr: str
    append: bool
    outputs: Optional[List[str]]  # None stands for every new or changed file
    output_on_stop: bool
    credentials: List[str]
    kill_signal: str
    core_size: Optional[int]  # None stands for no limit
    memory_mb: int
    disk_kb: int
    image: str
    policy: Policy
    routes: Optional[UrlTransfers] = None
    supplies: Optional[JobServices] = None
    gpus: Optional[List[str]] = None  # As CUDA_VISIBLE_DEVICES names them.
    disk_limit_kb: Optional[int] = None  # It is set if the job has said how much it needs, and is held to that.
    # These are set only for an agent with the capability LIFE_CYCLE.
    stack_size: Optional[int] = None  # None stands for no limit.
    core_name: Optional[str] = None  # The name under which a core file returns.
    success: Optional[Success] = None
    checkpointing: Optional[Checkpointing] = None
    scripts: Optional[Dict[str, Script]] = None  # By PRE and POST.
    target_dir: Optional[str] = None  # Where a container has the scratch directory.
    # These are set only for an agent with the capability CACHE.
    image_size: Optional[int] = None  # It is set if `image` is a file in the site's cache.
    common_input: Optional[CommonInput] = None
    # This is set only for an agent with the capability GRID_STORAGE.
    xrootd: Optional[List[str]] = None  # The host and port of each server for which the node stands in.
    hint_interactive: Optional[bool] = None  # Its program only waits for a session of condor_ssh_to_job.
    hint_streamed: Optional[List[str]] = None  # Those of `stdout` and `stderr` that are shown while it runs.

    @property
    def max_output(self) -> int:
        return self.disk_kb * 1024 + self.policy.output_allowance


class Changes(NamedTuple):
    """The manifest of an output or credentials archive."""

    removed: List[str]
    stages: Optional[Dict[str, TransferRequest]] = None  # The archive has an empty stand-in for each of their files.
    folder_links: Optional[List[str]] = None  # The links to folders, which the archive lacks.


def usable(lifetime: float) -> float:
    """The part of an allocation in which jobs run. The rest lets the agent stop before the batch system does it."""
    return lifetime - min(60, lifetime / 10)
