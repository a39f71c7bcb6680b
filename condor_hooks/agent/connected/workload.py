"""The agent's main loop on a connected node. It keeps a real startd, and tells the bridge how busy that is."""

import logging
import math
import os
import time
from typing import Dict, List, Optional, Tuple

from condor_hooks.agent.connected import setup, trial
from condor_hooks.agent.connected.job_tracker import JobTracker
from condor_hooks.agent.connected.startd import Startd
from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.description import scratch_problem
from condor_hooks.agent.limits.scratch import ScratchWatcher
from condor_hooks.agent.pipe import readable
from condor_hooks.agent.rendezvous import SLOWEST_POLL, RendezvousClient
from condor_hooks.agent.workload import Workload
from condor_hooks.protocol import capabilities, layout
from condor_hooks.protocol.messages import TESTING, Ending, Orders, Resources, SelfTestResult, StartdLoad
from condor_hooks.protocol.starter_deaths import StarterDeaths

log = logging.getLogger(__name__)
_STEP = 0.2
_SAMPLE_INTERVAL = 1.5  # It is rounded up to the polls.
_SETTLE = 3.0  # A claim that was made just before the startd began to drain has this long to start its job.
_KEPT_ENDINGS = 100


class ConnectedWorkload(Workload):
    CAPABILITIES = (capabilities.CONFINEMENT, capabilities.DEADLINES, capabilities.DRAIN, capabilities.SELF_TEST)

    def __init__(self, context: NodeContext, rendezvous: RendezvousClient, token_file: str = "") -> None:
        assert context.settings.startd is not None
        token_file = token_file or context.shared(os.path.join(context.node.allocation, layout.TOKEN))
        self._context, self._rendezvous, self._settings = context, rendezvous, context.settings.startd
        self._scratch = ScratchWatcher(context.scratch, attachable=True)
        self._startd = Startd(context, self._settings, rendezvous.description, rendezvous.time_left, token_file)
        self._deaths = StarterDeaths(os.path.join(context.scratch, "log"))
        self._jobs = JobTracker(self._startd.notes, rendezvous.age)
        self._reported_as_ended: List[str] = []
        self._orders = Orders({})
        self._test_result: Optional[SelfTestResult] = None
        self._published: Tuple[str, Optional[float], Optional[float], str] = (self._test_problem(), None, None, "")
        self._used = Resources()
        self._is_up = self._has_worked = False
        self._endings: Dict[str, Ending] = {}
        self._ended = 0
        self._began = self._last_busy = self._last_open = time.monotonic()
        self._next_poll = self._next_measurement = 0.0

    def step(self) -> None:
        """A node reports only once its startd is up, so a startd that cannot start counts as a failed allocation."""
        if self._startd.has_ended() and self._startd.is_launched():
            self._rendezvous.leaving = "the startd has ended: " + self._startd.log_excerpt()
        elif self._startd.has_ended():
            self._rendezvous.leaving = "the PROLOGUE, the STARTD_IMAGE or the search for HTCondor has failed"
        self._follow_self_test()
        if not self._is_up and self._startd.is_up():
            self._is_up, found = True, setup.read(self._context.scratch)
            self._rendezvous.description = self._rendezvous.description._replace(
                confinement=found.confinement, confinement_problem=found.confinement_problem[:500] or None
            )
        if self._is_up:
            self._supervise()
        if readable([self._scratch.pipe], _STEP):
            self._pass_on_shortage()

    def stop(self) -> None:
        if not self._has_worked and self._startd.is_launched():
            log.info("no job ran, and the startd's log ends: %s", self._startd.log_excerpt())
        self._scratch.pipe.close()
        self._startd.stop()
        if self._is_up:
            self._report()

    def _supervise(self) -> None:
        rendezvous, now = self._rendezvous, time.monotonic()
        if now >= self._next_poll:
            self._next_poll = now + SLOWEST_POLL
            self._orders = rendezvous.fetch_orders() or self._orders
            self._sample(now)
        draining = self._orders.drain or rendezvous.time_left <= self._settings.drain
        if not draining:
            self._last_open = now
        problem = self._orders.problem or ("its allocation is draining" if draining else self._own_problem())
        self._set_problem(problem or self._test_problem())
        if now >= rendezvous.next_report:
            self._report()

        idle, heartbeat = now - self._last_busy, self._context.settings.heartbeat_interval
        if min(idle, now - self._last_open) > _SETTLE:
            rendezvous.leaving = "it has drained"
        elif time.time() > self._time_at(self._orders.dies) + 2 * heartbeat:  # The bridge cannot be heard.
            rendezvous.leaving = "the deadline of a drain has passed"
        elif min(idle, rendezvous.silence) > self._settings.idle_timeout + 2 * heartbeat:
            rendezvous.leaving = rendezvous.unreadable or "it is empty, and nothing is heard from the bridge"

    def _time_at(self, age: Optional[float]) -> float:
        return math.inf if age is None else time.time() + age - self._rendezvous.age(time.monotonic())

    def _follow_self_test(self) -> None:
        test, now = self._startd.self_test, time.monotonic()
        if test is None or not self._test_problem():
            return
        result = trial.result(self._context.scratch)
        if result != self._test_result:
            self._test_result, self._rendezvous.next_report = result, 0.0
            if not self._is_up:  # The startd then begins with the result.
                self._set_problem(self._test_problem())
        if result is None and not self._startd.is_launched():
            if now - self._began > test.timeout:
                hung = "the PROLOGUE or the STARTD_IMAGE did not finish within SELF_TEST_TIMEOUT, which is %g s"
                self._rendezvous.leaving = hung % test.timeout
        elif result is None and now - self._began < 2 * test.timeout and not self._orders.drain:
            self._last_busy = now  # No job could have come, so this is not idleness.
        elif result is None and now - self._began > 2 * test.timeout + 60:
            self._rendezvous.leaving = "its self-test has ended without a result"

    def _test_problem(self) -> str:
        if self._test_result is not None:
            return self._test_result.reason
        return TESTING if self._startd.self_test else ""

    def _set_problem(self, problem: str) -> None:
        state = problem, self._orders.retires, self._orders.dies, self._startd.only_user
        if state != self._published:
            self._published = state
            self._startd.set_problem(problem, self._time_at(self._orders.retires), self._time_at(self._orders.dies))

    def _pass_on_shortage(self) -> None:
        try:
            self._scratch.pipe.receive()
        except EOFError:
            self._rendezvous.leaving = self._rendezvous.leaving or "the watcher of the scratch space was killed"
        self._jobs.wake_wrappers()

    def _sample(self, now: float) -> None:
        self._startd.follow_gpus()
        used = self._startd.used()
        if used != self._used:
            self._used, self._rendezvous.next_report = used, 0.0
        if used.cpus:
            self._last_busy, self._has_worked = now, True
        if self._startd.is_deaf():
            self._rendezvous.leaving = self._rendezvous.leaving or "condor_shared_port has ended"
        is_due = now >= self._next_measurement
        if is_due:
            self._next_measurement = now + _SAMPLE_INTERVAL
        self._record_endings(self._jobs.measure() if is_due else self._jobs.read_notes())

    def _record_endings(self, endings: List[Ending]) -> None:
        for ending in endings:
            self._last_busy, self._has_worked = time.monotonic(), True
            self._ended += 1
            self._endings[str(self._ended)] = ending
            self._endings.pop(str(self._ended - _KEPT_ENDINGS), None)

    def _own_problem(self) -> str:
        return scratch_problem(self._context.scratch, self._startd.launcher)

    def _report(self) -> None:
        self._record_endings(self._jobs.measure())
        jobs, idle = self._jobs.to_report(), round(time.monotonic() - self._last_busy, 1)
        load = StartdLoad(self._used, idle, self._has_worked, self._endings, jobs or None)
        load = load._replace(starter_problem=self._deaths.problem(time.monotonic()) or None)
        load = load._replace(has_only_user=bool(self._startd.only_user) or None)
        report = self._rendezvous.new_report(self._own_problem())
        gpus = self._startd.gpus.survey if self._startd.gpus else None
        was_read = self._rendezvous.send(report._replace(load=load, gpus=gpus, self_test=self._test_result))
        if was_read:
            self._jobs.forget(self._reported_as_ended)
        if was_read is not None:
            self._reported_as_ended = [number for number, job in jobs.items() if job.outcome is not None]
