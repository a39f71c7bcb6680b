"""The bridge daemon, which condor_master runs as CONDOR_HOOKS_BRIDGE."""

from __future__ import annotations

import contextlib
import logging
import os
import pwd
import resource
import shutil
import signal
import sys
import time
from collections.abc import Mapping

from condor_hooks import __version__
from condor_hooks.bridge import startup
from condor_hooks.bridge.server import Server
from condor_hooks.bridge.site import SiteRuntime
from condor_hooks.bridge.workload import Workloads
from condor_hooks.common import codec
from condor_hooks.common.errors import Error
from condor_hooks.condor import config
from condor_hooks.condor.daemon import Signals, claim, start_log, start_thread
from condor_hooks.config import accounts, loading, settings
from condor_hooks.config.settings import Bridge
from condor_hooks.slots.records import SlotList
from condor_hooks.status import statistics
from condor_hooks.workloads.registry import WORKLOADS

log = logging.getLogger(__name__)
_RESERVE = 256 << 20
_STEP = 0.2
_HOOK_CHECK_INTERVAL = 5.0


def main() -> None:
    signals = Signals()
    _reap()
    knobs = config.read()
    own_log = start_log(knobs, "CONDOR_HOOKS_BRIDGE", "CondorHooksBridgeLog")
    bridge = loading.load(knobs)
    _become(accounts.check(bridge), bridge, own_log.path)
    claim(bridge.daemon_dir / "lock")
    sites = _start(bridge, WORKLOADS, own_log.size, signals)
    log.info("Configuration read: condor-hooks %s serves %s", __version__, ", ".join(sites) or "no site")
    _Daemon(bridge, sites).run(signals)
    for site in sites.values():
        site.close()
    if signals.stop:
        log.info("Stopped. Allocations stay for the next start, or until their lease ends")
        os._exit(0)  # a thread may be stuck in a dead mount
    # Starting afresh adopts everything, just as after a crash: one path serves both.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT})
    os.execv(sys.executable, [sys.executable, "-m", "condor_hooks", "daemon", "bridge"])


def _reap() -> None:
    """Collect the ssh processes of this process's former self, which end as their link has."""
    deadline = time.monotonic() + 2
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)


def _become(account: pwd.struct_passwd, bridge: Bridge, log_path: str) -> None:
    """Make what only root can make, then leave root behind: this process reads what jobs have written."""
    os.umask(0o022)
    bridge.daemon_dir.parent.mkdir(parents=True, exist_ok=True)
    bridge.daemon_dir.mkdir(0o711, exist_ok=True)
    if os.geteuid() == 0:
        for path in (bridge.daemon_dir, log_path):
            os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)
        os.chmod(log_path, 0o600)
    accounts.become(account)
    bridge.links_dir.mkdir(exist_ok=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)  # for the tunnels


def _start(bridge: Bridge, workloads: Workloads, max_log: int, signals: Signals) -> dict[str, SiteRuntime]:
    uids, states = startup.load_when_possible(bridge, workloads, lambda: signals.stop)
    sites = {state.site.id: SiteRuntime(state) for state in states}
    start_thread("the socket", Server(bridge.socket, sites, uids).serve_forever)
    for site in sites.values():
        site.start(max_log)
    return sites


class _Daemon:
    """The main thread. It never touches a link, so it keeps time even when all of them hang."""

    def __init__(self, bridge: Bridge, sites: Mapping[str, SiteRuntime]) -> None:
        self._bridge, self._sites = bridge, sites
        self._published: SlotList | None = None
        self._next_hook_check = self._next_publication = 0.0

    def run(self, signals: Signals) -> None:
        while not signals.stop:
            if signals.take_reconfigure() and self._new_settings_are_good():
                return
            self._step()
        # At condor_off the startds evict their jobs, which get their signals through this daemon.
        not_before = time.monotonic() + 2
        while not signals.fast and (
            time.monotonic() < not_before or any(site.any_stopping() for site in self._sites.values())
        ):
            self._step()

    def _step(self) -> None:
        try:
            self._do_chores()
        except OSError as error:  # such as a full disk, which the jobs that end will relieve
            log.error("ERROR: %s", error)
            time.sleep(2)
        time.sleep(_STEP)

    def _do_chores(self) -> None:
        now = time.monotonic()
        if now >= self._next_publication:
            self._publish()
            self._next_publication = _after(now, 0)
        now = time.monotonic()
        if now >= self._next_hook_check:
            for site in self._sites.values():
                site.check_hooks()
            self._next_hook_check = _after(now, _HOOK_CHECK_INTERVAL)
            figures = {name: site.statistics() for name, site in self._sites.items()}
            statistics.write(self._bridge.statistics, figures, time.time())

    def _publish(self) -> None:
        cramped = "the bridge's disk is full" if shutil.disk_usage(self._bridge.daemon_dir).free < _RESERVE else ""
        slots = SlotList([slot for site in self._sites.values() for slot in site.slots(cramped)])
        try:
            if slots != self._published:
                codec.write(self._bridge.slot_list, slots)
                self._published = slots
        finally:
            os.utime(self._bridge.slot_list)  # the sign that this daemon lives, which a full disk allows too

    def _new_settings_are_good(self) -> bool:
        try:
            new = loading.load(config.read())
            accounts.check(new)
            if new.state_dir != self._bridge.state_dir:
                raise Error(f"{settings.PREFIX}STATE_DIR changes only at condor_restart")
        except Error as error:
            log.error("ERROR: the new configuration is refused, and the old one stays:\n%s", error)
            return False
        return True


def _after(began: float, interval: float) -> float:
    """When a chore is next due. However many nodes there are, it gets a fiftieth of the time at most."""
    return began + max(interval, min(50 * (time.monotonic() - began), interval + 2))
