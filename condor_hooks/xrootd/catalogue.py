"""The order in which a CMS job looks for a file, in the two files that CMSSW reads it from."""

from __future__ import annotations

import json
from dataclasses import dataclass

from condor_hooks.common.errors import Error
from condor_hooks.xrootd.settings import PREFIX, Settings, Storage
from condor_hooks.xrootd.templates import fill


@dataclass(frozen=True)
class _Level:
    volume: str
    storage: Storage
    access: str = "global-ro"

    @property
    def protocol(self) -> str:
        return "XRootD" if self.storage.server else "file"

    @property
    def prefix(self) -> str:
        """What CMSSW puts before /store."""
        return str(self.storage) if self.storage.server else f"file:{self.storage.folder}"


def _levels(settings: Settings) -> list[_Level]:
    """Nearest first."""
    local = settings.local_storage
    return [
        *([_Level("Local_Storage", local, "site-ro")] if local else []),
        _Level("Regional_Federation", Storage(settings.redirector, "")),
        _Level("Global_Federation", Storage(settings.federation, "")),
    ]


def site_local_config(settings: Settings) -> str:
    catalogs = (f'      <catalog volume="{one.volume}" protocol="{one.protocol}"/>' for one in _levels(settings))
    return fill("site-local-config.xml", site=_site(settings), catalogs="\n".join(catalogs))


def storage_json(settings: Settings) -> str:
    volumes = [
        {
            "site": _site(settings),
            "volume": one.volume,
            "protocols": [{"protocol": one.protocol, "access": one.access, "prefix": one.prefix}],
        }
        for one in _levels(settings)
    ]
    return json.dumps(volumes, indent=2) + "\n"


def _site(settings: Settings) -> str:
    if not settings.site:
        raise Error(f"{PREFIX}SITE is not set: expected the CMS name of the site whose catalogue this is")
    return settings.site
