"""What a node says about its GPUs. Versions are in CUDA's own form: 1000 x major + 10 x minor. 0 or "" is unknown."""

from typing import Dict, List, NamedTuple, Optional

MATMUL = "matmul"  # The benchmark that needs nothing but the driver.


class Trials(NamedTuple):
    """What a site wants tried on each device. It occupies the device, so it is done once for each driver."""

    probes: Dict[str, str]  # For a runtime such as "12.4", the program that exits with 0 if it works.
    compat_dirs: List[str]  # Folders with a forward-compatible libcuda.so.1.
    benchmark: List[str]  # A command line, or only MATMUL.
    timeout: float = 60


class Findings(NamedTuple):
    """What the trials showed for one device."""

    verdicts: Dict[str, bool]
    compat_version: int = 0
    score: float = 0
    problem: str = ""  # What went wrong with the trials. The device may still be healthy.


class Device(NamedTuple):
    id: str  # As CUDA_VISIBLE_DEVICES takes it: GPU-<uuid>, MIG-<uuid>, or an index where there is no UUID.
    name: str = ""
    capability: int = 0
    memory_mb: int = 0
    compute_units: int = 0
    clock_khz: int = 0
    ecc: Optional[bool] = None
    problem: str = ""  # Why no job should get it.
    findings: Optional[Findings] = None


class Survey(NamedTuple):
    devices: List[Device]
    cuda_version: int = 0  # The newest runtime that the driver was made for.
    driver_version: str = ""  # Such as "515.48.07".
    problem: str = ""  # Why the driver could not be asked.
    trials: Optional[Trials] = None  # The trials that the devices' findings come from.
