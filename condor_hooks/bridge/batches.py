"""A site's thread for its Lumberjack batches. It gives each allocation one, and brings the results home.

The access point has the record of the batches, so this stores nothing, and a restart only repeats a step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import logging
import posixpath
import re
import time
from collections.abc import Callable, Iterator

from condor_hooks.backends.commands import run_command
from condor_hooks.bridge.ledger import Entry
from condor_hooks.bridge.state import SiteState
from condor_hooks.bridge.usage import closed, grown
from condor_hooks.common.errors import Error
from condor_hooks.common.text import printable
from condor_hooks.config import access
from condor_hooks.data.rendezvous import Rendezvous
from condor_hooks.lumberjack import selection
from condor_hooks.lumberjack.calls import Batch, JobRun
from condor_hooks.lumberjack.client import AccessPoint
from condor_hooks.lumberjack.folder import BatchFolder
from condor_hooks.protocol import batch as layout
from condor_hooks.provision.matching import ModelSlot
from condor_hooks.provision.records import Allocation
from condor_hooks.ssh.link import Link, Shell
from condor_hooks.status.statistics import BatchStatistics

log = logging.getLogger(__name__)
_MAX_LISTING = 100000
_QUIET_INTERVAL = 600  # between two calls while there is no batch


class BatchCarrier:
    def __init__(self, state: SiteState, rendezvous: Rendezvous, shell: Shell, link_problem: Callable[[], str]) -> None:
        self._state, self._site, self._rendezvous, self._shell = state, state.site, rendezvous, shell
        self._link_problem, self._root = link_problem, state.bridge.rendezvous(state.site, state.site.directory)
        self.link = Link(f"{state.site.id}.export", access.export_login(state.bridge, state.site))
        self._home = AccessPoint(posixpath.basename(self._root), self.link)
        self._folders: dict[str, BatchFolder] = {}
        self._recorded: set[str] = set()  # receipts
        self.batches: dict[str, BatchStatistics] = {}  # by allocation. It is replaced, and never changed
        self.problem = ""  # why the access point cannot be asked

    def run(self) -> None:
        while True:
            known, began = self._allocations(), time.monotonic()
            self.step()
            is_active = known or self.batches or self.problem
            pause = self._site.batch_poll_interval if is_active else _QUIET_INTERVAL
            while time.monotonic() < began + pause and self._allocations() == known:
                time.sleep(min(pause, 0.5))

    def step(self) -> None:
        allocations = self._allocations()  # first, so that an allocation which has ended has left all its results
        try:
            batches = {batch.name: batch for batch in self._home.batches(self._recorded)}
            if self._home.schedd != self._site.export_schedd:
                raise Error(f"its schedd is {self._home.schedd}, and not the EXPORT_SCHEDD")
        except Error as error:
            self._note_problem(error)
            return
        self._recorded, self.batches = set(), {name: self._figures(batch) for name, batch in batches.items()}
        try:
            for name, allocation in allocations.items():
                if name not in batches and not (allocation.draining or allocation.ended or self._link_problem()):
                    batches[name] = self._export(name, allocation)
            self.problem = ""
        except Error as error:  # The other batches' results can still come home.
            self._note_problem(error)
        for name, batch in batches.items():
            with self._noting_problem(name):
                self._tend(batch, allocations.get(name))
        with contextlib.suppress(Error, OSError):
            self._sweep({*batches, *allocations})

    def _note_problem(self, error: Error) -> None:
        problem = f"no jobs can be exported from {self._site.export_login_host}: {error}"
        if problem != self.problem:
            log.warning("%s: %s", self._site.id, problem)
        self.problem = problem

    def _sweep(self, known: set[str]) -> None:
        """An allocation that has never had its batch leaves a folder too."""
        if not self._link_problem():
            with self._rendezvous.session() as directory:
                names = directory.list(layout.BATCHES, _MAX_LISTING).keys() - known - self._allocations().keys()
            for name in filter(re.compile(r"[0-9a-f]{8}").fullmatch, names):
                if not BatchFolder(name, self._home, self._rendezvous.session).has(layout.INDEX):
                    self._remove(name)

    def _remove(self, name: str) -> None:
        run_command(self._shell, "rm", "-rf", "--", posixpath.join(self._root, layout.folder(name)))

    def _export(self, name: str, allocation: Allocation) -> Batch:
        site = self._site
        node_type = dataclasses.replace(
            site.node_type(allocation.node_type), lifetime=allocation.lifetime, nodes=allocation.size
        )
        model = ModelSlot(site.id, node_type, allocation.site_name, "", time.time(), {})
        counted = f"time() - EnteredCurrentStatus >= {site.min_idle_time:g} && ({site.demand_constraint})"
        jobs = selection.choose(access.pool(site), site.export_schedd, model, counted)
        batch = self._note(self._home.export(name, allocation.site_name, jobs))
        log.info("%s: allocation %s gets a batch of %d jobs", site.id, name, batch.jobs)
        return batch

    def _tend(self, batch: Batch, allocation: Allocation | None) -> None:
        name, site = batch.name, self._site
        self._account(batch, allocation)
        try:
            if not self._link_problem():
                self._move(batch, allocation)
        finally:  # after the results that could be had
            if time.time() - batch.created > site.export_timeout and name in self.batches and self.batches[name].paused:
                log.warning("%s: the batch of allocation %s is recalled after the EXPORT_TIMEOUT", site.id, name)
                self._note(self._home.recall(name))

    def _move(self, batch: Batch, allocation: Allocation | None) -> None:
        name, site, before = batch.name, self._site.id, len(batch.paused)
        folder = self._folders.setdefault(name, BatchFolder(name, self._home, self._rendezvous.session))
        batch, failures = folder.fetch(batch)
        if len(self._note(batch).paused) < before:
            log.info("%s: %d jobs of allocation %s are home", site, before - len(batch.paused), name)
        self._account(batch, allocation)
        if allocation is not None and not allocation.ended:
            self._note(folder.send(batch))
        elif failures:
            self._note(self._home.recall(name, spared=failures))
        else:
            self._account(self._home.recall(name), allocation)
            self._remove(name)
            self._home.forget(name)
            log.info("%s: the batch of allocation %s has ended, with %d jobs idle again", site, name, len(batch.paused))
            del self._folders[name]
            self.batches = {other: figures for other, figures in self.batches.items() if other != name}
        for failure in failures.values():
            raise failure

    def _account(self, batch: Batch, allocation: Allocation | None) -> None:
        types = [
            name
            for name, kind in self._site.types.items()
            if (kind.lumberjack, kind.site_name) == (True, batch.site_name)
        ]
        node_type = allocation.node_type if allocation else next(iter(types), "")
        for receipt in batch.receipts.keys() - self._recorded:
            entries = [self._entry(batch, node_type, run) for run in batch.receipts[receipt]]
            self._state.call(self._state.usage.record_all, entries)
            self._recorded.add(receipt)

    def _entry(self, batch: Batch, node_type: str, run: JobRun) -> Entry:
        """A job is believed only within its batch's time, and for no more CPU time than its cores give."""
        name = f"{run.host}-{batch.name}.{hashlib.sha256(ascii(run.job).encode()).hexdigest()[:12]}"
        began, now = max(run.began, batch.created), time.time()
        whose = json.dumps({key: printable(value, 255) for key, value in run.identity.items()})
        place = self._site.id, node_type, batch.name, run.host
        entry = Entry(name, *place, printable(run.job), whose, run.cpus, min(began, now), min(began, now))
        return closed(grown(entry, min(run.ended, now), run.usage), run.outcome, "")

    def _allocations(self) -> dict[str, Allocation]:
        table = self._state.allocations
        found = {name: table.get(name) for name in [*table]}  # The provisioner may remove one meanwhile.
        return {name: one for name, one in found.items() if one and one.workload.exports and one.batch_id}

    def _figures(self, batch: Batch) -> BatchStatistics:
        earlier = self.batches.get(batch.name)
        trouble = earlier.trouble if earlier else ""
        return BatchStatistics(batch.jobs, len(batch.paused), batch.problem, trouble)

    def _note(self, batch: Batch) -> Batch:
        self.batches = {**self.batches, batch.name: self._figures(batch)}
        return batch

    @contextlib.contextmanager
    def _noting_problem(self, name: str) -> Iterator[None]:
        trouble = ""
        try:
            yield
        except (Error, OSError) as error:
            trouble = printable(str(error))
        if (known := self.batches.get(name)) and known.trouble != trouble:
            log.log(
                logging.WARNING if trouble else logging.INFO,
                "%s: the batch of allocation %s: %s",
                self._site.id,
                name,
                trouble or "it moves again",
            )
            self.batches = {**self.batches, name: known._replace(trouble=trouble)}
