"""What the provisioner would decide now."""

from __future__ import annotations

import time

from condor_hooks.admin.site_status import last_cycle
from condor_hooks.config import access
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.provision.decide import Plan, decide
from condor_hooks.provision.demand import kind_of
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.services.attributes import of_services
from condor_hooks.status import statistics


def preview(bridge: Bridge, site: Site) -> Plan:
    """The allocations are as the daemon last saw them. The knobs and the idle jobs are read afresh."""
    files, knobs = OperatorFiles(bridge.daemon_dir, site.id), site.services
    known = statistics.read(bridge.statistics, site.id).services
    services = known.planned_attributes if known else of_services(dict.fromkeys(knobs.names, ""), knobs.defaults)
    last, queues, now = last_cycle(bridge, site), access.queues(site, lambda: services), time.time()
    queues.slot_samples.update(last.specimens)
    demand = queues.look(now, {*map(kind_of, last.situation.held)}, {})
    situation = last.situation._replace(now=now, order=files.control().order, slots=queues.slots())
    return decide(site.limits, site.types, situation, demand)
