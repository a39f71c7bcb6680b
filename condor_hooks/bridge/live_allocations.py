"""The allocations that a bridge still holds, read from its files, so that the daemon need not run."""

from __future__ import annotations

import shutil
from pathlib import Path

from condor_hooks.bridge.store import FILE, Store
from condor_hooks.common.errors import os_errors_as
from condor_hooks.condor import config
from condor_hooks.config import accounts, loading
from condor_hooks.config.settings import PREFIX
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import Allocation


def read(now: float) -> dict[str, dict[str, Allocation]]:
    """By site and name, also of sites that are no longer configured. Only a time limit proves an unseen end."""
    daemon_dir = _daemon_dir()
    with os_errors_as(f"cannot read {daemon_dir}"):
        try:
            owner = daemon_dir.stat().st_uid
        except FileNotFoundError:
            return {}
        with accounts.acting_as(owner):
            recorded = _recorded(daemon_dir)
    live = {
        site: {name: allocation for name, allocation in allocations.items() if _may_live(allocation, now)}
        for site, allocations in recorded.items()
    }
    return {site: allocations for site, allocations in sorted(live.items()) if allocations}


def _daemon_dir() -> Path:
    """No other knob is read, since a bridge whose knobs are wrong can have allocations too."""
    knobs = config.read() if shutil.which("condor_config_val") else {}
    own = {name: value for name, value in knobs.items() if name == f"{PREFIX}STATE_DIR"}
    return loading.load(own).daemon_dir


def _recorded(daemon_dir: Path) -> dict[str, dict[str, Allocation]]:
    if (daemon_dir / FILE).exists():
        store = Store(daemon_dir / FILE, create=False)
        kinds = [kind for kind in store.kinds() if kind.endswith(".allocation")]
        return {kind.rpartition(".")[0]: {**store.table(kind, Allocation)} for kind in kinds}
    statuses = {path.stem: OperatorFiles(daemon_dir, path.stem).status() for path in daemon_dir.glob("*.status")}
    return {
        site: {live.name: live.allocation for live in status.situation.held}
        for site, status in statuses.items()
        if status is not None
    }


def _may_live(allocation: Allocation, now: float) -> bool:
    return not (allocation.ended or (allocation.started and now > allocation.started + allocation.lifetime))
