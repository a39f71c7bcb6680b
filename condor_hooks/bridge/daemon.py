"""The bridge daemon, which condor_master runs as CONDOR_HOOKS_BRIDGE."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import pwd
import shutil
import time
from collections.abc import Mapping

from condor_hooks import __version__
from condor_hooks.bridge import startup
from condor_hooks.bridge.server import Server
from condor_hooks.bridge.site import SiteRuntime
from condor_hooks.bridge.workload import Workloads
from condor_hooks.common import codec
from condor_hooks.common.daemon import Daemon, Signals, claim, expect_unchanged, run, start_thread
from condor_hooks.condor import config, processes
from condor_hooks.condor.ads import load_htcondor_functions
from condor_hooks.condor.daemon_log import start_log
from condor_hooks.condor.master import Shutdown, Stop
from condor_hooks.config import accounts, in_force, loading, pinned
from condor_hooks.config.settings import PREFIX, Bridge
from condor_hooks.slots.records import SETTLE, SHUTTING_DOWN, WAITING_TO_SHUT_DOWN, SlotList
from condor_hooks.status import statistics

log = logging.getLogger(__name__)
_MIN_FREE_BYTES = 256 << 20
_HOOK_CHECK_INTERVAL = 5.0
_LAST_CALLS = 1.0  # for which the daemon stays after the last job
_LONGEST_FAST_STOP = 10.0


def main(workloads: Workloads) -> None:
    run(BridgeDaemon.check_new_configuration, lambda signals: BridgeDaemon(signals, workloads))


class BridgeDaemon(Daemon):
    """The main thread. It never touches a link, so it keeps time even when all of them hang."""

    interval = 0.2

    def __init__(self, signals: Signals, workloads: Workloads) -> None:
        super().__init__(signals)
        _reap()
        knobs = config.read()
        own_log = start_log(knobs, "CONDOR_HOOKS_BRIDGE", "CondorHooksBridgeLog")
        self._bridge, account = self.read_configuration(knobs)
        load_htcondor_functions()  # Later, a syntax error that has come into the configuration would end this process.
        # This process reads what jobs have written, so it leaves root behind.
        if os.geteuid() == 0:
            os.chown(own_log.path, account.pw_uid, account.pw_gid, follow_symlinks=False)
            os.chmod(own_log.path, 0o600)
        accounts.move_in(account, self._bridge)
        claim(self._bridge.lock)
        self.note_refusal("")
        self._unsaved_knobs: Mapping[str, str] | None = knobs
        self._save_knobs()

        uids, states = startup.load_when_possible(self._bridge, workloads, lambda: signals.stop)
        self._sites = {state.site.id: SiteRuntime(state) for state in states}
        start_thread("the socket", Server(self._bridge.socket, self._sites, uids).serve_forever)
        for site in self._sites.values():
            site.start(own_log.size)
        self._published: SlotList | None = None
        self._next_hook_check = self._next_publication = 0.0
        self._pinned: pinned.Pinned | None = None
        self._shutdown, self._closing = Shutdown(), ""
        self._needed_until, self._deadline = 0.0, math.inf  # once it is told to stop
        self._leaving: set[SiteRuntime] = set()  # the sites whose jobs it has waited for since
        log.info("Configuration read: condor-hooks %s serves %s", __version__, ", ".join(self._sites) or "no site")

    @staticmethod
    def read_configuration(knobs: Mapping[str, str]) -> tuple[Bridge, pwd.struct_passwd]:
        bridge = loading.load(knobs)
        expect_unchanged(f"{PREFIX}STATE_DIR", bridge.state_dir)
        return bridge, accounts.check(bridge)

    @staticmethod
    def check_new_configuration() -> None:
        pinned.expect_kept(BridgeDaemon.read_configuration(config.read())[0])

    def reconfigure(self) -> bool:
        """A restart adopts everything, just as after a crash, so one path serves both."""
        self.check_new_configuration()
        return True

    def note_refusal(self, reason: str) -> None:
        in_force.note_refusal(self._bridge, in_force.BRIDGE, reason)

    def step(self) -> None:
        try:  # The statistics come first, so that they are fresh once the slot list says that the daemon runs.
            if (now := time.monotonic()) >= self._next_hook_check:
                self._save_knobs()
                for site in self._sites.values():
                    site.check_hooks()
                self._next_hook_check = _after(now, _HOOK_CHECK_INTERVAL)
                figures = {name: site.statistics() for name, site in self._sites.items()}
                statistics.write(self._bridge.statistics, figures, time.time())
        finally:  # on a full disk too
            if (now := time.monotonic()) >= self._next_publication:
                self._publish()
                self._next_publication = _after(now, 0)

    def step_towards_stop(self) -> bool:
        """Jobs need this daemon to finish, and also to get their signals when the supervisor evicts them.

        If it is stopped alone, and not peacefully, they go on and wait for the next daemon.
        """
        if self.signals.fast and not (self._closing or self._has_jobs()):
            return True
        is_peaceful = not self.signals.fast and self._shutdown.of(processes.BRIDGE).spares_jobs
        ends_jobs = is_peaceful or self._shutdown.of(processes.SLOTS) is not Stop.NONE
        self._close_sites(WAITING_TO_SHUT_DOWN if is_peaceful else SHUTTING_DOWN)
        now = time.monotonic()
        if self.signals.fast:
            self._deadline = min(self._deadline, now + _LONGEST_FAST_STOP if ends_jobs else now)
        for site in self._sites.values():
            if site.has_jobs() if ends_jobs else site.any_stopping():
                self._needed_until = max(self._needed_until, now + _LAST_CALLS)
                self._leaving.add(site)
        if now < self._needed_until:
            for site in self._leaving:
                site.exchange.mark()
        # A node kills a job only when its orders say so.
        is_needed = now < self._needed_until or any(site.exchange.is_behind_mark for site in self._leaving)
        if not is_needed or now >= self._deadline:
            return True
        self.step()
        return False

    def close(self, restarting: bool) -> None:
        for site in self._sites.values():
            site.close()
        if not restarting:
            log.info("Allocations stay for the next start, or until their lease ends")

    def _save_knobs(self) -> None:
        with contextlib.suppress(OSError):  # It is tried again once the disk has room.
            if self._unsaved_knobs is not None:
                in_force.save_knobs(self._bridge, self._unsaved_knobs)
                self._unsaved_knobs = None

    def _has_jobs(self) -> bool:
        return any(site.has_jobs() for site in self._sites.values())

    def _close_sites(self, reason: str) -> None:
        """No job starts on a split slot from now on, and no allocation is submitted."""
        if reason != self._closing:
            log.info("Taking no more jobs: %s", reason)
            self._closing, self._needed_until = reason, time.monotonic() + SETTLE
            for site in self._sites.values():
                site.state.closing = reason
            self._publish()
            self._next_hook_check = 0.0  # so that the status says it at once

    def _publish(self) -> None:
        is_full = shutil.disk_usage(self._bridge.daemon_dir).free < _MIN_FREE_BYTES
        problem = "the bridge's disk is full" if is_full else ""
        slots = SlotList([slot for site in self._sites.values() for slot in site.slots(problem)])
        os.utime(self._bridge.lock)  # the sign that this daemon lives, which a full disk allows too
        if slots != self._published:
            codec.write(self._bridge.slot_list, slots)
            self._published = slots
        else:
            os.utime(self._bridge.slot_list)  # The supervisor closes the slots if their list is not kept current.
        in_force = pinned.Pinned({name: knobs for name, site in self._sites.items() if (knobs := site.pinned_knobs())})
        if in_force != self._pinned:
            codec.write(self._bridge.pinned_knobs, in_force)
            self._pinned = in_force


def _reap() -> None:
    """After a restart in place, collect the earlier ssh processes, which end since their links have closed."""
    deadline = time.monotonic() + 2
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)


def _after(began: float, interval: float) -> float:
    """When a task is next due. However many nodes there are, it gets a fiftieth of the time at most."""
    return began + max(interval, min(50 * (time.monotonic() - began), interval + 2))
