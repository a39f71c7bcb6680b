"""Which CUDA runtimes work on a device. docs/gpus.md has this table in words."""

import re
from typing import List, Set

from condor_hooks.protocol.gpus import Device, Survey

RUNTIME = r"[1-9][0-9]?\.(?:0|[1-9][0-9]?)"
# The minor versions that NVIDIA has released of each major one.
_TOOLKITS = {8: (0,), 9: range(3), 10: range(3), 11: range(9), 12: (*range(7), 8, 9), 13: range(5)}
# From this driver on, all minor versions of the driver's own major one run.
_MINOR_COMPATIBLE_FROM = {11: (450, 80, 2), 12: (525, 60, 13), 13: (580,)}
# A device below this capability was dropped after that major version.
_DROPPED = ((3000, 8), (3050, 10), (5000, 11), (7050, 12))


def number(version: str) -> int:
    major, minor = version.split(".")
    return 1000 * int(major) + 10 * int(minor)


def text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def supported(survey: Survey, device: Device) -> List[int]:
    """The versions of the runtimes that work on this device, in ascending order."""
    runtimes = _of_library(survey.cuda_version) | _newer_minors(survey)
    if device.findings:
        runtimes |= _of_library(device.findings.compat_version)
    last_major = next((major for below, major in _DROPPED if device.capability < below), 99)
    runtimes = {runtime for runtime in runtimes if device.capability and runtime // 1000 <= last_major}
    for name, works in device.findings.verdicts.items() if device.findings else ():
        if re.fullmatch(RUNTIME, name):
            (runtimes.add if works else runtimes.discard)(number(name))
    return sorted(runtimes)


def _of_library(version: int) -> Set[int]:
    """The runtimes that a libcuda supports: its own version and all older ones, even if the table lacks it."""
    if version >= 100_000:
        return set()
    major = version // 1000
    toolkits = {1000 * series + 10 * minor for series, minors in _TOOLKITS.items() for minor in minors}
    newest_known = max((runtime for runtime in toolkits if runtime // 1000 == major), default=1000 * major)
    return {runtime for runtime in (*toolkits, *range(newest_known, version + 1, 10)) if 0 < runtime <= version}


def _newer_minors(survey: Survey) -> Set[int]:
    major = survey.cuda_version // 1000
    if major not in _MINOR_COMPATIBLE_FROM:
        return set()
    driver = tuple(int(part) for part in re.findall(r"[0-9]{1,9}", survey.driver_version))
    # Only for CUDA 11.0 were there drivers older than the table's.
    compatible = driver >= _MINOR_COMPATIBLE_FROM[major] if driver else survey.cuda_version != 11000
    return {1000 * major + 10 * minor for minor in _TOOLKITS[major] if compatible}
