"""All that the bridge daemon holds for one site: its links, its state, and the threads that work on them."""

from __future__ import annotations

import collections
import contextlib
import functools
import time

from condor_hooks.backends import Backend
from condor_hooks.bridge import cache, ledger, lost_startds
from condor_hooks.bridge.batches import BatchCarrier
from condor_hooks.bridge.exchange import Exchange
from condor_hooks.bridge.housekeeping import Housekeeping
from condor_hooks.bridge.images import ImageFetcher
from condor_hooks.bridge.nodes import Node
from condor_hooks.bridge.run_times import RecentRunTimes
from condor_hooks.bridge.state import SiteState
from condor_hooks.bridge.streams import StreamRelay
from condor_hooks.bridge.trial_allocations import TrialAllocations
from condor_hooks.bridge.watch import SiteWatch
from condor_hooks.bridge.workload import allocation_files
from condor_hooks.common.daemon import start_thread
from condor_hooks.common.errors import Error, StoreError
from condor_hooks.common.text import printable, quoted
from condor_hooks.condor.file_lists import READ_PROBLEM
from condor_hooks.config import access, pinned
from condor_hooks.config.earlier_sites import EarlierSites
from condor_hooks.data import prefixes
from condor_hooks.data.kept_output import Run
from condor_hooks.data.owners import Owner
from condor_hooks.data.site import Jobs, SiteTransfers
from condor_hooks.hook.calls import Terms
from condor_hooks.protocol import capabilities
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.url_rules import SSH_SCHEMES
from condor_hooks.provision.budget import Budget
from condor_hooks.provision.loop import Provisioner
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import Allocation, Charge, NodeSummary, Reading, WorkloadKind
from condor_hooks.provision.tracker import ProvisionerSettings
from condor_hooks.services.attributes import of_services
from condor_hooks.services.records import CopyRecord
from condor_hooks.services.site import ServedNode, SiteAccess, SiteServices
from condor_hooks.slots.folder import count_starters
from condor_hooks.slots.records import Slot
from condor_hooks.ssh.link import FAST_CIPHER, Link, LocalShell
from condor_hooks.ssh.site_shell import SiteShell
from condor_hooks.status.statistics import BatchStatistics, Confinement, SiteStatistics

_MAX_PROBLEMS = 5
_NO_SERVICES = of_services({}, [])


