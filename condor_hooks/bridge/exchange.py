"""The loop that reads all nodes' reports and writes their orders, one tick at a time."""

from __future__ import annotations

import logging
import secrets
import threading
import time

from condor_hooks.backends import Mailbox
from condor_hooks.bridge.state import SiteState
from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged, Error, Refused, StoreError
from condor_hooks.protocol import layout
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Report
from condor_hooks.ssh import LinkDown

log = logging.getLogger(__name__)
SLOWEST_TICK = 0.4
_MAX_LISTING = 50000
_MAX_READ = 64 << 20  # in one tick
_PROBE = bytes(8192)  # too large to hide in an inode


class Exchange:
    def __init__(self, state: SiteState, directory: Mailbox) -> None:
        self._state, self._site, self._directory, self._clock = state, state.site, directory, state.clock
        self._worked = self._active = state.clock()
        self._subject = "the cluster" if state.site.has_pods else "the shared filesystem"
        self._place = "the pods' relay" if state.site.has_pods else "the rendezvous directory"
        self._listened = 0.0
        self._failure = "it has not been reached yet"
        self._unwritable = ""
        self._next_probe = 0.0
        self._placeholder: list[str] = []
        self._doubtful: dict[str, float] = {}  # files that may yet become whole, and when they were first seen
        self.ticks = self._marked_tick = 0
        self.seconds = 0.0

    @property
    def link_problem(self) -> str:
        """Why a node's report would not arrive now."""
        return self.problem or (self._failure and f"{self._subject} is out of reach: {self._failure}")

    @property
    def problem(self) -> str:
        """Why the site should get no new jobs."""
        if self._clock() - self._worked > self._site.link_timeout:
            return f"{self._subject} is out of reach: {self._failure or 'it does not answer'}"
        return self._unwritable

    def mark(self) -> None:
        """The tick that is under way may have taken its orders already, so those of now go with the next."""
        self._marked_tick = self.ticks + 2

    @property
    def is_behind_mark(self) -> bool:
        """Whether orders from before the mark may still be unwritten, while there is hope for the link."""
        return self.ticks < self._marked_tick and not self.problem

    def take_listened(self) -> float:
        """For how long, since the last call, a node's silence can be held against it."""
        listened, self._listened = self._listened, 0.0
        return listened

    def run(self, turn: threading.Lock) -> None:
        """`turn` is held while the session is in use."""
        while True:
            with turn:
                self.tick()
            if self._failure:
                time.sleep(SLOWEST_TICK)
            else:
                self._state.outbox.changed.wait(layout.poll_delay(self._clock() - self._active, SLOWEST_TICK))

    def tick(self) -> None:
        began = self._clock()
        try:
            self._send_orders(began)
            self._read_reports()
            self._probe()
        except (LinkDown, OSError) as error:
            # At the first start, the provisioner has yet to make the folder.
            if str(error) != self._failure and (self.ticks or not isinstance(error, FileNotFoundError)):
                log.warning("%s: cannot reach %s: %s", self._site.id, self._place, error)
            self._failure = str(error)
            return
        now = self._clock()
        if self._failure:
            log.info("%s: %s is within reach", self._site.id, self._place)
        elif not self._unwritable:  # on a full filesystem, nodes cannot report either
            self._listened += min(now - self._worked, self._site.heartbeat_interval)
        self._worked, self._failure = now, ""
        self.ticks += 1
        self.seconds += now - began

    def _send_orders(self, now: float) -> None:
        orders, obsolete = self._state.call(self._state.nodes.take_orders)
        try:
            # One that fails is written again when the node's report shows that it never came.
            self._directory.write_files({name: codec.seal(orders[name]) for name in orders})
            self._directory.remove(obsolete)
        except LinkDown:
            self._state.call(self._state.nodes.repeat_orders, now, obsolete)
            raise
        if orders:
            self._active = now

    def _read_reports(self) -> None:
        listing = self._directory.list(layout.REPORTS, _MAX_LISTING)
        listing = {f"{layout.REPORTS}/{name}": size for name, size in listing.items()}
        self._doubtful = {path: since for path, since in self._doubtful.items() if path in listing}
        wanted, done = self._choose(listing)
        contents = self._directory.read_files({path: listing[path] for path in wanted})
        for path, (node, _) in wanted.items():
            try:
                report = codec.unseal(Report, contents.get(path, b""))
                if self._state.call(self._state.nodes.apply_report, node, report):
                    self._active = self._clock()
            except StoreError:  # it stays where it is, since a node's last report is not repeated
                continue
            except Damaged as error:
                if not self._overdue(path):
                    continue
                log.warning("%s: dropped %s: %s", self._site.id, path, error)
            except (Refused, Error) as error:
                log.warning("%s: refused %s: %s", self._site.id, path, error)
            done.append(path)
        self._directory.remove(done)

    def _choose(self, listing: dict[str, int]) -> tuple[dict[str, tuple[NodeId, int]], list[str]]:
        """The reports to read, oldest first, and the files to remove unread."""
        wanted, done, budget = {}, [], _MAX_READ
        for path, size in listing.items():
            named = layout.parse_report_name(path.rpartition("/")[2])
            if named is None:
                if self._overdue(path):
                    self._doubtful[path] = self._clock()  # a folder stays, and is not tried at each tick
                    done.append(path)
            elif not 0 <= size <= self._site.max_report_size:
                if path not in self._doubtful or self._overdue(path):
                    log.warning("%s: refused %s: it is too large, or not a plain file", self._site.id, path)
                    self._doubtful[path] = self._clock()
                    done.append(path)
            elif named[0].allocation not in self._state.allocations:
                done.append(path)
            elif budget > 0:
                wanted[path] = named
                budget -= size
        return dict(sorted(wanted.items(), key=lambda item: item[1][1])), done

    def _overdue(self, path: str) -> bool:
        now = self._clock()
        return now - self._doubtful.setdefault(path, now) > 2 * self._site.heartbeat_interval

    def _probe(self) -> None:
        """A full filesystem silences the nodes, and must not be taken for their death."""
        if self._clock() < self._next_probe:
            return
        name = f"{layout.REPORTS}/probe.{secrets.token_hex(4)}"
        # An empty file stays until the next probe, so that no purge finds the folder empty.
        earlier, self._placeholder = self._placeholder, [f"{name}.stays"]
        failure = self._directory.write_files({name: _PROBE, self._placeholder[0]: b""}).get(name)
        self._directory.remove([name, *earlier])
        problem = f"the shared filesystem is full or cannot be written: {failure}" if failure else ""
        if problem != self._unwritable:
            log.warning("%s: %s", self._site.id, problem or "the shared filesystem can be written again")
        self._unwritable = problem
        self._next_probe = self._clock() + self._site.heartbeat_interval
