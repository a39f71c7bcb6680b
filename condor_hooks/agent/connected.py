"""The agent's main loop on a connected node: it keeps a real startd, and tells the bridge how busy that is."""

import logging
import time
from typing import Dict, List

from condor_hooks.agent.claims import Claims
from condor_hooks.agent.courier import SLOWEST_POLL, Courier
from condor_hooks.agent.description import scratch_problem
from condor_hooks.agent.shepherd import Place
from condor_hooks.agent.startd import Startd
from condor_hooks.protocol.messages import Ending, Orders, Resources, StartdLoad, StartdSettings

log = logging.getLogger(__name__)
_STEP = 0.2
_SETTLE = 3.0  # for a claim that was made just before the startd heard that it drains
_KEPT_ENDINGS = 100


class ConnectedAgent:
    def __init__(self, place: Place, courier: Courier, settings: StartdSettings) -> None:
        self._place, self._courier, self._settings = place, courier, settings
        self._startd = Startd(place, settings, courier.description, courier.left)
        self._claims = Claims(self._startd.notes, courier.age)
        self._told: List[str] = []  # the claims that had ended in the last report
        self._orders = Orders({})
        self._problem = ""
        self._used = Resources()
        self._worked = False
        self._endings: Dict[str, Ending] = {}
        self._ended = 0
        self._busy = self._open = time.monotonic()  # when it last was
        self._next_poll = 0.0

    def run(self) -> None:
        """A node reports only once its startd is up, so one that cannot start counts as a failure."""
        courier, up = self._courier, False
        try:
            while not courier.leaving:
                if self._startd.has_ended():
                    courier.leaving = "the startd has ended: " + self._startd.last_words()
                up = up or self._startd.is_up()
                if up:
                    self._step()
                time.sleep(_STEP)
        finally:
            courier.begin_to_leave()
            if not self._worked:
                log.info("no job ran, and the startd's log ends: %s", self._startd.last_words())
            self._startd.stop()
            if up:
                self._report()

    def _step(self) -> None:
        courier, now = self._courier, time.monotonic()
        if now >= self._next_poll:
            self._next_poll = now + SLOWEST_POLL
            self._orders = courier.fetch_orders() or self._orders
            self._sample(now)
        draining = self._orders.drain or courier.left <= self._settings.drain
        if not draining:
            self._open = now
        problem = self._orders.problem or ("its allocation is draining" if draining else self._own_problem())
        if problem != self._problem:
            self._problem = problem
            self._startd.tell(problem)
        if now >= courier.next_report:
            self._report()

        idle = now - self._busy
        if not courier.left:
            courier.leaving = "the allocation has reached its time limit"
        elif min(idle, now - self._open) > _SETTLE:
            courier.leaving = "it has drained"
        elif min(idle, courier.silence) > self._settings.idle_timeout + 2 * self._place.settings.heartbeat_interval:
            courier.leaving = "it is empty, and nothing is heard from the bridge"

    def _sample(self, now: float) -> None:
        used = self._startd.used()
        if used != self._used:
            self._used, self._courier.next_report = used, 0.0
        if used.cpus:
            self._busy, self._worked = now, True
        self._count(self._claims.take_notes())

    def _count(self, endings: List[Ending]) -> None:
        for ending in endings:
            self._busy, self._worked = time.monotonic(), True
            self._ended += 1
            self._endings[str(self._ended)] = ending
            self._endings.pop(str(self._ended - _KEPT_ENDINGS), None)

    def _own_problem(self) -> str:
        return scratch_problem(self._place.scratch, self._startd.launcher)

    def _report(self) -> None:
        self._count(self._claims.measure())
        claims = self._claims.untold()
        load = StartdLoad(
            self._used, round(time.monotonic() - self._busy, 1), self._worked, self._endings, claims or None
        )
        was_read = self._courier.report({}, self._own_problem(), load)
        if was_read:
            self._claims.forget(self._told)
        if was_read is not None:
            self._told = [number for number, claim in claims.items() if claim.outcome is not None]
