"""A node's side of the rendezvous directory: orders come in, and reports go out."""

import logging
import os
import re
import time
from typing import List, Optional

from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.description import allocation_times
from condor_hooks.agent.purges import SharedFiles
from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.common.text import printable
from condor_hooks.protocol.capabilities import AgentInfo
from condor_hooks.protocol.messages import Description, Orders, Report, usable

log = logging.getLogger(__name__)
SLOWEST_POLL = 0.8
LATE_HEARTBEATS = 3  # For this long, a missing or damaged file on the shared filesystem may yet appear whole.
_MAX_ORDERS = 16 << 20
_LONGEST_FAREWELL = 20


class RendezvousClient:
    def __init__(self, context: NodeContext, description: Description, agent: AgentInfo, ignored: List[str]) -> None:
        """`ignored` names the fields of the settings that this agent does not know."""
        self._context, self.description, self._agent, self._ignored_settings = context, description, agent, ignored
        self.leaving = ""  # Why the agent leaves, once it does.
        self.unreadable = ""  # Why the newest orders cannot be read.
        self.next_report = 0.0
        self._orders_problem = ""
        self._heard = self._readable = time.monotonic()
        age, granted = allocation_times(context.settings.lifetime)
        self._began = self._heard - age
        self._ends = self._began + usable(granted)
        self._orders_seen = self._serial = 0
        self._last_report: Optional[str] = None
        self._note_problem([])
        self._files = SharedFiles(context)

    @property
    def silence(self) -> float:
        """The seconds since the last sign of the bridge."""
        return time.monotonic() - self._heard

    @property
    def time_left(self) -> float:
        return max(0.0, self._ends - time.monotonic())

    def age(self, when: float) -> float:
        """The allocation's age at this monotonic time."""
        return round(max(0.0, when - self._began), 3)

    def fetch_orders(self) -> Optional[Orders]:
        """The newest orders, unless they have been seen. Unknown fields are left out, and the bridge is told."""
        folder, orders = self._context.shared(self._context.node.orders), None
        unknown: List[str] = []
        try:
            serials = sorted(int(name) for name in os.listdir(folder) if re.match(r"[0-9]{1,18}\Z", name))
            if serials and serials[-1] > self._orders_seen:
                orders = codec.read(Orders, os.path.join(folder, str(serials[-1])), unknown, _MAX_ORDERS)
                self._orders_seen, self._heard = serials[-1], time.monotonic()
                if orders.leave:
                    self.leaving = "the bridge said so"
        except (OSError, Refused) as error:
            if isinstance(error, FileNotFoundError):
                self._repair()
            is_overdue = time.monotonic() - self._readable > LATE_HEARTBEATS * self._context.settings.heartbeat_interval
            if is_overdue or not isinstance(error, (OSError, Damaged)):
                self.unreadable = "the agent cannot read its orders: %s" % (getattr(error, "strerror", "") or error)
                self._note_problem([])
            return None
        self._readable = time.monotonic()
        if orders is not None or self.unreadable:
            self.unreadable = ""
            self._note_problem(unknown)
        for serial in serials:
            remove_tree(os.path.join(folder, str(serial)))
        return orders

    def _repair(self) -> None:
        if not self._files.repair():
            self.leaving = self.leaving or "its allocation's folder has been removed from the site's DIRECTORY"

    def _note_problem(self, unknown: List[str]) -> None:
        names = ", ".join(sorted({*self._ignored_settings, *unknown}))
        problem = printable(self.unreadable or (names and "the agent ignores fields that it does not know: " + names))
        if problem != self._orders_problem:
            log.warning("%s", problem or "the agent understands its orders again")
            self._orders_problem, self.next_report = problem, 0.0

    def new_report(self, problem: str) -> Report:
        """What every report says. A workload adds its own parts. `problem` is why the node should get no jobs."""
        return Report(
            self.description,
            self._orders_seen,
            attempts={},
            problem=self.leaving or self.unreadable or problem,
            leaving=bool(self.leaving),
            age=self.age(time.monotonic()),
            left=round(self.time_left, 1),
            agent=self._agent,
            orders_problem=self._orders_problem or None,
        )

    def send(self, report: Report) -> Optional[bool]:
        """Returns whether the bridge has read the report before, or None if this one could not be written."""
        self.next_report = time.monotonic() + self._context.settings.heartbeat_interval
        self._serial += 1
        self._repair()
        path = self._context.shared(self._context.node.report(self._serial))
        try:
            codec.write(path, report)
        except OSError as error:
            log.warning("cannot report: %s", error)
            return None
        previous, self._last_report = self._last_report, path
        try:
            if previous is not None:
                os.unlink(previous)
        except FileNotFoundError:
            # The bridge removes what it has read. That renews the lease, unless the node cannot follow its orders.
            if not self.unreadable:
                self._heard = time.monotonic()
            return True
        except OSError as error:
            log.warning("cannot remove a report: %s", error)
        return False

    def wait_until_read(self) -> None:
        """Give the bridge a heartbeat's time to read the last report."""
        deadline = time.monotonic() + min(self._context.settings.heartbeat_interval, _LONGEST_FAREWELL)
        while self._last_report and os.path.exists(self._last_report) and time.monotonic() < deadline:
            time.sleep(0.1)
