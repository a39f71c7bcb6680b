"""What the sites before one in CONDOR_HOOKS_SITES offer, by the status that each one's provisioner publishes."""

from __future__ import annotations

import contextlib
import itertools

from condor_hooks.common.errors import Error
from condor_hooks.config import access
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.provision.demand import SlotKind
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import Offer
from condor_hooks.provision.settings import DEMAND
from condor_hooks.provision.sharing import Earlier

_CYCLE_TIME = 120  # what a cycle may take, beside the intervals


class EarlierSites:
    def __init__(self, bridge: Bridge, site: Site, began: float) -> None:
        """`began` is when the provisioners started. A site that has yet to finish a cycle is given time for that."""
        before = itertools.takewhile(lambda other: other.id != site.id, bridge.hpc_sites.values())
        self._sites = [other for other in before if _counted(other) == _counted(site)]
        self._folder, self._began = bridge.daemon_dir, began

    def __call__(self, now: float) -> list[Earlier]:
        found = []
        for site in self._sites:
            with contextlib.suppress(Error):  # That site's own status says what is wrong.
                found += self._offered(site, now)
        return found

    def _offered(self, site: Site, now: float) -> list[Earlier]:
        status = OperatorFiles(self._folder, site.id).status()
        types = [kind for kind in site.types.values() if kind.policy == DEMAND and not kind.workload.exports]
        offer = status.offer if status else None
        if status is None or (status.time < self._began and now - self._began < _CYCLE_TIME):
            offer = Offer(self._began, {kind.id: 0 for kind in types}, offer.services if offer else {})
        if offer is None or now - offer.time > 2 * (site.batch_poll_interval + site.queue_poll_interval) + _CYCLE_TIME:
            return []
        queues = access.queues(site, offer.services.copy)
        queues.slot_samples.update(status.specimens if status else {})
        return [
            Earlier(site.id, queues.model(SlotKind(kind.id, kind.site_name), now), offer.unplaced[kind.id])
            for kind in types
            if kind.id in offer.unplaced
        ]


def _counted(site: Site) -> tuple[object, ...]:
    """Two sites see the same idle jobs only if they agree in this."""
    return site.collector, {*site.schedds}, site.demand_constraint, site.min_idle_time
