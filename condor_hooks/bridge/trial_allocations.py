"""The records of the allocations that `condor-hooks check --node` submits, whether or not a daemon runs.

Each has a folder and a job name of its own, so the daemon takes it for no stranger. The check holds its record's lock
for as long as it lives. Whoever gets that lock afterwards ends what is left, and the daemon then charges the budget.
"""

import contextlib
import fcntl
import logging
import os
import posixpath
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Optional

from condor_hooks.backends import NO_LOG, Backend, BatchId, BatchState, ListedJob
from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.files import read_end, remove_tree
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.provision.records import Allocation, Charge
from condor_hooks.ssh.link import Shell
from condor_hooks.ssh.login import close_master

log = logging.getLogger(__name__)
_PATIENCE, _POLL = 40, 0.5
_CLEARING_UP = ("COMPLETING", "CG")


class TrialAllocation(NamedTuple):
    name: str
    root: str  # its own rendezvous directory
    allocation: Allocation
    clusters: list[str]
    pending: float  # when it last was known not to run
    ended: float = 0.0

    def find(self, backend: Backend) -> Optional[ListedJob]:
        known = BatchId(self.allocation.batch_id, self.allocation.cluster)
        return backend.list(self.clusters, {self.name: known} if known.id else {}).get(self.name)

    def seen_as(self, listed: ListedJob, now: float) -> "TrialAllocation":
        allocation = self.allocation._replace(batch_id=listed.batch_id.id, cluster=listed.batch_id.cluster)
        if listed.state is BatchState.PENDING:
            return self._replace(allocation=allocation, pending=now)
        trial = self._replace(allocation=allocation)
        if listed.ran is not False and listed.state is not BatchState.UNKNOWN:
            trial = trial.having_run()
        return trial.sized(listed.cores, listed.nodes, listed.gpus) if listed.cores else trial

    def having_run(self) -> "TrialAllocation":
        return self._replace(allocation=self.allocation._replace(started=self.allocation.started or self.pending))

    def sized(self, cores: int, nodes: int = 0, gpus: int = 0) -> "TrialAllocation":
        """With what it really has."""
        known = self.allocation
        return self._replace(
            allocation=known._replace(cores=cores, nodes=nodes or known.nodes, gpus=gpus or known.gpus)
        )


class TrialAllocations:
    def __init__(self, bridge: Bridge, site: Site) -> None:
        self._folder, self._site = bridge.daemon_dir / "checks", site.id
        self._links, self._has_pods = bridge.links_dir, site.has_pods

    @contextlib.contextmanager
    def held(self, name: str) -> Iterator[None]:
        """Raises BlockingIOError if another process has this record."""
        self._folder.mkdir(exist_ok=True)
        lock = self._path(name, "lock")
        with lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                yield
            finally:
                if not self._path(name).exists():
                    lock.unlink(missing_ok=True)

    def save(self, trial: TrialAllocation) -> None:
        codec.write(self._path(trial.name), trial)

    def forget(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def settle(
        self, backend_at: Callable[[str], Backend], shell: Shell, charge: Optional[Callable[[str, Charge], None]] = None
    ) -> None:
        """End what killed checks have left. Only the daemon can `charge` them. It does not wait, but comes again."""
        for path in self._links.glob("check.*"):
            if has_ended(path.name.split(".")[1]):
                close_master(path)
                remove_tree(str(path))
        for trial in self._left():
            try:
                if not trial.ended:
                    trial = self.end(trial, backend_at(trial.root), shell, 0 if charge else _PATIENCE)
                if not trial.allocation.started:
                    self.forget(trial.name)
                elif charge is not None:
                    charge(trial.name, trial.allocation.charge(trial.allocation.started, trial.ended))
                    log.info("%s: allocation %s of a check is charged", self._site, trial.name)
                    self.forget(trial.name)
            except (Error, OSError) as error:
                log.debug("%s: allocation %s of a check has not ended yet: %s", self._site, trial.name, error)

    def _left(self) -> Iterator[TrialAllocation]:
        """Those whose check is over. Each is held while the caller has it."""
        for path in sorted(self._folder.glob(f"{self._site}.*.record")):
            name = path.name.split(".")[1]
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(self.held(name))
                    trial = codec.read(TrialAllocation, path, unknown=[])
                except (OSError, Refused):
                    continue
                yield trial

    def end(
        self, trial: TrialAllocation, backend: Backend, shell: Shell, patience: float = _PATIENCE
    ) -> TrialAllocation:
        """Cancel it and remove its files. After an Error, the record stays for another try."""
        deadline, is_cancelled = time.monotonic() + patience, False
        while (listed := trial.find(backend)) is not None:
            trial = trial.seen_as(listed, time.time())
            if listed.state is BatchState.ENDED:
                if listed.word not in _CLEARING_UP or time.monotonic() > deadline:
                    break
                is_cancelled = True
            if is_cancelled and time.monotonic() > deadline:
                raise Error(f"the batch system still lists the job {listed.batch_id.id} as {listed.word}")
            if not is_cancelled:
                self.save(trial)
                backend.cancel(trial.name, listed.batch_id)
                is_cancelled = True
            else:
                time.sleep(_POLL)
        ended = time.time()
        if listed is None and not trial.allocation.started and backend.describe(trial.name) != NO_LOG:
            trial = trial.having_run()  # and the batch system has forgotten it since
            self.save(trial)
        if self._has_pods:
            backend.remove(trial.name)
        # An agent that is leaving may write once more.
        while not self._has_pods and shell.run(["rm", "-rf", "--", trial.root]).returncode:
            if time.monotonic() > deadline:
                raise Error(f"cannot remove {trial.root}")
            time.sleep(_POLL)
        trial = trial._replace(ended=ended)
        self.save(trial)
        return trial

    def _path(self, name: str, ending: str = "record") -> Path:
        return self._folder / f"{self._site}.{name}.{ending}"


def has_ended(pid: str) -> bool:
    """Whether the check is gone that has put its pid into the name of a file."""
    try:
        os.kill(int(pid), 0)  # /proc may hide it
    except ProcessLookupError:
        return True
    except (PermissionError, ValueError, OverflowError):
        return False
    return ") Z " in read_end(f"/proc/{pid}/stat")


def root_of(bridge: Bridge, site: Site, name: str) -> str:
    """It lies beside the daemon's folder, in which the daemon expects only its own files."""
    return f"{posixpath.normpath(bridge.rendezvous(site, site.directory))}.check-{name}"
