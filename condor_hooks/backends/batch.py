"""The back end for batch systems: commands on a login host, and a folder that the nodes share with it.

A command is plain words, for keys that may run nothing else. A parser seeks its own marks, since a
login shell or a site's wrapper may print anything around them.
"""

from __future__ import annotations

import collections
import dataclasses
import errno
import hashlib
import logging
import posixpath
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Protocol

from condor_hooks.backends import (
    NO_LOG,
    NOT_SHOWN,
    AllocationRequest,
    BatchId,
    BatchState,
    Downtime,
    ListedJob,
    Mailbox,
    Partition,
    Resizer,
)
from condor_hooks.backends.commands import Commands, EnvironmentRules, failure
from condor_hooks.backends.start import start_script
from condor_hooks.common.disk import Problem
from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of
from condor_hooks.protocol import layout

if TYPE_CHECKING:
    from condor_hooks.data.rendezvous import Rendezvous
    from condor_hooks.ssh.link import Shell

log = logging.getLogger(__name__)
NAME_START = "condor-"
_BATCH_LOG = ".batch"
_MAX_REMOVALS, _MAX_LOOKED_AT = 10, 20
_NEEDED_TO_START = (layout.AGENT, layout.SETTINGS, layout.START_SCRIPT)
_MEMORY_REFUSED = re.compile(r"\bmem(ory)?\b|node configuration is not available|violates queue", re.IGNORECASE)
# After these the job may be in the queue, whatever else a profile or a filter has said of memory.
_UNANSWERED = re.compile(r"time(d )?out|zero bytes|connect|communication|end of file", re.IGNORECASE)


@dataclass(frozen=True)
class BatchJob:
    """An allocation's name in the batch system, and its paths on the shared filesystem."""

    name: str
    folder: str
    script: str
    log: str

    @property
    def batch_log(self) -> str:
        """For a batch system that delivers a job's output only at the end. It has what preceded the script."""
        return self.log + _BATCH_LOG


class BatchSystem(Protocol):
    """Builds command lines and parses what they print."""

    launcher: str  # the shell lines that run "$@" once on every node
    environment: EnvironmentRules
    queues_the_impossible: bool  # A job that no node can hold waits for ever, and is not refused.

    def submit_commands(self, job: BatchJob, request: AllocationRequest) -> list[list[str]]: ...

    def conflicts(self, request: AllocationRequest) -> list[str]:
        """A sentence for each of the site's options that the bridge overrides, or that breaks an allocation."""

    def submitted_id(self, output: str) -> BatchId | None:
        """The id in the last command's output, or None where that would be a guess."""

    def listing(self, run: Commands, clusters: Collection[str]) -> list[ListedJob]:
        """All jobs of the account. The cluster "" is the login host's own."""

    def look_up(self, run: Commands, name: str, batch_id: BatchId) -> ListedJob | None:
        """One job, or None if the batch system says that it has none with this id."""

    def cancel_command(self, batch_id: BatchId) -> list[str]: ...

    def resizer(self, run: Commands) -> Resizer | None: ...

    def partition(self, run: Commands, request: AllocationRequest) -> Partition | None: ...

    def downtimes(self, run: Commands, request: AllocationRequest) -> Sequence[Downtime] | None: ...


