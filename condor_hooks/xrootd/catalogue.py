"""The order in which a CMS job looks for a file, in the two files that CMSSW reads it from."""

from __future__ import annotations

import json
from collections.abc import Iterator

from condor_hooks.common.errors import Error
from condor_hooks.xrootd.region import fill
from condor_hooks.xrootd.settings import PREFIX, Settings, Storage


def site_local_config(settings: Settings) -> str:
    catalogs = (
        f'      <catalog volume="{name}" protocol="{entry["protocol"]}"/>' for name, entry in _volumes(settings)
    )
    return fill("site-local-config.xml", site=_site(settings), catalogs="\n".join(catalogs))


def storage_json(settings: Settings) -> str:
    volumes = [{"site": _site(settings), "volume": name, "protocols": [entry]} for name, entry in _volumes(settings)]
    return json.dumps(volumes, indent=2) + "\n"


def _volumes(settings: Settings) -> Iterator[tuple[str, dict[str, str]]]:
    """Each volume's name and its entry in storage.json, nearest first. CMSSW puts the prefix before /store."""
    for name, storage, access in (
        ("Local_Storage", settings.local_storage, "site-ro"),
        ("Regional_Federation", Storage(settings.redirector, ""), "global-ro"),
        ("Global_Federation", Storage(settings.federation, ""), "global-ro"),
    ):
        if storage:
            protocol, prefix = ("XRootD", str(storage)) if storage.server else ("file", f"file:{storage.folder}")
            yield name, {"protocol": protocol, "access": access, "prefix": prefix}


def _site(settings: Settings) -> str:
    if not settings.site:
        raise Error(f"{PREFIX}SITE is not set: expected the CMS name of the site whose catalogue this is")
    return settings.site
