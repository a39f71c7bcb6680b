"""`condor-hooks check --node`: one short allocation for each node type, whose real agents report on their nodes.

A child process does the work, in a session of its own. However the command ends, the child sees their pipe close, and
gives the allocation back.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping

from condor_hooks.admin.site_status import last_cycle
from condor_hooks.agent.pipe import Pipe, readable, start_child
from condor_hooks.backends import NO_LOG, BatchId, BatchState, ListedJob
from condor_hooks.bridge import trial_allocations
from condor_hooks.bridge.trial_allocations import TrialAllocation, TrialAllocations
from condor_hooks.check import (
    DOUBTFUL,
    FAILED,
    GOOD,
    WAITING,
    Finding,
    NodeCheck,
    budget,
    logins,
    node_findings,
    proofs,
)
from condor_hooks.check.node_exchange import NodeExchange
from condor_hooks.check.site import SiteCheck
from condor_hooks.common.durations import format_duration
from condor_hooks.common.errors import Error
from condor_hooks.config import access
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.provision.records import Allocation
from condor_hooks.provision.settings import NodeType
from condor_hooks.ssh.link import Link, LocalShell
from condor_hooks.ssh.site_shell import SiteShell

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_TICK, _QUICK_POLL = 0.2, 2.0
_REMINDER = 300  # how often a wait is shown again


class _Abandoned(Exception):
    """The command has ended."""


def node_types(site: Site, asked: NodeCheck) -> list[str]:
    if asked.node_type and asked.node_type.upper() not in site.types:
        raise Error(f"the site {site.id} has no node type {asked.node_type!r}: choose from {', '.join(site.types)}")
    return [asked.node_type.upper()] if asked.node_type else [*site.types]


def findings(bridge: Bridge, site: Site, checked: SiteCheck, asked: NodeCheck) -> Iterator[Finding]:
    """`checked` has been through its findings. This process must be HTCondor's user."""
    requests = {name: checked.requests[name] for name in node_types(site, asked) if name in checked.requests}
    for name in (name for name in node_types(site, asked) if name not in requests):
        yield Finding(
            DOUBTFUL, "allocation", f"no node of the type {name} is tried until the failures above are put right"
        )
    if refusal := budget.refusal(site, last_cycle(bridge, site).situation._replace(now=time.time())):
        yield Finding(FAILED, "allocation", f"no node is tried, as {refusal}")
    elif requests:
        yield from _from_child(functools.partial(_work, bridge, site, checked.host, requests, asked))


def _from_child(work: Callable[[socket.socket], None]) -> Iterator[Finding]:
    pid, child = start_child(work, Finding)
    try:
        while True:
            readable([child], 60)
            yield from child.receive()
    except EOFError:
        pass
    finally:
        child.close()
        _, status = os.waitpid(pid, 0)  # A second interruption leaves the child to finish alone.
    if status:
        yield Finding(
            FAILED, "node", "the check's process was killed. The daemon or the next check ends its allocation"
        )


def _work(
    bridge: Bridge, site: Site, host: str, requests: Mapping[str, NodeType], asked: NodeCheck, connection: socket.socket
) -> None:
    os.setsid()
    with open(os.devnull, "r+b") as null:  # Whoever reads the command's output must not wait for this process.
        for stream in range(3):
            os.dup2(null.fileno(), stream)
    signals: list[int] = []
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    command = Pipe(connection, Finding)

    def pause(seconds: float) -> None:
        if readable([command], seconds) or signals:
            raise _Abandoned

    def tell(finding: Finding) -> None:
        with contextlib.suppress(ConnectionError):
            command.send(finding)

    with logins.link(access.login(bridge, site), host, 0) as link:
        for name, request in requests.items():
            prefix = f"{name} " * (len(site.types) > 1)

            def tell_of_type(finding: Finding, prefix: str = prefix) -> None:
                tell(finding._replace(subject=prefix + finding.subject))

            try:
                pause(0)
                _Trial(bridge, site, request, link, asked, tell_of_type, pause).run()
            except _Abandoned:
                tell_of_type(Finding(FAILED, "allocation", "the check was interrupted"))
                return
            except Exception as error:  # The streams lead nowhere, so even a bug must be told through the pipe.
                tell_of_type(Finding(FAILED, "allocation", str(error) if isinstance(error, Error) else repr(error)))


