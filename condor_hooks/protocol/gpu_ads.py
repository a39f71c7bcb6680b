"""Turns a survey of a node's GPUs into ClassAd attributes. On a bridge it is untrusted: a job may have forged it."""

import re
from typing import Dict, List, Optional, Tuple

from condor_hooks.common.text import quoted
from condor_hooks.protocol import cuda_runtimes
from condor_hooks.protocol.gpus import Device, Survey

HEALTHY, PROBLEM = "CondorHooksHealthyGPUs", "CondorHooksGPUProblem"
# In a job's own slot these are of its GPUs. The transform has the schedd copy them into the job's ad.
MODELS, SCORES = "CondorHooksGPUModels", "CondorHooksGPUScores"
_MOST_DEVICES = 128
_ID = r"(GPU|MIG)-[0-9A-Za-z][0-9A-Za-z/-]{0,60}|[0-9]{1,3}"
# Single-precision cores in a multiprocessor, by capability. The driver does not report this.
_CORES = {
    2000: 32,
    2010: 48,
    **dict.fromkeys((3000, 3020, 3050, 3070), 192),
    **dict.fromkeys((6000, 7000, 7020, 7050, 8000), 64),
    **dict.fromkeys((5000, 5020, 5030, 6010, 6020, 8060, 8070, 8090, 9000), 128),
    **dict.fromkeys((10000, 10010, 10030, 11000, 12000, 12010), 128),
}


def devices(survey: Survey) -> Dict[str, Device]:
    """The devices with a usable id, by the name that the startd assigns. It would take a bare index for a count."""
    found: Dict[str, Tuple[str, Device]] = {}
    for device in survey.devices[:_MOST_DEVICES]:
        if re.fullmatch(_ID, device.id):
            name = f"CUDA{device.id}" if device.id.isdigit() else device.id
            found.setdefault(attribute(name).lower(), (name, device))
    return dict(found.values())


def unhealthy(survey: Survey) -> List[str]:
    return [name for name, device in devices(survey).items() if device.problem]


def node(survey: Survey, prefix: str) -> Dict[str, str]:
    """The attributes of all the node's slots. They promise only what every healthy GPU can do."""
    healthy = {name: device for name, device in devices(survey).items() if not device.problem}
    found: Dict[str, Optional[str]] = {}
    if healthy:
        shared = set.intersection(*({*cuda_runtimes.supported(survey, device)} for device in healthy.values()))
        found[f"{prefix}_CUDA_SUPPORTED_RUNTIMES"] = _runtimes(sorted(shared))
        found[f"{prefix}_NVIDIA_DRIVER_VERSION"] = _text(survey.driver_version)
        described = [_properties(survey, device) for device in healthy.values()]
        for name in (
            *("Capability", "DeviceName", "GlobalMemoryMB", "DriverVersion", "MaxSupportedVersion"),
            *("ComputeUnits", "CoresPerCU", "ClockMhz", "ECCEnabled"),
        ):
            found[f"CUDA{name}"] = _least([properties.get(name.replace("MB", "Mb")) for properties in described])
        found["CondorHooksGPUScore"] = _least([properties.get("BenchmarkScore") for properties in described])
    found[MODELS] = "evalInEachContext(DeviceName, AvailableGPUs)"
    found[SCORES] = "evalInEachContext(BenchmarkScore, AvailableGPUs)"
    found[HEALTHY] = f'"{",".join(healthy)}"'
    found[PROBLEM] = _text(_problem(survey), 1000) or '""'
    return {name: value for name, value in found.items() if value is not None}


def resource(survey: Survey) -> Dict[str, str]:
    """What a startd reads once, from MACHINE_RESOURCE_INVENTORY_GPUs. Each nested ad is what require_gpus sees."""
    named = devices(survey)
    found = {"DetectedGPUs": f'"{", ".join(named)}"' if named else "0"}
    for name, device in named.items():
        properties = {"Id": f'"{name}"', **_properties(survey, device)}
        found[attribute(name)] = f"[ {'; '.join(f'{key} = {value}' for key, value in properties.items())} ]"
    return found


def lines(ad: Dict[str, str]) -> List[str]:
    return [f"{name} = {value}" for name, value in ad.items()]


def _properties(survey: Survey, device: Device) -> Dict[str, str]:
    """A device's properties, with the names and formats of condor_gpu_discovery where that has them."""
    supported = cuda_runtimes.supported(survey, device)
    found = {
        "DeviceName": _text(device.name),
        # From this the starter finds the device files to hide.
        "DeviceUuid": None if device.id.isdigit() else _text(re.sub("^GPU-", "", device.id)),
        "Capability": device.capability and cuda_runtimes.text(device.capability),
        "GlobalMemoryMb": device.memory_mb,
        "ComputeUnits": device.compute_units,
        "CoresPerCU": _CORES.get(device.capability),
        "ClockMhz": device.clock_khz / 1000,
        "ECCEnabled": None if device.ecc is None else str(device.ecc).lower(),
        "DriverVersion": survey.cuda_version and cuda_runtimes.text(survey.cuda_version),
        "MaxSupportedVersion": survey.cuda_version,
        "NvidiaDriver": _text(survey.driver_version),
        "SupportedRuntimes": _runtimes(supported),
        "MaxRuntimeVersion": str(max(supported, default=0)),
        "BenchmarkScore": device.findings and float(device.findings.score),
    }
    return {name: str(value) for name, value in found.items() if value}


def _least(values: List[Optional[str]]) -> Optional[str]:
    """The lowest of numbers or of truth values, or the text that all share. None if one is unknown."""
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return None
    if len({*known}) == 1 or known[0] in ("false", "true"):
        return min(known)
    return None if known[0].startswith('"') else min(known, key=float)


def _problem(survey: Survey) -> str:
    named = devices(survey)
    if survey.problem or not named:
        return survey.problem or "the driver finds no GPU"
    reasons = {name: gpu.problem or (gpu.findings.problem if gpu.findings else "") for name, gpu in named.items()}
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items() if reason)


def _runtimes(versions: List[int]) -> str:
    return f'"{",".join(map(cuda_runtimes.text, versions[:200]))}"'


def _text(text: str, longest: int = 100) -> Optional[str]:
    return quoted(text[:longest]) if text else None


def attribute(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")
