"""All that the daemon believes about one site, and the one thread that may look at it or change it.

Other threads hand that thread a function with `call`. So nothing here needs a lock, and nothing here uses a link.
"""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from condor_hooks.bridge import file_owners, ledger
from condor_hooks.bridge.attempt_transfers import AttemptTransfers
from condor_hooks.bridge.attempts import AttemptRegistry
from condor_hooks.bridge.cache_index import CacheIndex
from condor_hooks.bridge.health import NodeHealth
from condor_hooks.bridge.kept_results import KeptResults
from condor_hooks.bridge.late_holds import LateHolds
from condor_hooks.bridge.nodes import NodeRegistry
from condor_hooks.bridge.orphans import Orphans
from condor_hooks.bridge.outbox import Outbox
from condor_hooks.bridge.room import Room
from condor_hooks.bridge.store import Changes, Store, Table
from condor_hooks.bridge.uids import UidPool
from condor_hooks.bridge.usage import UsageRecorder
from condor_hooks.bridge.workload import Workloads
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.data.records import TransferTotals
from condor_hooks.data.transfer_queue import TransferQueue
from condor_hooks.hook.calls import PHASES, RUNNING
from condor_hooks.protocol.layout import NodeId
from condor_hooks.provision.records import ALLOCATION_CHANGES, Allocation, Control
from condor_hooks.status.statistics import JobUsage

T = TypeVar("T")
_LEDGER_PATIENCE = 0.02  # enough for another site's write; an operator's command may hold the lock for minutes
_PEEK_PATIENCE = 0.5


class SiteState:
    def __init__(
        self,
        bridge: Bridge,
        site: Site,
        store: Store,
        uids: UidPool,
        workloads: Workloads,
        run: int,
        clock: Callable[[], float] = time.monotonic,
        time_of_day: Callable[[], float] = time.time,
    ) -> None:
        """`run` grows with each start of the daemon."""
        self.bridge, self.site, self.store, self.uids, self.workloads = bridge, site, store, uids, workloads
        self.clock, self.time_of_day = clock, time_of_day
        self._thread = futures.ThreadPoolExecutor(1, f"the state of {site.id}")
        self._asked: dict[object, futures.Future[Any]] = {}
        self._answers: dict[object, Any] = {}
        self.outage = ""  # why no job can come through the bridge now
        self.control = Control()  # the operator's orders, as they were last read
        self.closing = ""  # how the bridge is shutting down, which the main thread sets
        self.slot_problem = ""  # one of those, or why the transfer queue wants no more jobs
        # Four parts serve other threads too: the provisioner alone writes the allocations, and the others have locks.
        self.allocations = self.table("allocation", Allocation, ALLOCATION_CHANGES)
        self.transfers = TransferQueue(site.staging, self.table("tally", TransferTotals), clock)
        self.file_owners = file_owners.FileOwners(store.path.with_name(file_owners.FILE))
        self.lost_startds: queue.SimpleQueue[NodeId] = queue.SimpleQueue()
        self.outbox = Outbox(run)
        self.cache = CacheIndex(self)
        self.health = NodeHealth(site.max_node_failures, site.node_rest)
        entries = ledger.Ledger(store.path.with_name(ledger.FILE), timeout=_LEDGER_PATIENCE)
        budgets = [other.limits.terms for other in bridge.hpc_sites.values()]
        self.usage = UsageRecorder(site, entries, self.table("entry", ledger.Entry), time_of_day, budgets)
        self.late_holds = LateHolds(bridge.slot_logs, self.usage)
        self.results = KeptResults(self)
        try:
            self.nodes = NodeRegistry(self)
            self.attempts = AttemptRegistry(self)
        except KeyError as missing:
            raise store.damaged(f"it lacks the record of {missing}") from None
        self.orphans = Orphans(self)
        self.room = Room(self)
        self.staging = AttemptTransfers(self)
        self.usage.close_orphans(self.attempts, [node.id for node in self.nodes.alive() if not node.has_slot])

    def job_usage(self) -> JobUsage:
        """The core-seconds include running jobs up to a heartbeat ago, and never fall."""
        jobs = self.attempts.phases()
        jobs[RUNNING] += sum(name not in self.attempts for name in self.usage.running)  # those that have no hook
        return JobUsage(*self.usage.totals, {phase: jobs[phase] for phase in PHASES})

    def table(self, kind: str, record: type[T], changes: Changes | None = None) -> Table[T]:
        return self.store.table(f"{self.site.id}.{kind}", record, changes)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Run a function on the state thread, and return its result or raise its exception."""
        return self._thread.submit(function, *arguments).result()

    def peek(self, function: Callable[..., T], *arguments: object) -> T:
        """Like `call`, for the main thread: while the state thread waits for the disk, the last answer will do."""
        patience = 0.0
        if function not in self._asked:
            self._asked[function], patience = self._thread.submit(function, *arguments), _PEEK_PATIENCE
        if futures.wait([self._asked[function]], patience if function in self._answers else None).done:
            self._answers[function] = self._asked.pop(function).result()
        answer: T = self._answers[function]
        return answer
