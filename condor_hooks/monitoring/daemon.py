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

from condor_hooks.admin import configuration
from condor_hooks.admin.site_status import read_status
from condor_hooks.common.daemon import Daemon, Signals, run
from condor_hooks.common.errors import Error
from condor_hooks.condor import config, processes
from condor_hooks.condor.daemon_log import start_log
from condor_hooks.condor.master import Shutdown, Stop
from condor_hooks.condor.pool import Pool
from condor_hooks.config import accounts, in_force, loading
from condor_hooks.config.settings import PREFIX, Bridge
from condor_hooks.monitoring import ads, advertiser, entries
from condor_hooks.monitoring.alarms import AlarmTracker
from condor_hooks.monitoring.sender import Sender
from condor_hooks.monitoring.webhook import Webhook
from condor_hooks.status.records import SiteStatus

log = logging.getLogger(__name__)
_LOG = f"{PREFIX}MONITOR", "CondorHooksMonitorLog"
_RECHECK = 2.0  # while the bridge daemon is away, as in a reconfiguration
_CLOSE_TIMEOUT = 30.0  # an update may be under way, and a busy host takes seconds over each condor_advertise


def main() -> None:
    run(Monitor.read_configuration, Monitor)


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


class Monitor(Daemon):
    interval = 0.25

    def __init__(self, signals: Signals) -> None:
        super().__init__(signals)
        try:
            knobs, problem = config.read(), ""
            start_log(knobs, *_LOG)
            bridge = loading.load(knobs)
        except Error:  # Wrong knobs keep the bridge daemon from starting, and then the monitor is needed most.
            bridge, in_use, _, problem = configuration.read()
            knobs = {**in_use}
        log_path = start_log(knobs, *_LOG).path
        _act_as_condor(bridge, log_path)
        webhook = Webhook(bridge.daemon_dir / "alarms.json")
        self._alarms = AlarmTracker(webhook.posted)
        self._webhook = Sender(f"{PREFIX}WEBHOOK", webhook.update)
        self._pools: dict[Pool, Sender] = {}
        self._exporter: Sender | None = None
        self._problem, self._due = "", 0.0
        self._shutdown = Shutdown()
        if problem:
            log.error("ERROR: %s", configuration.warning(problem))
        self._configure(bridge)
        self.note_refusal(problem)

    @staticmethod
    def read_configuration() -> Bridge:
        return loading.load(config.read())

    def reconfigure(self) -> bool:
        """What the bridge daemon refuses is refused here too, or a site that it still serves could go unwatched."""
        bridge = self.read_configuration()
        if configuration.daemon_runs(self._bridge) and (problem := configuration.refusal(bridge, self._bridge)):
            raise Error(problem)
        start_log(config.read(), *_LOG)
        self._configure(bridge)
        return False

    def note_refusal(self, reason: str) -> None:
        in_force.note_refusal(self._bridge, in_force.MONITOR, reason)

    def step(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._publish()

    def step_towards_stop(self) -> bool:
        """A peaceful shutdown can take days, for which the bridge daemon still needs watching."""
        if self.signals.fast or self._shutdown.of(processes.BRIDGE) is not Stop.PEACEFUL:
            return True
        self.step()
        return processes.find(self._shutdown.pid(processes.BRIDGE)) is None

    def close(self, restarting: bool) -> None:
        """The metrics' file stays: its age is the only sign that they have stopped."""
        if not restarting:
            self._advertise([])
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        closing = [(sender.name, sender.close()) for sender in (*self._pools.values(), self._webhook)]
        for name, closed in closing:
            if not closed.wait(max(0.0, deadline - time.monotonic())):
                log.warning("%s: the last update is given up after %g s", name, _CLOSE_TIMEOUT)
        os.seteuid(os.getuid())  # a restart begins as the first start did
        os.setegid(os.getgid())

    def _configure(self, bridge: Bridge) -> None:
        record = bridge.daemon_dir / "metrics.json"
        if self._exporter is None and (bridge.metrics_port or bridge.metrics_file or record.exists()):
            from condor_hooks.monitoring.exporter import Exporter

            self._exporter = Sender("The metrics", Exporter(record).export)
        self._bridge, self._due = bridge, 0.0
        log.info("Configuration read")

    def _publish(self) -> float:
        """Hand the sites' state to all senders. Returns the seconds until the next time."""
        bridge = self._bridge
        try:
            statuses = [read_status(bridge, site) for site in bridge.hpc_sites.values()]
        except Error as error:  # the ads expire, and the metrics' timestamp ages
            if str(error) != self._problem:
                log.error("ERROR: %s", error)
            self._problem = str(error)
            return bridge.monitor_interval
        self._problem = ""
        self._advertise([status for status in statuses if status.daemon_runs])
        if self._exporter is not None:
            self._exporter.submit(statuses, bridge.metrics_port, bridge.metrics_file)
        for (site, name), text in self._alarms.update(statuses, time.monotonic(), bridge.alarm_delay):
            log.warning("%s: %s %s", site, name, f"is raised: {text!r}" if text else "is cleared")
        if bridge.webhook:
            self._webhook.submit(bridge.webhook, bridge.bridge_name, {**self._alarms.raised})
        settled = all(status.daemon_runs for status in statuses)
        return bridge.monitor_interval if settled else min(bridge.monitor_interval, _RECHECK)

    def _advertise(self, statuses: Sequence[SiteStatus]) -> None:
        wanted: dict[Pool, list[ads.Ad]] = collections.defaultdict(list)
        for status in statuses:
            site = self._bridge.hpc_sites[status.site]
            for pool in advertiser.pools(self._bridge, site):
                wanted[pool] += advertiser.ads_for(pool, site, status)
            try:
                if offered := [*entries.ads(site, status)]:
                    wanted[advertiser.request_pool(self._bridge, site)] += offered
            except Error as error:
                log.error("ERROR: %s: its entries cannot be published: %s", site.id, error)
        for pool in wanted.keys() - self._pools.keys():
            name = f"The ads for {pool.collector or self._bridge.own_collector}"
            self._pools[pool] = Sender(name, advertiser.Advertiser(pool).publish)
        for pool, sender in self._pools.items():
            sender.submit(wanted[pool], self._bridge.monitor_interval)
