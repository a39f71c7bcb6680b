"""A node's side of the rendezvous: orders come in, and reports go out."""

import logging
import os
import re
import signal
import time
from typing import Dict, Optional

from condor_hooks.agent.description import term
from condor_hooks.agent.shepherd import Place
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.protocol.gpus import Survey
from condor_hooks.protocol.messages import Description, Orders, Progress, Report, StartdLoad, usable

log = logging.getLogger(__name__)
SLOWEST_POLL = 0.8
_MAX_ORDERS = 16 << 20


class Courier:
    def __init__(self, place: Place, description: Description) -> None:
        self._place, self.description = place, description
        self.leaving = ""  # why
        self.next_report = 0.0
        self._heard = time.monotonic()
        age, granted = term(place.settings.lifetime)
        self._began = self._heard - age
        self._ends = self._began + usable(granted)
        self._orders_seen = self._serial = 0
        self._last_report: Optional[str] = None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "leaving", "the allocation is ending"))
        for folder in (place.node.orders, place.node.data):
            os.makedirs(self._shared(folder), 0o700, exist_ok=True)
        log.info("started: %s", description)

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard

    @property
    def left(self) -> float:
        return max(0.0, self._ends - time.monotonic())

    def age(self, when: float) -> float:
        """The allocation's, at this monotonic time."""
        return round(max(0.0, when - self._began), 3)

    def fetch_orders(self) -> Optional[Orders]:
        """The newest, unless they have been seen."""
        folder, orders = self._shared(self._place.node.orders), None
        try:
            serials = sorted(int(name) for name in os.listdir(folder) if re.match(r"[0-9]{1,18}\Z", name))
            if serials and serials[-1] > self._orders_seen:
                with open(os.path.join(folder, str(serials[-1])), "rb") as source:
                    orders = codec.unseal(Orders, source.read(_MAX_ORDERS))
                self._orders_seen, self._heard = serials[-1], time.monotonic()
                if orders.leave:
                    self.leaving = "the bridge said so"
        except (OSError, Refused) as error:
            log.debug("cannot read orders yet: %s", error)
            return None
        for serial in serials:
            remove_tree(os.path.join(folder, str(serial)))
        return orders

    def report(
        self,
        attempts: Dict[str, Progress],
        problem: str,
        load: Optional[StartdLoad] = None,
        services: Optional[Dict[str, str]] = None,
        gpus: Optional[Survey] = None,
    ) -> Optional[bool]:
        """Returns whether the bridge has read the one before, or None if this one could not be written."""
        now = time.monotonic()
        self.next_report = now + self._place.settings.heartbeat_interval
        report = Report(
            self.description,
            self._orders_seen,
            attempts,
            problem=self.leaving or problem,
            leaving=bool(self.leaving),
            age=self.age(now),
            left=round(self.left, 1),
            load=load,
            services=services,
            gpus=gpus,
        )
        self._serial += 1
        path = self._shared(self._place.node.report(self._serial))
        try:
            write_atomically(path, [codec.seal(report)])
        except OSError as error:
            log.warning("cannot report: %s", error)
            return None
        was_read = False
        if self._last_report is not None:
            try:
                os.unlink(self._last_report)
            except FileNotFoundError:  # the bridge removes what it has read, which renews the lease
                self._heard, was_read = time.monotonic(), True
            except OSError as error:
                log.warning("cannot remove a report: %s", error)
        self._last_report = path
        return was_read

    def begin_to_leave(self) -> None:
        self.leaving = self.leaving or "the agent failed"
        log.info("leaving: %s", self.leaving)

    def _shared(self, name: str) -> str:
        return os.path.join(self._place.directory, name)
