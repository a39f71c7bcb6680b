"""A survey of this host's GPUs, which ends in time whatever the driver does."""

import contextlib
import fcntl
import os
import re
import time
from typing import List, Optional

from condor_hooks.agent.gpus.child import ChildCall
from condor_hooks.common.errors import Error
from condor_hooks.common.files import read_end
from condor_hooks.protocol.gpus import Device, Survey, Trials

TIMEOUT = 20.0
HEARTBEATS_PER_SURVEY = 3
_WHO = "the NVIDIA driver"


def survey(
    trials: Optional[Trials] = None, previous: Optional[Survey] = None, timeout: float = TIMEOUT, lock: str = ""
) -> Survey:
    """Ask the driver, and run the trials whose findings `previous` lacks. It raises nothing.

    Probes that share a `lock` file do not pile up in a driver from which no signal frees them.
    """
    try:
        found = ChildCall(_WHO, Survey, lambda: _ask_driver(lock), timeout).result()
    except Error as error:
        found = Survey([], problem=str(error))
    found = merge(previous, found)
    if trials is None or not (trials.probes or trials.compat_dirs or trials.benchmark):
        return found._replace(devices=[device._replace(findings=None) for device in found.devices], trials=None)
    from condor_hooks.agent.gpus.trials import complete

    return complete(found, trials)


def merge(previous: Optional[Survey], found: Survey) -> Survey:
    """A startd keeps the devices that it began with, so one that is no longer listed stays, as unhealthy."""
    if previous is None:
        return found
    if found.problem:
        found = found._replace(cuda_version=previous.cuda_version, driver_version=previous.driver_version)
    same_driver = (found.cuda_version, found.driver_version) == (previous.cuda_version, previous.driver_version)
    listed, devices = {device.id: device for device in found.devices}, []
    for old in previous.devices:
        new = listed.pop(old.id, None) or Device(old.id, problem=found.problem or "the driver no longer lists it")
        device = old._replace(problem=new.problem) if new.problem else new
        devices.append(device._replace(findings=old.findings if same_driver else None))
    return found._replace(devices=[*devices, *listed.values()], trials=previous.trials)


class GpuMonitor:
    """Keeps `survey` up to date for a loop that must not wait. Only the constructor waits for the driver."""

    def __init__(self, trials: Optional[Trials], interval: float, lock: str, timeout: float = TIMEOUT) -> None:
        self.survey = survey(trials, None, timeout, lock)
        self._interval, self._lock, self._timeout = interval, lock, timeout
        self._due = time.monotonic() + interval
        self._call: Optional[ChildCall[Survey]] = None

    def poll(self) -> Survey:
        try:
            if self._call is None and time.monotonic() >= self._due:
                self._due = time.monotonic() + self._interval
                self._call = ChildCall(_WHO, Survey, lambda: _ask_driver(self._lock), self._timeout)
            if self._call is not None and self._call.is_done():
                call, self._call = self._call, None
                self.survey = merge(self.survey, call.result())
        except Error as error:
            self.survey = merge(self.survey, Survey([], problem=str(error)))
        return self.survey


def _ask_driver(lock: str) -> Survey:
    """This runs in the child. The imports are here so that a Python without ctypes gives a reason, not a crash."""
    from condor_hooks.agent.gpus.cuda import Cuda
    from condor_hooks.agent.gpus.nvml import Nvml

    with contextlib.suppress(OSError):
        fcntl.flock(os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), fcntl.LOCK_EX)
    cuda = Cuda()
    devices = cuda.devices()
    try:
        nvml = Nvml()
    except Error:
        return Survey(devices, cuda.version(), _kernel_module_version())
    devices = [device._replace(problem=device.problem or nvml.problem(device.id)) for device in devices]
    devices = _visible(nvml.sliced_node(), devices) or devices
    return Survey(devices, cuda.version(), nvml.driver_version() or _kernel_module_version())


def _visible(managed: List[Device], shown: List[Device]) -> List[Device]:
    """NVML ignores CUDA_VISIBLE_DEVICES. Equal slices must look equal, so CUDA describes only whole GPUs."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    prefixes = tuple(re.findall(r"(?:MIG|GPU)-[^,\s]+", given or ""))
    by_id = {device.id: device for device in shown}
    return [
        device if device.id.startswith("MIG-") else by_id.get(device.id, device)
        for device in managed
        if given is None or device.id in by_id or device.id.startswith(prefixes)
    ]


def _kernel_module_version() -> str:
    first_line = read_end("/proc/driver/nvidia/version").partition("\n")[0]
    return "".join(re.findall(r" ([0-9]{3,}(?:\.[0-9]+){1,2}) ", first_line)[:1])