class _Trial:
    """One allocation, from its submission to its end."""

    def __init__(
        self,
        bridge: Bridge,
        site: Site,
        request: NodeType,
        link: Link,
        asked: NodeCheck,
        tell: Callable[[Finding], None],
        pause: Callable[[float], None],
    ) -> None:
        self._bridge, self._site, self._request, self._asked = bridge, site, request, asked
        self._link, self._tell, self._pause = link, tell, pause
        self._records, name, now = TrialAllocations(bridge, site), secrets.token_hex(4), time.time()
        lifetime, root = min(asked.lifetime, request.lifetime), trial_allocations.root_of(bridge, site, name)
        size = request.size
        allocation = Allocation(
            request.id, request.site_name, request.connected, size.nodes, size.cores, lifetime, 0, now, gpus=size.gpus
        )._replace(lumberjack=request.lumberjack or None)
        self._trial = TrialAllocation(name, root, allocation, [*request.clusters] or [""], now)
        self._shell = SiteShell(link if site.has_link else LocalShell(), site.setup)
        self._backend = access.backend(site, self._shell, access.rendezvous(site, link, link, root), root)
        self._said, self._said_at = "", 0.0

    def run(self) -> None:
        with self._records.held(self._trial.name):
            self._records.save(self._trial)  # first, so that it is found whatever happens next
            try:
                self._use()
            finally:
                self._end()

    def _use(self) -> None:
        site, trial, backend = self._site, self._trial, self._backend
        node_type = site.types[self._request.id]
        exchange = NodeExchange(self._bridge, site, node_type, trial, backend.mailbox, self._link)
        backend.prepare()
        try:
            batch_id = backend.submit(trial.name, self._request.request(trial.allocation.lifetime), exchange.files())
        except Error:
            if (log := self._log()) == NO_LOG:
                raise
            self._tell(node_findings.of_silence(site, node_type, "the job has ended at once", log))
            return
        self._note(ListedJob(batch_id, "", BatchState.PENDING, ""), trial.pending)
        size = f"{trial.allocation.size} node{'s' * (trial.allocation.size != 1)}"
        text = f"job {batch_id.id} asks for {size}, for up to {format_duration(trial.allocation.lifetime)}"
        self._tell(Finding(GOOD, "allocation", text))
        with contextlib.closing(exchange):
            problem = self._follow(exchange)
            found = [*node_findings.of_nodes(site, node_type, exchange, self._threads())]
            if cores := sum(node.report.description.cpus for node in exchange.nodes.values()):
                self._trial = self._trial.having_run().sized(max(cores, self._trial.allocation.cores))
            if problem and len(exchange.nodes) < trial.allocation.size:
                started = bool(self._trial.allocation.started)
                found.append(node_findings.of_silence(site, node_type, problem, self._log() if started else None))
            elif problem:
                found.append(Finding(FAILED, "allocation", f"{problem}. {self._log()}"))
        for finding in found:
            self._tell(finding)
        if not problem and exchange.has_passed:
            proofs.add(self._bridge, site, node_type)

    def _follow(self, exchange: NodeExchange) -> str:
        """Returns once all nodes have been through their tests, or else why they will not."""
        began = time.monotonic()
        next_listing, running_since, absences = began, None, 0
        while not exchange.step():
            now = time.monotonic()
            if now >= next_listing:
                # Soon after the submission a person is watching. Later, the batch system is spared.
                next_listing = now + min(max(_QUICK_POLL, (now - began) / 10), self._site.batch_poll_interval)
                listed = self._listed()
                absences = absences + 1 if listed is None else 0
                if absences > 1 or (listed and listed.state is BatchState.ENDED):
                    if listed is None:
                        self._trial = self._trial.having_run()
                    return "" if exchange.step() else f"the job has ended{f' as {listed.word}' if listed else ''}"
                if listed and listed.state is BatchState.RUNNING:
                    running_since = running_since or now
                elif listed:
                    self._show_wait(listed)
            if now - began > self._asked.timeout:
                why = self._said if not (running_since or exchange.nodes) else "it was still being tried"
                return f"the --timeout of {format_duration(self._asked.timeout)} is over: {why}"
            is_whole = len(exchange.nodes) == self._trial.allocation.size
            if running_since and not is_whole and now - running_since > self._site.heartbeat_timeout:
                return f"the job has run for the HEARTBEAT_TIMEOUT of {format_duration(self._site.heartbeat_timeout)}"
            self._pause(_TICK if running_since or exchange.nodes else min(1.0, _TICK + (now - began) / 60))
        return ""

    def _listed(self) -> ListedJob | None:
        """A listing that fails says nothing about the job."""
        asked = time.time()
        try:
            listed = self._trial.find(self._backend)
        except Error as error:
            allocation = self._trial.allocation
            return ListedJob(BatchId(allocation.batch_id), "", BatchState.UNKNOWN, "of unknown state", str(error))
        if listed is not None:
            self._note(listed, asked)
        return listed

    def _note(self, listed: ListedJob, when: float) -> None:
        self._trial = self._trial.seen_as(listed, when)
        self._records.save(self._trial)

    def _show_wait(self, listed: ListedJob) -> None:
        text = f"job {listed.batch_id.id} is {listed.word}" + (f": {listed.reason}" if listed.reason else "")
        if listed.expected_start:
            text += time.strftime(", expected start %Y-%m-%d %H:%M %Z", time.localtime(listed.expected_start))
        if text != self._said or time.monotonic() - self._said_at > _REMINDER:
            self._said, self._said_at = text, time.monotonic()
            self._tell(Finding(WAITING, "allocation", text))

    def _threads(self) -> int:
        """On each of a node's cores."""
        with contextlib.suppress(Error):
            if (partition := self._backend.partition(self._request.request(0))) and partition.groups:
                return partition.groups[0].threads_per_core
        return 1

    def _log(self) -> str:
        return self._backend.describe(self._trial.name)

    def _end(self) -> None:
        try:
            self._backend.mailbox.close()
            trial = self._records.end(self._trial, self._backend, self._shell)
        except Error as error:
            text = (
                f"{error}. The daemon or the next check ends job {self._trial.allocation.batch_id or 'of this check'}"
            )
            self._tell(Finding(FAILED, "allocation", f"{text}, and removes {self._trial.root}"))
            return
        if started := trial.allocation.started:
            hours = trial.allocation.cores * (trial.ended - started) / 3600
            text = f"it is given back after {format_duration(trial.ended - started)}"
            self._tell(Finding(GOOD, "allocation", f"{text}, and its {hours:.2f} core-hours are charged"))
        else:
            self._records.forget(trial.name)
