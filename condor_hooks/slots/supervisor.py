"""Keeps a startd for each slot that the bridge daemon lists. condor_master runs it as CONDOR_HOOKS_SLOTS.

It is a daemon of its own because the master kills all children of a daemon that dies: the bridge
daemon can then crash or restart without any job being lost. After an upgrade this daemon restarts
in place, and adopts the startds that are running.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import pwd
import re
import time
from collections.abc import Iterator
from pathlib import Path

from condor_hooks.common import codec
from condor_hooks.common.daemon import Daemon, Signals, claim, code_checksum, expect_unchanged, run
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.condor import config, processes
from condor_hooks.condor.daemon_log import start_log
from condor_hooks.condor.master import Shutdown
from condor_hooks.config import accounts, in_force, loading, pinned
from condor_hooks.config.settings import PREFIX, Bridge
from condor_hooks.protocol import layout
from condor_hooks.slots import folder, plugins
from condor_hooks.slots.configuration import Host
from condor_hooks.slots.fork_server import ForkServer
from condor_hooks.slots.records import SHUTTING_DOWN, Slot, SlotList
from condor_hooks.slots.startd import Startd, end_orphans, recorded_process

log = logging.getLogger(__name__)
_KEEP_LOGS = 3 * 86400
_STARTS_PER_STEP = 4
# A job that is evicted starts Python. All of a full bridge's at once would double its memory.
LEAVING_JOBS = 32
_UID_LOCKS = "/run/condor-hooks-uids.lock"  # a supervisor locks one byte for each of its jobs' uids


def main() -> None:
    run(Supervisor.read_new_configuration, Supervisor)


class Supervisor(Daemon):
    def __init__(self, signals: Signals) -> None:
        super().__init__(signals)
        start_log(config.read(), "CONDOR_HOOKS_SLOTS", "CondorHooksSlotsLog")
        if os.geteuid() != 0:
            raise Error("the slots need a condor_master that runs as root, to give each job a uid of its own")
        os.umask(0o022)
        self._bridge, self._host, self._account = self.read_configuration()
        self._bridge.slots_dir.mkdir(parents=True, exist_ok=True)
        claim(self._bridge.slots_dir.with_suffix(".lock"))
        self._uid_locks = os.open(_UID_LOCKS, os.O_RDWR | os.O_CREAT, 0o600)
        self._claim_uids(self._bridge.job_uids)
        self._host.logs.mkdir(exist_ok=True)
        self._startds = dict(self._adopt())
        self._code, self._code_is_copied = Path(self._bridge.state_dir, "code", code_checksum()), False
        if not self._startds:  # so no hook runs an earlier copy
            remove_tree(str(self._code.parent))
        self._fork_socket = self._bridge.slots_dir.with_suffix(".socket")
        self._fork_server = ForkServer(self._code, self._fork_socket)
        self._listed: list[Slot] | None = None
        self._list_data, self._list_touched = b"", time.monotonic()
        # Without startds, a list from before our start counts only once the bridge daemon has touched it again.
        self._list_version = None if self._startds else self._stat_list()
        self._next_log_sweep = 0.0
        self._shutdown, self._is_retiring = Shutdown(), False
        self.note_refusal("")
        log.info("Configuration read")

    @staticmethod
    def read_configuration() -> tuple[Bridge, Host, pwd.struct_passwd]:
        knobs = config.read()
        bridge = loading.load(knobs)
        expect_unchanged(f"{PREFIX}STATE_DIR", bridge.state_dir)
        account = accounts.check(bridge)
        return bridge, Host.of(knobs, config.customised()), account

    @staticmethod
    def read_new_configuration() -> tuple[Bridge, Host, pwd.struct_passwd]:
        bridge, host, account = Supervisor.read_configuration()
        pinned.expect_kept(bridge)
        return bridge, host, account

    def reconfigure(self) -> bool:
        bridge, host, account = self.read_new_configuration()
        self._claim_uids(bridge.job_uids)
        self._bridge, self._host, self._account = bridge, host, account
        log.info("Configuration read")
        for name, startd in self._startds.items():
            if startd.slot and (site := self._bridge.hpc_sites.get(startd.slot.site)):
                # We cannot see whether the site's own file has changed.
                has_own_file = bool(site.node_type(startd.slot.node_type).startd_config)
                self._write_host_files(name)
                startd.configure(self._bridge, self._host, startd.slot, force=has_own_file)
        return False

    def note_refusal(self, reason: str) -> None:
        in_force.note_refusal(self._bridge, in_force.SLOTS, reason)

    def step(self) -> None:
        self._step_startds()
        wanted = self._follow_list()
        if not self._code_is_copied:  # here and not at the start, where a full disk would end this daemon
            folder.copy_code(self._code)
            self._code_is_copied = True
        self._open_slots(wanted)
        self._sweep_logs()
        if self._startds:
            self._fork_server.step(self._bridge.job_uids)
        else:
            self._fork_server.stop()

    def step_towards_stop(self) -> bool:
        if self._startds and not self.signals.fast and self._shutdown.of(processes.SLOTS).spares_jobs:
            self._retire_slots()
        else:
            for startd in self._startds.values():
                startd.stop(SHUTTING_DOWN, self.signals.fast)
        self._step_startds()
        return not self._startds

    def close(self, restarting: bool) -> None:
        """The startds have ended, or they stay to be adopted."""
        self._fork_server.stop()

    def _claim_uids(self, uids: range) -> None:
        """Jobs of two bridges that had one uid could read each other's sandboxes."""
        try:
            fcntl.lockf(self._uid_locks, fcntl.LOCK_EX | fcntl.LOCK_NB, len(uids), uids.start)
        except (BlockingIOError, PermissionError):
            knob = f"{PREFIX}JOB_UIDS = {uids[0]}-{uids[-1]}"
            raise Error(f"{knob}: another bridge on this host uses some of these: give each its own") from None

    def _retire_slots(self) -> None:
        if not self._is_retiring:
            log.info("Shutting down peacefully: each slot takes no more jobs, and stops after its last")
            self._is_retiring = True
        self._follow_list()
        for startd in self._startds.values():
            startd.retire()

    def _adopt(self) -> Iterator[tuple[str, Startd]]:
        stale = []
        for path in self._bridge.slots_dir.iterdir():
            if recorded_process(path):
                log.info("Adopting the slot of %s", path.name)
                yield path.name, Startd(path, self._host)
            else:
                stale.append(path)
        end_orphans(stale, patient=False)
        for path in stale:
            remove_tree(str(path))

    def _stat_list(self) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):
            status = self._bridge.slot_list.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def _read_list(self) -> None:
        version = self._stat_list()
        if version is None or version == self._list_version:
            return
        self._list_version, self._list_touched = version, time.monotonic()
        try:
            data = self._bridge.slot_list.read_bytes()
            if data != self._list_data:
                self._list_data, self._listed = data, codec.unseal(SlotList, data).slots
        except (OSError, Refused) as error:
            log.error("ERROR: cannot read %s: %s", self._bridge.slot_list, error)

    def _follow_list(self) -> dict[str, Slot]:
        """Stop the slots that should not exist, and return those that should."""
        self._read_list()
        wanted = self._wanted(self._listed or [])
        if self._listed is not None:
            self._close_slots(wanted)
        return wanted

    def _wanted(self, listed: list[Slot]) -> dict[str, Slot]:
        """While the bridge daemon is away its slots take no jobs, and once the nodes' lease is over they go."""
        silence, wanted = time.monotonic() - self._list_touched, {}
        for slot in listed:
            site = self._bridge.hpc_sites.get(slot.site)
            if site is None or silence > site.lease + site.heartbeat_timeout:
                continue
            away = silence > max(site.link_timeout, 5)
            wanted[str(slot.node)] = slot._replace(problem="the bridge daemon is not running") if away else slot
        return wanted

    def _close_slots(self, wanted: dict[str, Slot]) -> None:
        """This needs no room on the disk. A node has other uids than before if the daemon had lost its record."""
        leaving = sum(startd.leaving_jobs for startd in self._startds.values())
        for name, startd in self._startds.items():
            if startd.stopping:
                continue
            if name not in wanted and leaving >= LEAVING_JOBS:
                startd.await_stop(self._closing_reason(startd.slot))
            elif name not in wanted or wanted[name].first_uid != min(startd.uids):
                log.info("Stopping the slot of %s", name)
                startd.stop(self._closing_reason(startd.slot))
                leaving += startd.leaving_jobs
            elif startd.slot is None and wanted[name].problem:
                startd.tell_readiness(wanted[name])

    def _closing_reason(self, slot: Slot | None) -> str:
        """The last problem of a node that is lost says how."""
        if slot and slot.site not in self._bridge.hpc_sites:
            return f"its site is no longer in {PREFIX}SITES"
        return (slot.problem if slot else "") or "the bridge daemon no longer knows its node"

    def _open_slots(self, wanted: dict[str, Slot]) -> None:
        for name, startd in self._startds.items():
            if name in wanted and not startd.stopping and wanted[name] != startd.slot:
                self._configure(name, wanted[name])
        for name in [name for name in wanted if name not in self._startds][:_STARTS_PER_STEP]:
            self._start(wanted[name])

    def _configure(self, name: str, slot: Slot) -> None:
        startd = self._startds[name]
        if startd.slot is None:  # it is new, or adopted
            folder.write_scripts(self._bridge.slots_dir / name, self._code, self._bridge.socket, self._fork_socket)
            self._write_host_files(name)
        elif slot.problem != startd.slot.problem:
            log.info("The slot of %s: %s", name, slot.problem or "ready")
        startd.configure(self._bridge, self._host, slot)

    def _write_host_files(self, name: str) -> None:
        """Those that follow the knobs of the bridge's own HTCondor."""
        plugins.write_stand_ins(self._host.plugins, self._bridge.slots_dir / name, self._account)
        if self._host.ssh_server is not None:
            self._host.ssh_server.write_files(self._bridge.slots_dir / name, self._bridge.socket)

    def _start(self, slot: Slot) -> None:
        """This process is root, so it checks again what it is about to make files and users of."""
        name, uids = str(slot.node), range(slot.first_uid, slot.first_uid + slot.description.cpus)
        well_named = re.fullmatch(f"{layout.HOST}-[0-9a-f]{{8}}", name)
        if not (well_named and uids.start in self._bridge.job_uids and uids.stop - 1 in self._bridge.job_uids):
            log.error("ERROR: no slot for %r: its name is wrong, or its uids are not in JOB_UIDS", slot.node)
            self._listed = [other for other in self._listed or () if other.node != slot.node]
        elif all(startd.uids.isdisjoint(uids) for startd in self._startds.values()):
            log.info("Starting the slot of %s", name)
            self._startds[name] = Startd(folder.create(self._bridge, slot, self._host.logs, self._account), self._host)
            self._configure(name, slot)

    def _step_startds(self) -> None:
        for name, startd in [*self._startds.items()]:
            try:
                if not startd.step():
                    del self._startds[name]
            except OSError as error:
                log.error("ERROR: the slot of %s: %s", name, error)

    def _sweep_logs(self) -> None:
        """Remove the logs of slots that ended some days ago."""
        if time.monotonic() >= self._next_log_sweep:
            self._next_log_sweep = time.monotonic() + 3600
            for logs in self._host.logs.iterdir():
                if logs.name not in self._startds and time.time() - logs.lstat().st_mtime > _KEEP_LOGS:
                    remove_tree(str(logs))
