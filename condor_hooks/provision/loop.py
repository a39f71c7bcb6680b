"""Submits, follows and ends one site's allocations."""

from __future__ import annotations

import contextlib
import logging
import posixpath
import re
import secrets
import time
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from condor_hooks import Error
from condor_hooks.batch import BatchSystem, Listed, Request, State
from condor_hooks.provision.allocation import Allocation
from condor_hooks.provision.decide import Held, Nodes, Plan, decide
from condor_hooks.rendezvous import layout
from condor_hooks.ssh.link import Link

log = logging.getLogger(__name__)
_MAX_SUBMISSIONS = 20  # in one cycle
_MAX_REMOVALS = 10
_LONGEST_PAUSE = 3600


@dataclass(frozen=True)
class Shape:
    """What to ask of the batch system."""

    site: str
    prefix: str  # of the names of this bridge's allocations
    directory: str
    wanted: int
    nodes: int
    lifetime: float
    options: Sequence[str]
    python: str
    poll_interval: float
    start_timeout: float


class Tenant(Protocol):
    """What runs in the allocations."""

    def can_hear(self) -> bool:
        """Whether a node's report would arrive now."""

    def nodes(self) -> Mapping[str, Nodes]: ...

    def furnish(self, allocation: str, batch_script: bytes) -> None:
        """Put what the allocation runs into its folder."""

    def drain(self, allocations: frozenset[str]) -> None: ...

    def evict(self, allocation: str, reason: str) -> None: ...

    def release(self, allocation: str) -> bool:
        """Forget an allocation that has ended, unless results are still being fetched from it."""


