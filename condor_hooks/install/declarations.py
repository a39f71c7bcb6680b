"""Finds every knob's declaration: they are in the dataclasses of the modules named settings."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from condor_hooks.condor import knobs
from condor_hooks.config.settings import PREFIX, site_prefix

_PACKAGE = Path(__file__).parents[1]
_SITE = site_prefix("<SITE>")
# In the order of the reference. Any other comes last, under its package's name.
_KNOWN = {
    "config.Bridge": ("The bridge", ""),
    "config.Site": ("Each site", _SITE),
    "provision.Limits": ("A site's limits", _SITE),
    "provision.NodeType": ("Each node type", _SITE),
    "data.TransferSettings": ("A site's transfer queue", _SITE),
    "services.ServiceSettings": ("A site's services", _SITE),
    "accounting.Settings": ("Accounting", ""),
    "routing.Names": ("The list of routes", PREFIX),
    "routing.Settings": ("The router", ""),
    "routing.Route": ("Each route", "CONDOR_HOOKS_ROUTE_<ROUTE>_"),
    "transfer.Settings": ("The scp plugin", ""),
    "gpu.Settings": ("GPUs", ""),
    "xrootd.Settings": ("The xrootd redirector", ""),
}


class Group(NamedTuple):
    title: str
    prefix: str
    settings: type[Any]


def modules() -> Iterator[ModuleType]:
    for path in sorted(_PACKAGE.rglob("settings.py")):
        yield importlib.import_module(".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts))


def groups() -> list[Group]:
    found = {}
    for module in modules():
        package = module.__name__.removeprefix("condor_hooks.").removesuffix(".settings")
        for name, member in vars(module).items():
            is_own = getattr(member, "__module__", "") == module.__name__
            if is_own and isinstance(member, type) and dataclasses.is_dataclass(member) and knobs.names(member, ""):
                title, prefix = _KNOWN.get(f"{package}.{name}", (package.capitalize(), ""))
                found[f"{package}.{name}"] = Group(title, prefix or module.PREFIX, member)
    return [found[key] for key in {**_KNOWN, **found} if key in found]