class SiteRuntime:
    def __init__(self, state: SiteState) -> None:
        bridge, site = state.bridge, state.site
        self.state, self.site = state, site
        login, root = access.login(bridge, site), bridge.rendezvous(site, site.directory)
        # A login host kills a busy link for its CPU time, and that must not take the heartbeats along.
        control, bulk = self._links = Link(f"{site.id}.control", login), Link(f"{site.id}.bulk", login, [FAST_CIPHER])
        shell = SiteShell(control if site.has_link else LocalShell(), site.setup)
        self.rendezvous = access.rendezvous(site, control, bulk, root)
        self.backend = access.backend(site, shell, self.rendezvous, root)

        def backend_at(other: str) -> Backend:
            return access.backend(site, shell, access.rendezvous(site, control, bulk, other), other)

        budget = Budget(site.limits.terms, site.types, state.table("charge", Charge), state.table("reading", Reading))
        self.exchange = Exchange(state, self.backend.mailbox)
        self.streams = StreamRelay(state, self.rendezvous)
        self.root, self.images = root, ImageFetcher(bridge, site)
        tidy_cache = functools.partial(cache.tidy, state, self.rendezvous)
        self._housekeeping = Housekeeping(site, shell, root, bridge.links_dir, self.link_problem, tidy_cache)
        site_access = SiteAccess(
            login,
            control if site.has_link else None,
            access.node_options(site),
            access.software_directory(bridge, site),
            max(node_type.lifetime for node_type in site.types.values()),
            self.streams.tunnel_end,
        )
        self._services = SiteServices(site.services, site_access, state.table("copy", CopyRecord))
        self._carrier = None
        if site.export_schedd:
            self._carrier = BatchCarrier(state, self.rendezvous, shell, self.link_problem)
        self._operator = OperatorFiles(bridge.daemon_dir, site.id)
        self._provisioner = Provisioner(
            ProvisionerSettings(
                site.id,
                site.limits,
                site.types,
                site.batch_poll_interval,
                site.heartbeat_timeout,
                site.heartbeat_interval,
            ),
            self.backend,
            self,
            access.queues(site, self._planned_attributes, EarlierSites(bridge, site, time.time())),
            self._operator,
            state.allocations,
            budget,
            chores=functools.partial(TrialAllocations(bridge, site).settle, backend_at, shell, budget.add),
            board=access.request_board(bridge, site),
            run_times=RecentRunTimes(state.store.path.with_name(ledger.FILE), site.id),
        )
        logins = access.transfer_login(site, login), access.storage_logins(bridge, site)
        self._watch = SiteWatch(state, access.all_queues(site, self._planned_attributes))
        pool = access.pool(site)
        jobs = Jobs(
            functools.partial(state.call, state.staging.has_files),
            self._run_of,
            pool.held_jobs,
            functools.partial(state.call, state.staging.inputs_in_use),
            functools.partial(state.results.review, pool.queued_jobs),
        )
        self.transfers = SiteTransfers(
            site.staging,
            site.heartbeat_interval,
            root,
            shell,
            *logins,
            state.table,
            state.transfers,
            state.file_owners,
            jobs,
            lambda: (self._housekeeping.disk and self._housekeeping.disk.limit_bytes) or 0,
        )

    # For the daemon's main thread, which waits for no link and no database.

    def start(self, max_log: int) -> None:
        self.slots("")  # so that the first orders do not take the nodes' services away
        self._services.start()
        turn = self.rendezvous.listener_turn
        start_thread(f"the exchange with {self.site.id}", lambda: self.exchange.run(turn))
        start_thread(f"the provisioner of {self.site.id}", self._provisioner.run)
        if not self.site.has_pods:  # These work on the shared filesystem.
            start_thread(f"the streams of {self.site.id}", self.streams.run)
            start_thread(f"the housekeeping of {self.site.id}", lambda: self._housekeeping.run(max_log))
            start_thread(f"the orphans of {self.site.id}", lambda: self.state.orphans.watch(access.pool(self.site)))
        start_thread(f"the watch over {self.site.id}", self._watch.run)
        if self.site.signing_key:
            lost = self.state.lost_startds
            start_thread(f"the lost startds of {self.site.id}", lambda: lost_startds.run(self.site, lost))
        if self._carrier is not None:
            start_thread(f"the batches of {self.site.id}", self._carrier.run)
        if self.site.staging.storage:
            self.transfers.start(self._transfer_ended)

    def close(self) -> None:
        self._services.close()
        for link in (*self._links, *([self._carrier.link] if self._carrier else [])):
            link.close()
        self.transfers.close()

    def slots(self, bridge_problem: str) -> list[Slot]:
        """Give up the nodes that are gone, keep the services of the others in step, and return the slots."""
        slots, served = self.state.peek(self._refresh, bridge_problem)
        attributes = {}
        if self.site.services.names:
            self.state.peek(self.state.nodes.order_services, self._services.serve(served))
            self.state.peek(self.state.nodes.supply_self_tests, self._services.supplies_by_node())
            # A service that has come up may have to be tested with, before jobs match it.
            slots, attributes = self.state.peek(self.state.nodes.slots), self._services.slot_attributes()
        reads = {READ_PROBLEM: quoted(self.state.transfers.read_problem)}
        return [
            slot._replace(attributes={**attributes.get(slot.node, _NO_SERVICES), **reads, **(slot.attributes or {})})
            for slot in slots
        ]

    def check_hooks(self) -> None:
        self.state.peek(self._check_hooks)

    def any_stopping(self) -> bool:
        return self.state.peek(self.state.attempts.any_stopping)

    def has_jobs(self) -> bool:
        """Whether a job needs this daemon, also for its input or output. Those on connected nodes do not."""
        return self.state.peek(self._has_jobs)

    def pinned_knobs(self) -> dict[str, str]:
        return self.state.peek(self._pinned_knobs)

    def statistics(self) -> SiteStatistics:
        transfers = self.state.transfers.statistics()._replace(cached_bytes=self.transfers.cached_bytes)
        return self.state.peek(self._state_statistics)._replace(
            ticks=self.exchange.ticks,
            tick_seconds=self.exchange.seconds,
            operations=self.rendezvous.operations,
            link_problem=self.exchange.problem,
            disk=self._housekeeping.disk,
            batches=self._batches,
            unused_nodes=self._watch.nodes.unused,
            starter_problems=self._watch.nodes.starter_problems,
            certificates=self._watch.certificates,
            transfers=transfers if self.site.staging.storage else None,
            services=self._services.statistics() if self.site.services.names else None,
        )

    # For the hooks' and the transfer queue's threads.

    def terms(self, node: Node, owner: Owner, job: str) -> Terms:
        site = self.site
        type_id, has_orphan = self.state.call(
            lambda: (node.allocation.node_type, bool(self.state.orphans.of_job(printable(job), owner.user)))
        )
        node_type = site.node_type(type_id)
        policy = site.policy(node_type)
        variables, patience = list(self.state.bridge.thread_variables), 3 * site.heartbeat_interval
        services = self._services.supplies(bool(policy.default_image)) if site.services.names else None
        storage = [*map(str, prefixes.for_owner(site.staging.storage, owner))] if site.staging.storage else None
        checksum = site.staging.storage_checksum
        limits_disk = site.enforce_disk and capabilities.CONFINEMENT in node.agent.capabilities
        terms = Terms(policy, variables, patience, site.lease, storage, checksum, services, limits_disk or None)
        has_grid = capabilities.GRID_STORAGE in node.agent.capabilities
        schemes = site.staging.schemes(has_grid)
        return terms._replace(
            schemes=schemes if {*schemes} - {*SSH_SCHEMES} else None,
            xrootd=site.staging.xrootd_servers_of_node(has_grid, node.record.description.confinement) or None,
            life_cycle=capabilities.LIFE_CYCLE in node.agent.capabilities or None,
            images=dict(node_type.images) or None,
            cache=capabilities.CACHE in node.agent.capabilities or None,
            takeover=(site.takeover_timeout > 0 and capabilities.LIFE_CYCLE in node.agent.capabilities) or None,
            has_orphan=has_orphan or None,
        )

    def _run_of(self, attempt: str) -> Run:
        entry = self.state.call(self.state.usage.find, attempt)
        return Run(entry.job, entry.ended) if entry else Run()

    def _transfer_ended(self, requester: str) -> None:
        with contextlib.suppress(StoreError):  # the node's next report asks for the result again
            self.state.call(self.state.staging.transfer_ended, requester)

    # For the provisioner's thread: see provision.actions.SiteNodes.

    def _planned_attributes(self) -> dict[str, str]:
        problem = self.state.transfers.read_problem
        return self._services.planned_attributes() | ({READ_PROBLEM: quoted(problem)} if problem else {})

    def link_problem(self) -> str:
        return self.exchange.link_problem

    def slot_problem(self, workload: WorkloadKind) -> str:
        export_problem = self._carrier.problem if workload.exports and self._carrier else ""
        return self.state.slot_problem if workload.slots_on_bridge else self.state.closing or export_problem

    def summaries(self) -> dict[str, NodeSummary]:
        found = self.state.call(self.state.nodes.summaries)
        for name, batch in self._batches.items():
            found[name] = found.get(name, NodeSummary([]))._replace(exported=batch.jobs, paused=batch.paused)
        return found

    @property
    def _batches(self) -> dict[str, BatchStatistics]:
        return self._carrier.batches if self._carrier else {}

    def files(self, name: str, allocation: Allocation) -> dict[str, bytes]:
        return allocation_files(self.state.workloads, self.state.bridge, self.site, name, allocation)

    def release(self, name: str) -> bool:
        return self.state.call(self.state.nodes.release, name)

    # On the state thread. What cannot be stored is left for the next call.

    def _refresh(self, bridge_problem: str) -> tuple[list[Slot], dict[NodeId, ServedNode]]:
        state = self.state
        with contextlib.suppress(Error):  # The provisioner reports a file that cannot be read.
            state.control = self._operator.control()
        state.outage = self.exchange.problem or bridge_problem or state.store.problem
        state.slot_problem = state.outage or state.closing or state.transfers.problem
        with contextlib.suppress(StoreError):
            if state.store.problem:
                state.store.probe()
        state.nodes.tend(self.exchange.take_listened(), self._provisioner.suspensions)
        state.attempts.wakes.tend()
        state.late_holds.check()
        state.usage.flush()
        served = {
            node.id: ServedNode(
                bool(self.site.node_type(node.allocation.node_type).default_image), node.service_problems
            )
            for node in state.nodes.alive()
            if node.has_slot and capabilities.SERVICES in node.agent.capabilities
        }
        return state.nodes.slots(), served

    def _check_hooks(self) -> None:
        with contextlib.suppress(StoreError):
            self.state.attempts.check_hooks()
        self.streams.tend()

    def _has_jobs(self) -> bool:
        state, names = self.state, [name for name, node in self.state.nodes.by_name.items() if node.has_slot]
        return any(state.attempts.in_slot_of(name) or count_starters(state.bridge.slots_dir / name) for name in names)

    def _pinned_knobs(self) -> dict[str, str]:
        state = self.state
        allocations = map(state.allocations.get, state.allocations)  # the provisioner may remove one meanwhile
        if not any(allocation and allocation.batch_id and not allocation.ended for allocation in allocations):
            return {}
        has_jobs = any(state.attempts.on(node) for node in state.nodes.by_name.values())
        return pinned.knobs(state.bridge, self.site, has_jobs)

    def _state_statistics(self) -> SiteStatistics:
        state = self.state
        problems = collections.Counter(slot.problem for slot in state.nodes.slots() if slot.problem)
        hosts = collections.defaultdict(list)
        for node in state.nodes.alive():
            hosts[node.id.allocation].append(node.id.host)
        return SiteStatistics(
            hosts=dict(hosts),
            slot_problem=state.slot_problem,
            node_problems=dict(problems.most_common(_MAX_PROBLEMS)),
            usage=state.job_usage(),
            agents=dict(collections.Counter(node.agent.version for node in state.nodes.alive())),
            confinement={
                name: Confinement(*found, [*self.site.types[name].unconfined_owners])
                for name, found in state.nodes.confinements.items()
                if name in self.site.types
            },
            self_tests={
                node.allocation.node_type: node.self_test.failure
                for node in state.nodes.by_name.values()
                if node.self_test.failure
            },
            store_problem=state.store.problem or state.usage.problem,
        )
