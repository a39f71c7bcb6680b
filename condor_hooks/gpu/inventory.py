"""A pool's GPUs, from its slots' ads. Several slots can show one device: a partitionable one has its children's."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import classad2

from condor_hooks.condor.ads import value
from condor_hooks.condor.knobs import split_list
from condor_hooks.protocol import gpu_ads

CONSTRAINT = 'TotalSlotGPUs > 0 || (AssignedGPUs ?: "") != "" || (OfflineGPUs ?: "") != ""'
UNKNOWN = "unknown"
# A device's state as one slot shows it. Where several slots show it, the highest state counts.
_ELSEWHERE, _FREE, _TAKEN, _OFFLINE = range(4)


class Row(NamedTuple):
    site: str
    model: str
    capability: str
    driver: str
    total: int
    free: int
    offline: int


class _DeviceView(NamedTuple):
    key: tuple[str, ...]
    description: tuple[str, str, str, str]
    state: int


def rows(slots: Iterable[classad2.ClassAd]) -> list[Row]:
    devices = collections.defaultdict(list)
    for view in (view for slot in slots for view in _device_views(slot)):
        devices[view.key].append(view)
    groups = collections.defaultdict(list)
    for views in devices.values():
        fullest = min((view.description for view in views), key=lambda description: description.count(UNKNOWN))
        groups[fullest].append(max(view.state for view in views))
    return sorted(Row(*key, len(states), states.count(_FREE), states.count(_OFFLINE)) for key, states in groups.items())


def _device_views(slot: classad2.ClassAd) -> Iterator[_DeviceView]:
    site = _text(value(slot, "GLIDEIN_CMSSite") or value(slot, "GLIDEIN_Site"))
    host, name = (site, _text(value(slot, "Machine"))), _text(value(slot, "Name"))
    state = value(slot, "State")
    own = _FREE if state == "Unclaimed" and value(slot, "CondorHooksReady") is not False else _TAKEN
    assigned, offline = _ids(slot, "AssignedGPUs"), _ids(slot, "OfflineGPUs")
    if not assigned and not offline:  # they are only counted, and a dynamic slot's are in its parent's total
        total, free = (_count(value(slot, name)) for name in ("TotalSlotGPUs", "GPUs"))
        for number in range(0 if value(slot, "DynamicSlot") else total):
            found = own if number < free else _TAKEN
            yield _DeviceView((*host, name, str(number)), _description(site, slot, ""), found)
        return
    listed = {*re.findall(r"\w+", str(slot.lookup("AvailableGPUs")))} if "AvailableGPUs" in slot else None
    healthy = _ids(slot, gpu_ads.HEALTHY) if gpu_ads.HEALTHY in slot else assigned
    for device in dict.fromkeys([*assigned, *offline]):
        # The first digits of a UUID are all that some startds give. An index means something only to its startd.
        key: tuple[str, ...] = (*host, device[:12] if device.startswith("GPU-") else device)
        if not device.startswith(("GPU-", "MIG-")):
            key += (name.partition("@")[2],)
        available = _nested(device) in listed if listed is not None else not value(slot, "PartitionableSlot")
        found = _OFFLINE if device in offline or device not in healthy else own if available else _ELSEWHERE
        yield _DeviceView(key, _description(site, slot, device), found)


def _description(site: str, slot: classad2.ClassAd, device: str) -> tuple[str, str, str, str]:
    nested = value(slot, _nested(device))

    def described(name: str) -> Any:
        if isinstance(nested, classad2.ClassAd):
            return value(nested, name)
        return value(slot, f"{device}{name}".replace("-", "_")) or value(slot, f"CUDA{name}")

    capability = described("Capability")
    drivers = (value(slot, name) for name in slot if name.upper().endswith("_NVIDIA_DRIVER_VERSION"))
    driver = next(filter(None, drivers), None) or described("NvidiaDriver")
    shown = f"{capability:.1f}" if isinstance(capability, (int, float)) else UNKNOWN
    return site, _text(described("DeviceName")), shown, _text(driver)


def _nested(device: str) -> str:
    return "GPUs_" + gpu_ads.attribute(device)


def _ids(slot: classad2.ClassAd, name: str) -> list[str]:
    found = value(slot, name)
    return split_list(found) if isinstance(found, str) else []


def _count(found: object) -> int:
    return min(int(found), 4096) if isinstance(found, (int, float)) and found > 0 else 0


def _text(found: object) -> str:
    return found if isinstance(found, str) and found else UNKNOWN
