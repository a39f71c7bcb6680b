"""The knobs that cannot change just now, because allocations or jobs would be abandoned.

The bridge daemon keeps them in a file, so that the slot supervisor, newly installed code and `check` judge alike.
The codec reads these annotations at run time, so they are real types, as Python 3.9 spells them.
"""

import contextlib
from typing import NamedTuple

from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.config.settings import PREFIX, Bridge, Site, site_prefix


class Pinned(NamedTuple):
    sites: dict[str, dict[str, str]]  # for each site that has allocations, knobs with the values that are in force


def knobs(bridge: Bridge, site: Site, has_jobs: bool) -> dict[str, str]:
    """What a site's allocations are found by, and what its running jobs depend on."""
    prefix = site_prefix(site.id)
    return {
        f"{PREFIX}BRIDGE_NAME": bridge.bridge_name,
        f"{PREFIX}JOB_UIDS": f"{bridge.job_uids[0]}-{bridge.job_uids[-1]}",
        f"{prefix}BATCH_SYSTEM": site.batch_system,
        f"{prefix}DIRECTORY": site.directory.rstrip("/"),
        **({f"{prefix}NAMESPACE": site.namespace} if site.has_pods else {}),
        **({f"{prefix}COLLECTOR": site.collector} if has_jobs else {}),
    }


def problems(bridge: Bridge) -> list[str]:
    """Why the running daemons must not take this configuration."""
    pinned, found = Pinned({}), []
    with contextlib.suppress(OSError, Refused):
        pinned = codec.read(Pinned, bridge.pinned_knobs)
    for name, in_force in pinned.sites.items():
        if name in bridge.hpc_sites:
            new = knobs(bridge, bridge.hpc_sites[name], has_jobs=True)
            changes = [f"{knob} must stay {old!r}" for knob, old in in_force.items() if new.get(knob, old) != old]
        else:
            changes = [f"{PREFIX}SITES must list {name}"]
        advice = f"undo the change, run `condor-hooks drain {name}`, and wait until they have ended"
        found += [f"{change} while {name} has allocations: {advice}" for change in changes]
    return found


def expect_kept(bridge: Bridge) -> None:
    if found := problems(bridge):
        raise Error("\n".join(found))
