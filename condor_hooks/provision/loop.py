"""The provisioner's cycle: gather what a decision needs, carry the decision out, and tell the operator."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Protocol

from condor_hooks.backends import Backend, BatchState, ListedJob
from condor_hooks.common.errors import Error
from condor_hooks.protocol.messages import Resources
from condor_hooks.provision import downtime, drains, sharing
from condor_hooks.provision.actions import Actions, SiteNodes
from condor_hooks.provision.budget import Budget
from condor_hooks.provision.decide import decide
from condor_hooks.provision.demand import Demand, SlotKind, kind_of
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import (
    Allocation,
    Control,
    Offer,
    ProvisionerStatus,
    RunTimes,
    Situation,
    SlotSample,
    Throttle,
)
from condor_hooks.provision.requests import RequestBoard
from condor_hooks.provision.settings import REQUEST
from condor_hooks.provision.shrinking import Shrinker
from condor_hooks.provision.sizes import SizeTracker
from condor_hooks.provision.suspensions import Suspensions
from condor_hooks.provision.tracker import AllocationTracker, ProvisionerSettings

log = logging.getLogger(__name__)


class Queues(Protocol):
    slot_samples: dict[str, SlotSample]

    def slots(self) -> dict[str, Resources]: ...

    def look(self, now: float, held: set[SlotKind], running: Mapping[str, Allocation]) -> Demand | None:
        """The idle jobs, if it is time to count them. `running` are the allocations that have a slot."""


class Provisioner:
    def __init__(
        self,
        settings: ProvisionerSettings,
        backend: Backend,
        nodes: SiteNodes,
        queues: Queues,
        operator: OperatorFiles,
        allocations: MutableMapping[str, Allocation],
        budget: Budget,
        clock: Callable[[], float] = time.time,
        chores: Callable[[], None] = lambda: None,
        board: RequestBoard | None = None,
        run_times: Callable[[], dict[str, RunTimes]] = dict,
    ) -> None:
        """`chores` are done at the start of each cycle, and may charge the budget."""
        self._settings, self._backend, self._nodes, self._queues = settings, backend, nodes, queues
        self._operator, self._allocations, self._clock = operator, allocations, clock
        self._budget, self._chores, self._board = budget, chores, board
        self._calendar = downtime.Calendar(settings.node_types, backend.downtimes, settings.poll_interval)
        self._control, self._run_times = Control(), run_times
        self._offer: Offer | None = None
        self.suspensions = Suspensions()
        self._swept = self._link_was_down = False
        self._situation = Situation(clock(), self._control.order, [], 0.0, {}, {}, queues.slots())
        self._notes: dict[str, str] = {}
        self._period: str | None = None  # that of the budget when the situation was observed
        last_listing, decisions = 0.0, []
        with contextlib.suppress(Error):
            if (status := operator.status()) is not None:
                self._situation, self._period, last_listing = (
                    status.situation,
                    status.budget_period,
                    status.situation.now,
                )
                decisions = status.decisions
                queues.slot_samples.update(status.specimens)
        self._expired = {**self._situation.expired}
        self._tracker = AllocationTracker(settings, allocations, last_listing)
        terms, learnt = settings.limits.terms, self._situation.sizes
        self._sizes = SizeTracker(settings.site, terms, settings.node_types, allocations, learnt)
        self._actions = Actions(settings, backend, nodes, allocations, budget, self._tracker, self._sizes, clock)
        self._actions.decisions.extend(decisions)
        self._shrinker = Shrinker(
            settings.site, settings.node_types, backend, allocations, budget, self._sizes, self._actions.record, clock
        )

    def run(self) -> None:
        logged = ""
        while True:
            began = self._clock()
            problem = self.step()
            if problem and problem != logged:
                log.warning("%s: cannot tend the allocations: %s", self._settings.site, problem)
            logged = problem
            self._wait(began)

    def step(self) -> str:
        """Run one cycle and write the status. Returns what kept the cycle from its end."""
        problem = ""
        try:
            with self.suspensions.asking():
                self.cycle()
        except Error as error:
            problem = str(error)
        status = ProvisionerStatus(
            self._clock(),
            problem,
            self._situation,
            self._notes,
            [*self._actions.decisions],
            {**self._queues.slot_samples},
            self._period,
            None if problem else self._offer,
        )
        try:
            self._operator.publish(status)
        except OSError as error:
            return problem or f"cannot write the status: {error}"
        return problem

    def cycle(self) -> None:
        self._link_was_down = bool(self._nodes.link_problem())
        self._take_orders()
        self._chores()
        if self._situation.tally is None or self._situation.tally.terms != self._settings.limits.terms:
            self._situation = self._with_budget(self._situation)  # so that new knobs show even without a link
        if not self._swept:
            self._backend.prepare()
            for name in self._backend.leftovers(self._allocations):
                self._backend.remove(name)
            self._swept = True
        elif self._link_was_down:  # as when a purge of the filesystem has taken the rendezvous directory
            with contextlib.suppress(Error):
                self._backend.prepare()
        node_types = self._settings.node_types
        clusters = {cluster for node_type in node_types.values() for cluster in node_type.clusters or [""]}
        clusters |= {allocation.cluster for allocation in self._allocations.values() if allocation.batch_id}
        listing = self._backend.list(clusters, self._tracker.known_ids())
        self.suspensions.names = frozenset(name for name, listed in listing.items() if listed.suspended)
        self._take_orders()  # The nodes may have obeyed one meanwhile, and must not seem to have failed.
        # The nodes come first, so that a job which starts in between is not counted twice.
        situation = self._situation = drains.applied(self._observe(listing), self._control)
        running = {live.name: live.allocation for live in situation.held if live.nodes.rooms}
        demand = self._queues.look(situation.now, {*map(kind_of, situation.held)}, running)
        gaps = self._calendar.gaps(situation, self._control)
        requests = self._board.current(situation.requests or (), self._clock()) if self._board else []
        situation = situation._replace(slots=self._queues.slots(), gaps=gaps or None, requests=requests or None)
        if self._settings.limits.max_job_wait:
            situation = situation._replace(run_times=self._run_times())
        self._situation, plan = situation, decide(self._settings.limits, node_types, situation, demand)
        for name in (name for name, node_type in node_types.items() if node_type.policy == REQUEST):
            plan.notes[name] = "; ".join([plan.notes.get(name, ""), *(self._board.problems if self._board else ())])
        for name in plan.notes:
            plan.notes[name] += f"; {refusal}" if (refusal := self._shrinker.note(name)) else ""
        self._notes = {name: plan.notes.get(name) or self._notes.get(name, "") for name in node_types}
        if demand is not None:
            self._offer = sharing.offer(situation, demand, plan, self._settings.limits.max_job_wait)
        self._expired.update(dict.fromkeys(plan.expired, situation.now))
        unusable = dict.fromkeys(self._purged(situation), "the files with which its nodes start are missing")
        unusable |= dict.fromkeys(self._control.revoked or (), "its token is revoked")
        self._actions.carry_out(plan, situation, listing, unusable)
        self._shrinker.tend(situation.held if plan.trusted else ())

    def _purged(self, situation: Situation) -> Collection[str]:
        """A filesystem that hangs must not keep allocations from being cancelled."""
        waiting = [live.name for live in situation.held if live.state == BatchState.PENDING and not live.nodes.seen]
        with contextlib.suppress(Error):
            return () if self._nodes.link_problem() else self._backend.purged(waiting)
        return ()

    def _wait(self, last_cycle: float) -> None:
        """Wait until the next cycle is due, an order comes or falls due, a node is silent, or the link is back."""
        pause = min(self._settings.poll_interval, drains.next_change(self._control, last_cycle) - self._clock())
        until = time.monotonic() + pause
        while time.monotonic() < until and not self._has_new_orders():
            time.sleep(min(0.25, pause))
            if self.suspensions.is_wanted or (self._link_was_down and not self._nodes.link_problem()):
                return

    def _has_new_orders(self) -> bool:
        with contextlib.suppress(Error):
            return self._operator.control() != self._control
        return False

    def _take_orders(self) -> None:
        control = self._operator.control()
        if control.resumed != self._control.resumed:
            self._tracker.streaks.clear()
            self._expired = {name: when for name, when in self._expired.items() if when > control.resumed}
        self._control = control
        self._situation = self._situation._replace(order=drains.order(control, self._clock()))

    def _observe(self, listing: Mapping[str, ListedJob]) -> Situation:
        nodes, now, link_problem = self._nodes.summaries(), self._clock(), self._nodes.link_problem()
        held = self._sizes.observe(self._tracker.observe(listing, nodes, now, link_problem))
        throttles = self._tracker.throttles(held, now)
        for name, node_type in self._settings.node_types.items():
            if reason := link_problem or self._nodes.slot_problem(node_type.workload):
                throttles[name] = Throttle(0, reason)
        situation = Situation(now, self._control.order, held, 0.0, throttles, {**self._expired}, self._situation.slots)
        return self._with_budget(situation._replace(gaps=self._situation.gaps, requests=self._situation.requests))

    def _with_budget(self, situation: Situation) -> Situation:
        (spent, tally), self._period = self._budget.count(self._clock()), self._settings.limits.terms.period
        return situation._replace(spent=spent, tally=tally, sizes={**self._sizes.learnt})