class Provisioner:
    def __init__(
        self,
        shape: Shape,
        batch: BatchSystem,
        link: Link,
        allocations: MutableMapping[str, Allocation],
        tenant: Tenant,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._shape, self._batch, self._link, self._tenant, self._clock = shape, batch, link, tenant, clock
        self._allocations = allocations
        self._absent_since: dict[str, float] = {}
        self._running_since: dict[str, float] = {}
        self._removals: dict[str, int] = {}
        self._reported: set[str] = set()
        self._failures = 0
        self._not_before = 0.0
        self._swept = False

    def run(self) -> None:
        complaint = ""
        while True:
            try:
                self.cycle()
                complaint = ""
            except Error as error:
                if str(error) != complaint:
                    log.warning("%s: cannot tend the allocations: %s", self._shape.site, error)
                complaint = str(error)
            time.sleep(self._shape.poll_interval if self._swept else min(1, self._shape.poll_interval))

    def cycle(self) -> None:
        if not self._swept:
            self._sweep()
        elif not self._tenant.can_hear():  # as when a purge of the filesystem has taken the folder
            with contextlib.suppress(Error):
                self._make_folder(layout.REPORTS)
        listing = self._list()
        nodes = self._tenant.nodes()
        self._carry_out(decide(self._shape.wanted, self._held(listing, nodes), listing), listing, nodes)
        for name, allocation in [*self._allocations.items()]:
            if allocation.ended and self._tenant.release(name) and self._remove_folder(name):
                del self._allocations[name]
                self._absent_since.pop(name, None)
                self._running_since.pop(name, None)

    def _sweep(self) -> None:
        """Make the rendezvous directory, and remove allocations' folders of which the record is lost."""
        self._make_folder(layout.REPORTS)
        found = re.findall(r"^[0-9a-f]{8}$", self._command("ls", "-1", self._shape.directory), re.MULTILINE)
        for name in set(found) - set(self._allocations):
            self._remove_folder(name)
        self._swept = True

    def _list(self) -> dict[str, Listed]:
        ours = re.compile(re.escape(self._shape.prefix) + "([0-9a-f]{8})")
        listed = self._batch.listed(self._command(*self._batch.list_command()))
        return {found.group(1): one for one in listed if (found := ours.fullmatch(one.name))}

    def _held(self, listing: Mapping[str, Listed], nodes: Mapping[str, Nodes]) -> list[Held]:
        now, held = self._clock(), []
        for name, allocation in sorted(self._allocations.items(), key=lambda item: item[1].submitted):
            if allocation.ended:
                continue
            listed = listing.get(name)
            if listed is not None:
                self._absent_since.pop(name, None)
                if listed.id != allocation.batch_id:
                    self._allocations[name] = allocation._replace(batch_id=listed.id)
            if listed is None or listed.state is not State.RUNNING or not self._tenant.can_hear():
                self._running_since.pop(name, None)
            else:
                self._running_since.setdefault(name, now)
            # A single listing may be wrong.
            missing = listed is None and now - self._absent_since.setdefault(name, now) >= self._shape.poll_interval
            overdue = now - self._running_since.get(name, now) > self._shape.start_timeout
            held.append(Held(name, allocation.size, nodes.get(name, Nodes()), missing, overdue))
        return held

    def _carry_out(self, plan: Plan, listing: Mapping[str, Listed], nodes: Mapping[str, Nodes]) -> None:
        if nodes.keys() - self._reported:
            self._failures = 0
        self._reported = {*nodes}
        self._tenant.drain(plan.drain)
        for name, reason in plan.ended.items():
            self._end(name, reason, failed=name not in nodes)
        for name, reason in plan.cancel.items():
            log.info("%s: cancelling allocation %s: %s", self._shape.site, name, reason)
            self._command(*self._batch.cancel_command([listing[name].id]))
            if name in self._allocations:
                self._end(name, reason, failed=name not in nodes and name not in plan.drain)
        if self._clock() >= self._not_before and self._tenant.can_hear():
            # After a failure, one allocation shows whether the next would fare better.
            for _ in range(min(plan.submit, 1 if self._failures else _MAX_SUBMISSIONS)):
                self._submit()

    def _end(self, name: str, reason: str, failed: bool) -> None:
        allocation = self._allocations[name] = self._allocations[name]._replace(ended=reason)
        log.info("%s: allocation %s (%s) has ended: %s", self._shape.site, name, allocation.batch_id, reason)
        self._tenant.evict(name, f"its allocation has ended: {reason}")
        if failed:
            self._failures += 1
            pause = min(self._shape.poll_interval * 2 ** min(self._failures - 1, 20), _LONGEST_PAUSE)
            self._not_before = self._clock() + pause
            said = self._link.run(["tail", "-c", "600", posixpath.join(self._folder(name), layout.LOG)]).stdout
            log.warning(
                "%s: no node of allocation %s ever reported, so the next waits %g s. Its log ends: %r",
                *(self._shape.site, name, pause, said),
            )

    def _submit(self) -> None:
        shape, name = self._shape, secrets.token_hex(4)
        folder = self._folder(name)
        # Recorded first: whatever happens to the link or this process, the allocation is found by its name.
        allocation = self._allocations[name] = Allocation(shape.nodes, time.time())
        self._make_folder(name)
        self._tenant.furnish(name, self._batch.script())
        agent = [shape.python, "-I", posixpath.join(folder, layout.AGENT), folder]
        script = [posixpath.join(folder, layout.BATCH_SCRIPT), *agent]
        request = Request(shape.prefix + name, shape.nodes, shape.lifetime, folder, layout.LOG, shape.options, script)
        output = self._command(*self._batch.submit_command(request))
        batch_id = self._batch.submitted_id(output)
        if batch_id is None:
            raise Error(f"the submission of allocation {name} printed no id, but {output[-300:]!r}")
        self._allocations[name] = allocation._replace(batch_id=batch_id)
        log.info("%s: submitted allocation %s (%s), nodes: %d", shape.site, name, batch_id, shape.nodes)

    def _folder(self, name: str) -> str:
        return posixpath.join(self._shape.directory, name)

    def _make_folder(self, name: str) -> None:
        self._command("mkdir", "-p", "-m", "700", self._shape.directory, self._folder(name))

    def _remove_folder(self, name: str) -> bool:
        """Returns whether there is no point in trying again. An agent that is leaving may still write there."""
        done = self._link.run(["rm", "-rf", "--", self._folder(name)])
        tries = self._removals[name] = self._removals.get(name, 0) + 1
        if done.returncode and tries < _MAX_REMOVALS:
            return False
        if done.returncode:
            log.warning("%s: cannot remove %s: %r", self._shape.site, self._folder(name), done.stderr[-300:])
        del self._removals[name]
        return True

    def _command(self, *argv: str) -> str:
        done = self._link.run(argv)
        if done.returncode:
            said = " ".join((done.stderr or done.stdout).split())[-300:]
            raise Error(f"{argv[0]} exited {done.returncode} on the login host: {said}")
        return done.stdout