class BatchBackend:
    def __init__(self, system: BatchSystem, shell: Shell, rendezvous: Rendezvous, root: str) -> None:
        """`root` is the rendezvous directory as the login host and the nodes see it."""
        self._system, self._shell, self._rendezvous, self._root = system, shell, rendezvous, root
        self._run = Commands(shell, system.environment)
        self._removals: collections.Counter[str] = collections.Counter()
        self._memories: dict[AllocationRequest, int] = {}
        # It sets this bridge's jobs apart from all others of the account.
        self.prefix = f"{NAME_START}{hashlib.sha256(root.encode()).hexdigest()[:8]}-"

    @property
    def mailbox(self) -> Mailbox:
        return self._rendezvous.listener

    @property
    def resizer(self) -> Resizer | None:
        return self._system.resizer(self._run)

    def prepare(self) -> None:
        self._make_folder(layout.REPORTS)

    def leftovers(self, known: Collection[str]) -> set[str]:
        return {*re.findall(r"^[0-9a-f]{8}$", self._run("ls", "-1a", self._root), re.MULTILINE)} - {*known}

    def submit(self, name: str, request: AllocationRequest, files: Mapping[str, bytes]) -> BatchId:
        folder = posixpath.join(self._root, name)
        job = BatchJob(self.prefix + name, folder, f"{folder}/{layout.BATCH_SCRIPT}", f"{folder}/{layout.LOG}")
        agent = ["/bin/sh", f"{folder}/{layout.START_SCRIPT}", request.python, "-I", f"{folder}/{layout.AGENT}", folder]
        files = {**files, layout.START_SCRIPT: start_script(request.setup, request.prologue)}
        self._upload_files(name, {**files, layout.BATCH_SCRIPT: batch_script(self._system, job, request, agent)})
        output = self._submit(job, request)
        if batch_id := self._system.submitted_id(output):
            return batch_id
        if listed := self.list(request.cluster.split(","), {}).get(name):
            return listed.batch_id
        raise Error(f"the submission printed no id, but {output[-300:]!r}")

    def list(self, clusters: Collection[str], known: Mapping[str, BatchId]) -> dict[str, ListedJob]:
        """A second job with an allocation's name is listed under another, so that it is cancelled as a stranger."""
        self._run.forget_environment()
        ours = re.compile(self.prefix + "([0-9a-f]{8})")
        listed: dict[str, ListedJob] = {}
        jobs = sorted(self._system.listing(self._run, clusters), key=liveliness)
        for job in jobs:
            if found := ours.search(job.name):  # A centre's rule may add to a name.
                first = listed.setdefault(found[1], job)
                if job.batch_id.id != first.batch_id.id:
                    listed[f"{found[1]}.{job.batch_id.id}"] = job
        for name in sorted(known.keys() - listed.keys()):
            if asked := self._look_up(name, known[name]):
                listed[name] = dataclasses.replace(asked, hidden=all(job.batch_id != asked.batch_id for job in jobs))
        return listed

    def partition(self, request: AllocationRequest) -> Partition | None:
        return self._system.partition(self._run, request)

    def downtimes(self, request: AllocationRequest) -> Sequence[Downtime] | None:
        return self._system.downtimes(self._run, request)

    def purged(self, names: Sequence[str]) -> Collection[str]:
        """The oldest come first. If the folder for reports is missing too, the filesystem may only be away."""
        if not names:
            return ()
        paths = [layout.REPORTS, *(f"{name}/{file}" for name in names[:_MAX_LOOKED_AT] for file in _NEEDED_TO_START)]
        with self._rendezvous.session() as directory:
            reports, *found = directory.each(directory.lstat, zip(paths))
        absent = [path for path, one in zip(paths[1:], found) if isinstance(one, Problem) and one.errno == errno.ENOENT]
        return () if isinstance(reports, Problem) else {posixpath.dirname(path) for path in absent}

    def describe(self, name: str) -> str:
        for file in (layout.LOG, layout.LOG + _BATCH_LOG):
            done = self._shell.run(["tail", "-c", "600", posixpath.join(self._root, name, file)])
            if not done.returncode:
                return f"Its log ends: {' '.join(done.stdout.split())!r}"
        return NO_LOG

    def withdraw(self, name: str) -> None:
        self._upload_files(name, {layout.WITHDRAWN: b""})

    def cancel(self, name: str, batch_id: BatchId) -> bool:
        """The exit status proves nothing: scancel is content to do nothing, and qdel fails for a job that has ended."""
        argv = self._system.cancel_command(batch_id)
        done = self._run.attempt(*argv)
        job = self._look_up(name.partition(".")[0], batch_id)
        if job is None or job.state is BatchState.ENDED:
            return True
        if done.returncode and not job.ending:
            raise failure(argv[0], done)
        return False

    def remove(self, name: str) -> bool:
        """An agent that is leaving may still write in the folder, so a failure is tried again a few times."""
        folder = posixpath.join(self._root, name)
        done = self._shell.run(["rm", "-rf", "--", folder])
        self._removals[name] += 1
        if done.returncode and self._removals[name] < _MAX_REMOVALS:
            return False
        if done.returncode:
            log.warning("cannot remove %s: %r", folder, done.stderr[-300:])
        del self._removals[name]
        return True

    def _submit(self, job: BatchJob, request: AllocationRequest) -> str:
        """Some centres forbid asking for memory, and a node may have a little less than its data sheet says."""
        self._run.forget_environment()
        refusal, tried = None, []
        for memory_mb in self._memories_to_try(request):
            *first, argv = self._system.submit_commands(job, dataclasses.replace(request, memory_mb=memory_mb))
            if argv in tried:
                continue
            if refusal is not None:
                log.warning("%s. It is tried again with less than NODE_MEMORY, or with no request for memory", refusal)
            tried.append(argv)
            for command in first:
                self._run(*command)
            done = self._run.attempt(*argv)
            if not done.returncode:
                return done.stdout
            refusal = failure(argv[0], done)
            if not _MEMORY_REFUSED.search(done.stderr) or _UNANSWERED.search(done.stderr):
                break
        assert refusal is not None
        raise refusal

    def _memories_to_try(self, request: AllocationRequest) -> Iterator[int]:
        if not self._system.queues_the_impossible:
            yield request.memory_mb
        if request.memory_mb:
            yield self._possible_memory(request)
        yield 0

    def _possible_memory(self, request: AllocationRequest) -> int:
        key = dataclasses.replace(request, seconds=0, options=(*request.options,))
        if key not in self._memories:
            found = self.partition(request)
            most = max((group.memory_mb for group in found.groups), default=0) if found else 0
            self._memories[key] = min(request.memory_mb, most or request.memory_mb)
        return self._memories[key]

    def _look_up(self, name: str, batch_id: BatchId) -> ListedJob | None:
        """The id may have passed to another job, as after the batch system has lost its state."""
        job = self._system.look_up(self._run, self.prefix + name, batch_id)
        return job if job is not None and self.prefix + name in job.name else None

    def _make_folder(self, name: str) -> None:
        self._run("mkdir", "-p", "-m", "700", self._root, posixpath.join(self._root, name))

    def _upload_files(self, folder: str, files: Mapping[str, bytes]) -> None:
        self._make_folder(folder)
        with self._rendezvous.session() as directory:
            for name, error in directory.write_files({f"{folder}/{name}": files[name] for name in files}).items():
                raise Error(f"cannot write {name} to the shared filesystem: {error}")


