"""The order in which a CMS job looks for a file, in the two files that CMSSW reads it from."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from condor_hooks.common.errors import Error
from condor_hooks.xrootd.region import fill
from condor_hooks.xrootd.settings import NAMESPACE, PREFIX, Settings, Storage


class Catalogue(NamedTuple):
    site: str
    volumes: dict[str, dict[str, str]]  # each one's entry in storage.json, nearest first


def site_local_config(catalogue: Catalogue) -> str:
    catalogs = (
        f'      <catalog volume="{name}" protocol="{entry["protocol"]}"/>' for name, entry in catalogue.volumes.items()
    )
    return fill("site-local-config.xml", site=catalogue.site, catalogs="\n".join(catalogs))


def storage_json(catalogue: Catalogue) -> str:
    site, volumes = catalogue
    return (
        json.dumps([{"site": site, "volume": name, "protocols": [volumes[name]]} for name in volumes], indent=2) + "\n"
    )


def of_region(settings: Settings) -> Catalogue:
    """CMSSW puts each prefix before /store."""
    if not settings.site:
        raise Error(f"{PREFIX}SITE is not set: expected the CMS name of the site whose catalogue this is")
    volumes = {}
    for name, storage, access in (
        ("Local_Storage", settings.local_storage, "site-ro"),
        ("Regional_Federation", Storage(settings.redirector, ""), "global-ro"),
        ("Global_Federation", Storage(settings.federation, ""), "global-ro"),
    ):
        if storage:
            protocol, prefix = ("XRootD", str(storage)) if storage.server else ("file", f"file:{storage.folder}")
            volumes[name] = {"protocol": protocol, "access": access, "prefix": prefix}
    return Catalogue(settings.site, volumes)


def of_isolated_nodes(site: str, folders: Iterable[tuple[str, str]]) -> Catalogue:
    """Each folder is a server for which the nodes stand in, and a path there that holds /store or lies in it."""
    if not re.fullmatch(r"[\w.-]+", site, re.ASCII):
        raise Error(f"the site's SITE_NAME is {site!r}: expected a CMS site name, such as T3_XX_Name")
    tops = {(server, f"{path}/".partition(f"{NAMESPACE}/")[0].rstrip("/")): None for server, path in folders}
    if not tops:
        raise Error("the site's STORAGE has no root:// prefix that its jobs could open")
    entries = ({"protocol": "XRootD", "access": "site-ro", "prefix": f"root://{server}/{top}"} for server, top in tops)
    return Catalogue(site, {f"Through_Bridge_{number}": entry for number, entry in enumerate(entries, 1)})
