"""What the provisioner would decide now."""

from __future__ import annotations

import time

from condor_hooks.admin.site_status import last_cycle
from condor_hooks.config import access
from condor_hooks.config.earlier_sites import EarlierSites
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.provision import drains
from condor_hooks.provision.decide import decide
from condor_hooks.provision.demand import Demand, kind_of
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.plan import Plan
from condor_hooks.services.attributes import of_services
from condor_hooks.status import statistics


class Outlook:
    """The allocations as the daemon last saw them, under the given knobs."""

    def __init__(self, bridge: Bridge, site: Site) -> None:
        files, knobs = OperatorFiles(bridge.daemon_dir, site.id), site.services
        known = statistics.read(bridge.statistics, site.id).services
        services = known.planned_attributes if known else of_services(dict.fromkeys(knobs.names, ""), knobs.defaults)
        last, self._site = last_cycle(bridge, site), site
        self.queues = access.queues(site, lambda: services, EarlierSites(bridge, site, 0.0))
        self.queues.slot_samples.update(last.specimens)
        self.situation = drains.applied(last.situation._replace(now=time.time()), files.control())

    def decide(self, demand: Demand | None) -> Plan:
        return decide(self._site.limits, self._site.types, self.situation._replace(slots=self.queues.slots()), demand)


def preview(bridge: Bridge, site: Site) -> Plan:
    """The idle jobs are read afresh."""
    outlook = Outlook(bridge, site)
    return outlook.decide(outlook.queues.look(outlook.situation.now, {*map(kind_of, outlook.situation.held)}, {}))
