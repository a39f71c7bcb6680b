"""Keeps a startd for each slot that the bridge daemon lists. condor_master runs it as CONDOR_HOOKS_SLOTS.

It is a daemon of its own because the master kills all children of a daemon that dies: the bridge
daemon can then crash or restart without any job being lost.
"""

from __future__ import annotations

import logging
import os
import re
import resource
import time
from collections.abc import Mapping

from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.condor import config
from condor_hooks.condor.daemon import Signals, claim, start_log
from condor_hooks.config import accounts, loading, settings
from condor_hooks.protocol import layout
from condor_hooks.slots.configuration import Host
from condor_hooks.slots.records import Slot, SlotList
from condor_hooks.slots.startd import Startd

log = logging.getLogger(__name__)
_KEEP_LOGS = 3 * 86400
_STARTS_PER_STEP = 4


def main() -> None:
    signals = Signals()
    knobs = config.read()
    start_log(knobs, "CONDOR_HOOKS_SLOTS", "CondorHooksSlotsLog")
    if os.geteuid() != 0:
        raise Error("the slots need a condor_master that runs as root, to give each job a uid of its own")
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)  # a pipe a node
    supervisor = Supervisor(knobs)
    while not signals.stop:
        try:
            if signals.take_reconfigure():
                supervisor.reconfigure()
            supervisor.step()
        except OSError as error:  # such as a full disk. Were we to die, every job would be evicted.
            log.error("ERROR: %s", error)
            time.sleep(2)
        time.sleep(0.1)
    while supervisor.stop(signals.fast):
        time.sleep(0.1)
    log.info("Stopped")


class Supervisor:
    def __init__(self, knobs: Mapping[str, str]) -> None:
        self._configure(knobs)
        self._startds: dict[str, Startd] = {}
        self._listed: list[Slot] = []
        self._next_log_sweep = 0.0
        # A list from before our start counts only once the bridge daemon has touched it again.
        self._version, self._touched = self._list_version(), time.monotonic()
        self._data = b""
        self._bridge.slots_dir.parent.mkdir(parents=True, exist_ok=True)
        claim(self._bridge.slots_dir.with_suffix(".lock"))
        remove_tree(str(self._bridge.slots_dir))
        self._bridge.slots_dir.mkdir(exist_ok=True)
        self._host.logs.mkdir(exist_ok=True)

    def reconfigure(self) -> None:
        try:
            knobs = config.read()
            if loading.load(knobs).state_dir != self._bridge.state_dir:
                raise Error(f"{settings.PREFIX}STATE_DIR changes only at condor_restart")
            self._configure(knobs)
        except Error as error:
            log.error("ERROR: the new configuration is refused, and the old one stays:\n%s", error)
            return
        for startd in self._startds.values():
            site = self._bridge.hpc_sites.get(startd.slot.site)
            if site is not None:  # the site's own file may have changed unseen
                startd.configure(
                    self._bridge,
                    self._host,
                    startd.slot,
                    force=bool(site.node_type(startd.slot.node_type).startd_config),
                )

    def step(self) -> None:
        self._tend()
        self._read_list()
        wanted = self._wanted()
        for name, startd in self._startds.items():
            if name not in wanted and not startd.stopping:
                log.info("Stopping the slot of %s", name)
                startd.stop()
            elif not startd.stopping and wanted[name] != startd.slot:
                if wanted[name].problem != startd.slot.problem:
                    log.info("The slot of %s: %s", name, wanted[name].problem or "ready")
                startd.configure(self._bridge, self._host, wanted[name])
        for name in [name for name in wanted if name not in self._startds][:_STARTS_PER_STEP]:
            self._start(wanted[name])
        self._sweep_logs()

    def stop(self, fast: bool) -> bool:
        """Returns whether any startd is still there."""
        for startd in self._startds.values():
            startd.stop(fast)
        self._tend()
        return bool(self._startds)

    def _configure(self, knobs: Mapping[str, str]) -> None:
        bridge = loading.load(knobs)
        account = accounts.check(bridge)
        self._host = Host.of(knobs, config.customised())
        self._bridge, self._account = bridge, account
        log.info("Configuration read")

    def _list_version(self) -> tuple[int, int] | None:
        try:
            status = self._bridge.slot_list.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns

    def _read_list(self) -> None:
        version = self._list_version()
        if version is None or version == self._version:
            return
        self._version, self._touched = version, time.monotonic()
        try:
            data = self._bridge.slot_list.read_bytes()
            if data != self._data:
                self._data, self._listed = data, codec.unseal(SlotList, data).slots
        except (OSError, Refused) as error:
            log.error("ERROR: cannot read %s: %s", self._bridge.slot_list, error)

    def _wanted(self) -> dict[str, Slot]:
        silence, wanted = time.monotonic() - self._touched, {}
        for slot in self._listed:
            site = self._bridge.hpc_sites.get(slot.site)
            if site is None or silence > site.lease + site.heartbeat_timeout:
                continue
            away = silence > max(site.link_timeout, 5)
            wanted[str(slot.node)] = slot._replace(problem="the bridge daemon is not running") if away else slot
        return wanted

    def _start(self, slot: Slot) -> None:
        """This process is root, so it checks again what it is about to make files and users of."""
        first, last = slot.first_uid, slot.first_uid + slot.description.cpus - 1
        named = re.fullmatch(f"{layout.HOST}-[0-9a-f]{{8}}", str(slot.node))
        if not (named and first in self._bridge.job_uids and last in self._bridge.job_uids):
            log.error("ERROR: no slot for %r: its name is wrong, or its uids are not in JOB_UIDS", slot.node)
            self._listed = [other for other in self._listed if other.node != slot.node]
        elif not any(first <= one.uids[-1] and one.uids[0] <= last for one in self._startds.values()):
            log.info("Starting the slot of %s", slot.node)
            self._startds[str(slot.node)] = Startd(self._bridge, self._host, slot, self._account)

    def _tend(self) -> None:
        for name, startd in [*self._startds.items()]:
            try:
                if not startd.tend():
                    del self._startds[name]
            except OSError as error:
                log.error("ERROR: the slot of %s: %s", name, error)

    def _sweep_logs(self) -> None:
        if time.monotonic() >= self._next_log_sweep:
            self._next_log_sweep = time.monotonic() + 3600
            for folder in self._host.logs.iterdir():
                if folder.name not in self._startds and time.time() - folder.lstat().st_mtime > _KEEP_LOGS:
                    remove_tree(str(folder))
