"""The back end for batch systems: commands on a login host, and a folder that the nodes share with it.

A command is plain words, for keys that may run nothing else. A parser seeks its own marks, since a
login shell or a site's wrapper may print anything around them.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import logging
import posixpath
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Protocol

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, ListedJob
from condor_hooks.backends.start import start_script
from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of
from condor_hooks.protocol import layout

if TYPE_CHECKING:
    from condor_hooks.data.rendezvous import Rendezvous
    from condor_hooks.ssh.link import Shell

log = logging.getLogger(__name__)
_MAX_REMOVALS = 10


@dataclass(frozen=True)
class BatchJob:
    """An allocation's name in the batch system, and its paths on the shared filesystem."""

    name: str
    folder: str
    script: str
    log: str


class RunCommand(Protocol):
    def __call__(self, *argv: str, also: Collection[int] = ()) -> str:
        """Run a command and return its output. Raises an Error unless it exits with 0, or one of `also`."""


class BatchSystem(Protocol):
    """Builds command lines and parses what they print. The caller runs them."""

    launcher: str  # the shell lines that run "$@" once on every node

    def submit_commands(self, job: BatchJob, request: AllocationRequest) -> list[list[str]]: ...

    def submitted_id(self, output: str) -> BatchId | None:
        """The id in the last command's output, or None where that would be a guess."""

    def listing(self, run: RunCommand, clusters: Collection[str]) -> list[ListedJob]:
        """All jobs of the account. The cluster "" is the login host's own."""

    def cancel_command(self, batch_id: BatchId) -> list[str]: ...


class BatchBackend:
    def __init__(self, system: BatchSystem, shell: Shell, rendezvous: Rendezvous, root: str) -> None:
        """`root` is the rendezvous directory as the login host and the nodes see it."""
        self._system, self._shell, self.rendezvous, self._root = system, shell, rendezvous, root
        self._run = functools.partial(run_command, shell)
        self._removals: collections.Counter[str] = collections.Counter()
        # It sets this bridge's jobs apart from all others of the account.
        self.prefix = f"condor-{hashlib.sha256(root.encode()).hexdigest()[:8]}-"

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
        outputs = [self._run(*argv) for argv in self._system.submit_commands(job, request)]
        if batch_id := self._system.submitted_id(outputs[-1]):
            return batch_id
        if listed := self.list(request.cluster.split(",")).get(name):
            return listed.batch_id
        raise Error(f"the submission printed no id, but {outputs[-1][-300:]!r}")

    def list(self, clusters: Collection[str]) -> dict[str, ListedJob]:
        ours = re.compile(self.prefix + "([0-9a-f]{8})")
        jobs = self._system.listing(self._run, clusters)
        return {found[1]: job for job in jobs if (found := ours.fullmatch(job.name))}

    def describe(self, name: str) -> str:
        done = self._shell.run(["tail", "-c", "600", posixpath.join(self._root, name, layout.LOG)])
        return "It wrote no log" if done.returncode else f"Its log ends: {' '.join(done.stdout.split())!r}"

    def withdraw(self, name: str) -> None:
        self._upload_files(name, {layout.WITHDRAWN: b""})

    def cancel(self, batch_id: BatchId) -> None:
        self._run(*self._system.cancel_command(batch_id))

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

    def _make_folder(self, name: str) -> None:
        self._run("mkdir", "-p", "-m", "700", self._root, posixpath.join(self._root, name))

    def _upload_files(self, folder: str, files: Mapping[str, bytes]) -> None:
        self._make_folder(folder)
        with self.rendezvous.session() as directory:
            for name, error in directory.write_files({f"{folder}/{name}": files[name] for name in files}).items():
                raise Error(f"cannot write {name} to the shared filesystem: {error}")


def run_command(shell: Shell, *argv: str, also: Collection[int] = ()) -> str:
    done = shell.run(argv)
    if done.returncode and done.returncode not in also:
        said = " ".join((done.stderr or done.stdout).split())[-300:]
        raise Error(f"{argv[0]} exited {done.returncode} on the login host: {said}")
    return done.stdout


def batch_script(system: BatchSystem, job: BatchJob, request: AllocationRequest, command: Sequence[str]) -> bytes:
    """The script takes no arguments, since not every batch system can pass them."""
    head = "#!/bin/sh\n"
    if request.setup:  # The launcher may come from a module. Only `local`, which has none, passes an argument.
        again = ["/bin/sh", f"{job.folder}/{layout.START_SCRIPT}", "--launcher", "/bin/sh", job.script, "prepared"]
        head += f"[ $# = 0 ] && exec {shlex.join(again)}\n"
    head += f"NODES={request.nodes}\nLOG={shlex.quote(job.log)}\nset -- {shlex.join(command)}\n"
    return bytes_of(head + (f'exec {request.launcher} "$@"\n' if request.launcher else system.launcher))


def read_launcher(name: str) -> str:
    return (resources.files("condor_hooks.backends") / name).read_text()


def states(words: Mapping[BatchState, str]) -> dict[str, BatchState]:
    return {word: state for state, some in words.items() for word in some.split()}


def the_only(found: Collection[BatchId]) -> BatchId | None:
    return next(iter(found)) if len({*found}) == 1 else None


def account_name(run: RunCommand) -> str:
    """For batch systems that cannot be asked for "my" jobs."""
    output = run("id")
    found = re.search(r"uid=\d+\(([^)\s]+)\) gid=", output)
    if found is None:
        raise Error(f"id printed no user name on the login host, but {output[-300:]!r}")
    return found[1]
