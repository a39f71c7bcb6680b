"""Loads what an earlier daemon has stored. A restart, a reconfiguration and an upgrade all come this way."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable

from condor_hooks.bridge.records import Run, SlotAttributes
from condor_hooks.bridge.state import SiteState
from condor_hooks.bridge.store import FILE, Store
from condor_hooks.bridge.uids import UidPool
from condor_hooks.bridge.workload import Workloads
from condor_hooks.common.errors import Error, StoreError
from condor_hooks.config.settings import Bridge
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import Charge, Reading
from condor_hooks.provision.recovery import recover

log = logging.getLogger(__name__)


def load_when_possible(
    bridge: Bridge, workloads: Workloads, give_up: Callable[[], bool]
) -> tuple[UidPool, list[SiteState]]:
    """A full disk is waited out, since condor_master would pause for ever longer between starts that fail."""
    problem = ""
    while True:
        try:
            return load(bridge, workloads)
        except StoreError as error:
            if give_up():
                raise
            if str(error) != problem:
                log.error("ERROR: the start waits: %s", error)
            problem = str(error)
            time.sleep(0.5)


def load(bridge: Bridge, workloads: Workloads) -> tuple[UidPool, list[SiteState]]:
    store, uids = Store(bridge.daemon_dir / FILE), UidPool(bridge.job_uids)
    runs = store.table("run", Run)
    run = Run(runs.get("last", Run(0)).number + 1)
    states = [SiteState(bridge, site, store, uids, workloads, run.number) for site in bridge.hpc_sites.values()]
    for state in states:
        _recover(state, is_new="last" not in runs)
        _remember_attributes(state)
    runs["last"] = run  # last, so that a recovery that was cut short is done again
    return uids, states


def _remember_attributes(state: SiteState) -> None:
    known = state.table("attributes", SlotAttributes)
    for name, node_type in state.site.types.items():
        attributes = SlotAttributes(dict(node_type.slot_attrs))
        # A score that is taken out together with the type's other knobs still holds for its past.
        if "apelspecs" in map(str.lower, attributes.expressions) and attributes != known.get(name):
            known[name] = attributes


def _recover(state: SiteState, is_new: bool) -> None:
    site, path, status = state.site, state.store.path, None
    with contextlib.suppress(Error):
        status = OperatorFiles(state.bridge.daemon_dir, site.id).status()
    if status is None:
        if is_new and any(state.usage.totals):
            log.error("ERROR: %s: %s and the site's status were lost, so its budget starts anew", site.id, path)
    elif status.budget_period or is_new:  # The hours of an unknown period cannot be compared with the store's.
        period = status.budget_period or site.limits.budget_period
        charges, readings = state.table("charge", Charge), state.table("reading", Reading)
        if recover(status, period, site.types, state.allocations, charges, readings):
            outcome = "The budget goes on, and the allocations that it lacks are replaced"
            log.error("ERROR: %s: %s was lost or is out of date. %s", site.id, path, outcome)
