"""What an operator can see of a site and do to it. All of it works through files, so the daemon need not run."""

from __future__ import annotations

from condor_hooks.admin import configuration
from condor_hooks.common.errors import Error
from condor_hooks.condor import config
from condor_hooks.config import loading
from condor_hooks.config.settings import PREFIX, Bridge, Site


def load_sites(name: str | None) -> tuple[Bridge, list[Site]]:
    """The settings are those on disk, which the daemon may not have read yet."""
    bridge = loading.load(config.read())
    return bridge, select_sites(bridge, name)


def served_sites(name: str | None, prefer_disk: bool = False) -> tuple[Bridge, list[Site]]:
    """The settings are the daemon's. If those on disk are wrong, the operator is told so."""
    found = configuration.read(prefer_disk)
    configuration.warn(found.problem)
    return found.bridge, select_sites(found.bridge, name)


def select_sites(bridge: Bridge, name: str | None) -> list[Site]:
    """The site that the operator has named, or else all of them."""
    if name is not None and name.upper() not in bridge.sites:
        raise Error(f"{name!r} is not in {PREFIX}SITES: choose from {', '.join(bridge.sites) or 'none'}")
    return [site for site in bridge.hpc_sites.values() if name is None or site.id == name.upper()]
