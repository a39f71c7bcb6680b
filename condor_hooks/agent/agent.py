"""The agent's main loop on a split node: it keeps a shepherd for each attempt in its orders."""

import contextlib
import os
import selectors
import time
from typing import Dict, List, Optional

from condor_hooks.agent import processes
from condor_hooks.agent.attendant import Attendant
from condor_hooks.agent.courier import SLOWEST_POLL, Courier
from condor_hooks.agent.description import scratch_problem
from condor_hooks.agent.gpus.meter import Meter
from condor_hooks.agent.gpus.probe import Watch
from condor_hooks.agent.pipe import Instruction, Pipe, fork
from condor_hooks.agent.shepherd import Place, Shepherd
from condor_hooks.common.files import remove_tree
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import RETRY, Order, Orders, Outcome, Progress, Usage

_SAMPLE_INTERVAL = 2.0
_BEATS_PER_SURVEY = 3


class _Attempt:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.progress = Progress()
        self.pid = 0
        self.pipe: Optional[Pipe[Progress]] = None

    def record(self, progress: Progress) -> None:
        """The agent and the shepherd each measure a part, and no figure but the GPUs' average ever falls."""
        totals = map(max, self.progress.usage[:-1], progress.usage[:-1])
        self.progress = progress._replace(usage=Usage._make([*totals, progress.usage.gpus]))

    def instruct(self, memory_kb: int = 0) -> None:
        if self.pipe is not None:
            with contextlib.suppress(OSError):  # it is busy or gone, and will be told again
                self.pipe.send(Instruction(self.order, memory_kb))


class Agent:
    def __init__(self, place: Place, courier: Courier) -> None:
        self._place, self._courier = place, courier
        self._attempts: Dict[str, _Attempt] = {}
        self._shepherds: List[int] = []
        self._attendant = Attendant(place)
        self._gpus: Optional[Watch] = None
        if place.settings.gpus is not None:
            interval = _BEATS_PER_SURVEY * place.settings.heartbeat_interval
            self._gpus = Watch(place.settings.gpus, interval, os.path.join(place.scratch, "driver.lock"))
            self._place = place._replace(meter=Meter([device.id for device in self._gpus.survey.devices]))
        self._selector = selectors.PollSelector()
        self._active = time.monotonic()
        self._next_sample = self._next_poll = 0.0

    def run(self) -> None:
        try:
            while not self._courier.leaving:
                self._step()
        finally:
            self._leave()

    def _step(self) -> None:
        courier, now = self._courier, time.monotonic()
        if now >= self._next_poll:
            orders = courier.fetch_orders()
            if orders is not None:
                self._active = now
                self._obey(orders)
            self._next_poll = now + layout.poll_delay(now - self._active, SLOWEST_POLL)
        if self._attendant.step() or (self._gpus is not None and self._gpus.survey != self._gpus.poll()):
            courier.next_report = 0.0
        if now >= self._next_sample:
            self._next_sample = now + _SAMPLE_INTERVAL
            self._sample()
        if now >= courier.next_report:
            self._report()
            if courier.silence > self._place.settings.lease:
                courier.leaving = "nothing was heard from the bridge for %g s" % self._place.settings.lease
        if not courier.left:
            courier.leaving = "the allocation has reached its time limit"
        for key, _ in self._selector.select(min(self._next_poll, courier.next_report) - time.monotonic()):
            self._hear_shepherd(key.data)
        self._reap()

    def _obey(self, orders: Orders) -> None:
        self._attendant.obey(orders.services)
        for name in set(self._attempts) - set(orders.attempts):
            self._dismiss(self._attempts.pop(name))
        for name, order in orders.attempts.items():
            known = self._attempts.get(name)
            if known is None and layout.ATTEMPT.match(name):
                self._start(name, order)
            elif known is not None and known.order != order:
                known.order = order
                known.instruct()

    def _start(self, name: str, order: Order) -> None:
        attempt = self._attempts[name] = _Attempt(order)
        try:
            attempt.pid, connection = fork(
                "the shepherd of " + name,
                lambda agent: Shepherd(self._place, name, order, Pipe(agent, Instruction)).run(),
            )
        except OSError as error:
            self._conclude(attempt, Outcome(RETRY, reason="Cannot start a process: %s" % error))
            return
        attempt.pipe = Pipe(connection, Progress)
        self._selector.register(attempt.pipe, selectors.EVENT_READ, name)
        self._shepherds.append(attempt.pid)

    def _hear_shepherd(self, name: str) -> None:
        attempt = self._attempts[name]
        assert attempt.pipe is not None
        try:
            for progress in attempt.pipe.receive():
                if progress.stages != attempt.progress.stages:
                    self._hurry()
                steps = {step: self._courier.age(when) for step, when in (progress.steps or {}).items()}
                attempt.record(progress._replace(steps=steps or None))
                if progress.outcome is not None:
                    self._conclude(attempt, progress.outcome)
        except EOFError:
            self._dismiss(attempt)
            if attempt.progress.outcome is None:
                self._conclude(attempt, Outcome(RETRY, reason="The process that watched the job was killed"))
                self._kill_strays(attempt.pid)
                remove_tree(os.path.join(self._place.scratch, name))

    def _conclude(self, attempt: _Attempt, outcome: Outcome) -> None:
        attempt.progress = attempt.progress._replace(outcome=outcome)
        if outcome.service:
            self._attendant.doubt()
        self._hurry()

    def _hurry(self) -> None:
        self._active = time.monotonic()
        self._courier.next_report = self._next_poll = 0.0

    def _dismiss(self, attempt: _Attempt) -> None:
        """A shepherd whose pipe closes kills its job and cleans up."""
        if attempt.pipe is not None:
            self._selector.unregister(attempt.pipe)
            attempt.pipe.connection.close()
            attempt.pipe = None

    def _kill_strays(self, dead_shepherd: int) -> None:
        table = processes.Table()
        ours = [*self._shepherds, self._attendant.pid, self._place.meter.pid if self._place.meter else 0]
        living = [pid for pid in ours if pid not in (dead_shepherd, 0)]
        watched = {*living, *(process.pid for pid in living for process in table.descendants(pid))}
        processes.kill(process for process in table.descendants(os.getpid()) if process.pid not in watched)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            for pid, _ in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid in self._shepherds:
                    self._shepherds.remove(pid)

    def _sample(self) -> None:
        """One pass over /proc serves all jobs."""
        running = [attempt for attempt in self._attempts.values() if attempt.progress.outcome is None]
        if not running:
            return
        table = processes.Table()
        for attempt in (attempt for attempt in running if attempt.pid in table.by_pid):
            usage = table.usage(attempt.pid)._replace(gpus=attempt.progress.usage.gpus)
            attempt.record(attempt.progress._replace(usage=usage))
            attempt.instruct(usage.memory_kb)

    def _report(self) -> None:
        progress = {name: attempt.progress for name, attempt in self._attempts.items()}
        problem = scratch_problem(self._place.scratch, self._place.tools.chirp)
        self._courier.report(
            progress, problem, None, self._attendant.problems, self._gpus.survey if self._gpus else None
        )

    def _leave(self) -> None:
        self._courier.begin_to_leave()
        self._attendant.dismiss()
        for attempt in self._attempts.values():
            self._dismiss(attempt)
        self._report()
        deadline = time.monotonic() + 20
        while self._shepherds and time.monotonic() < deadline:
            time.sleep(0.02)
            self._reap()
        processes.kill_descendants()
