"""The monitor, which condor_master runs as CONDOR_HOOKS_MONITOR.

It is a daemon of its own so that it can tell of the bridge daemon's death, and because the pool's token is
root's, which the bridge daemon has left behind. It reads only that daemon's files.
"""

from __future__ import annotations

import collections
import logging
import os
import time
from collections.abc import Sequence
from typing import Any

from condor_hooks.admin.operator import Operator
from condor_hooks.common.errors import Error
from condor_hooks.condor import config
from condor_hooks.condor.daemon import Signals, start_log
from condor_hooks.condor.pool import Pool
from condor_hooks.config import accounts, loading
from condor_hooks.config.settings import PREFIX, Bridge
from condor_hooks.monitoring import ads, advertiser
from condor_hooks.monitoring.alarms import Board
from condor_hooks.monitoring.diagnosis import Status, diagnose
from condor_hooks.monitoring.outlet import Outlet
from condor_hooks.monitoring.webhook import Webhook

log = logging.getLogger(__name__)
_LOG = f"{PREFIX}MONITOR", "CondorHooksMonitorLog"
_RECHECK = 2.0  # while the bridge daemon is away, as in a reconfiguration
_FAREWELL = 30.0  # an update may be under way, and a busy host takes seconds over each condor_advertise


def main() -> None:
    signals = Signals()
    knobs = config.read()
    path = start_log(knobs, *_LOG).path
    bridge = loading.load(knobs)
    _act_as_condor(bridge, path)
    monitor, due = Monitor(bridge), 0.0
    while not signals.stop:
        if signals.take_reconfigure():
            try:
                knobs = config.read()
                bridge = loading.load(knobs)
                start_log(knobs, *_LOG)
                monitor.configure(bridge)
            except Error as error:
                log.error("ERROR: the new configuration is refused, and the old one stays:\n%s", error)
            due = 0.0
        if time.monotonic() >= due:
            due = time.monotonic() + monitor.look()
        time.sleep(0.25)
    monitor.close()
    log.info("Stopped")


def _act_as_condor(bridge: Bridge, log_path: str) -> None:
    """As in HTCondor's own daemons the real uid stays root's, with which condor_advertise reads the token."""
    account = accounts.find(bridge)
    os.umask(0o022)
    os.chdir("/")
    if os.geteuid() == 0:
        os.chown(log_path, account.pw_uid, account.pw_gid, follow_symlinks=False)
        os.chmod(log_path, 0o600)
        os.initgroups(account.pw_name, account.pw_gid)
        os.setegid(account.pw_gid)
        os.seteuid(account.pw_uid)
        os.environ["HOME"] = account.pw_dir


class Monitor:
    def __init__(self, bridge: Bridge) -> None:
        webhook = Webhook(bridge.daemon_dir / "alarms.json")
        self._board = Board(webhook.told)
        self._webhook = Outlet(f"{PREFIX}WEBHOOK", webhook.tell)
        self._pools: dict[Pool, Outlet[Any]] = {}
        self._exporter: Outlet[Any] | None = None
        self._complaint = ""
        self.configure(bridge)

    def configure(self, bridge: Bridge) -> None:
        record = bridge.daemon_dir / "metrics.json"
        if self._exporter is None and (bridge.metrics_port or bridge.metrics_file or record.exists()):
            from condor_hooks.monitoring.exporter import Exporter

            self._exporter = Outlet("The metrics", Exporter(record).export)
        self._bridge = bridge
        log.info("Configuration read")

    def look(self) -> float:
        """Hand the sites' state to all outlets. Returns when to look again."""
        bridge = self._bridge
        try:
            statuses = [
                diagnose(Operator(bridge, one).status(), bridge.alarm_percent) for one in bridge.hpc_sites.values()
            ]
        except Error as error:  # the ads expire, and the metrics' timestamp ages
            if str(error) != self._complaint:
                log.error("ERROR: %s", error)
            self._complaint = str(error)
            return bridge.monitor_interval
        self._complaint = ""
        self._advertise([one for one in statuses if one["daemon_runs"]])
        if self._exporter is not None:
            self._exporter.offer((statuses, bridge.metrics_port, bridge.metrics_file))
        for (site, name), text in self._board.update(statuses, time.monotonic(), bridge.alarm_delay):
            log.warning("%s: %s %s", site, name, f"is raised: {text!r}" if text else "is cleared")
        if bridge.webhook:
            self._webhook.offer((bridge.webhook, bridge.bridge_name, {**self._board.raised}))
        settled = all(one["daemon_runs"] for one in statuses)
        return bridge.monitor_interval if settled else min(bridge.monitor_interval, _RECHECK)

    def close(self) -> None:
        """The metrics' file stays: its age is the only sign that they have stopped."""
        self._advertise([])
        deadline = time.monotonic() + _FAREWELL
        closing = [(outlet.name, outlet.close()) for outlet in (*self._pools.values(), self._webhook)]
        for name, closed in closing:
            if not closed.wait(max(0.0, deadline - time.monotonic())):
                log.warning("%s: the last update is given up after %g s", name, _FAREWELL)

    def _advertise(self, statuses: Sequence[Status]) -> None:
        wanted: dict[Pool, list[ads.Ad]] = collections.defaultdict(list)
        for status in statuses:
            for pool in advertiser.pools(self._bridge, self._bridge.hpc_sites[status["site"]]):
                wanted[pool] += ads.of(status)
        for pool in wanted.keys() - self._pools.keys():
            name = f"The ads for {pool.collector or self._bridge.own_collector}"
            self._pools[pool] = Outlet(name, advertiser.Advertiser(pool).publish)
        for pool, outlet in self._pools.items():
            outlet.offer((wanted[pool], self._bridge.monitor_interval))