def batch_script(system: BatchSystem, job: BatchJob, request: AllocationRequest, command: Sequence[str]) -> bytes:
    """The script takes no arguments, since not every batch system can pass them."""
    head = f"#!/bin/sh\nNODES={request.nodes}\nGPUS={request.gpus}\nLOG={shlex.quote(job.log)}\n"
    head += '[ -w "${LOG%/*}" ] && exec >>"$LOG" 2>&1\n'  # A batch system may keep the output until the job has ended.
    if request.setup:  # The launcher may come from a module. Only `local`, which has none, passes an argument.
        again = ["/bin/sh", f"{job.folder}/{layout.START_SCRIPT}", "--launcher", "/bin/sh", job.script, "prepared"]
        head += f"[ $# = 0 ] && exec {shlex.join(again)}\n"
    head += f"set -- {shlex.join(command)}\n"
    return bytes_of(head + (f'exec {request.launcher} "$@"\n' if request.launcher else system.launcher))


def read_launcher(name: str) -> str:
    return (resources.files("condor_hooks.backends") / name).read_text()


def states(words: Mapping[BatchState, str]) -> dict[str, BatchState]:
    return {word: state for state, some in words.items() for word in some.split()}


def liveliness(job: ListedJob) -> int:
    """Sorts first the row that says most for an allocation's being alive."""
    return [BatchState.RUNNING, BatchState.PENDING, BatchState.UNKNOWN, BatchState.ENDED].index(job.state)


def given_name(name: str, shown: str, path: str) -> str:
    """A centre's rule or an operator may rename a job. A path in its allocation's folder still tells which it is."""
    return name if f"/{name.rpartition('-')[2]}" in path else shown


def unanswered(name: str, batch_id: BatchId) -> ListedJob:
    return ListedJob(batch_id, name, BatchState.UNKNOWN, NOT_SHOWN)


def the_only(found: Collection[BatchId]) -> BatchId | None:
    return next(iter(found)) if len({*found}) == 1 else None


def account_name(run: Commands) -> str:
    """For batch systems that cannot be asked for "my" jobs."""
    output = run("id")
    found = re.search(r"uid=\d+\(([^)\s]+)\) gid=", output)
    if found is None:
        raise Error(f"id printed no user name on the login host, but {output[-300:]!r}")
    return found[1]
