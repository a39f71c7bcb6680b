"""A survey of this host's GPUs, which ends in time whatever the driver does."""

import contextlib
import fcntl
import os
import re
import time
from typing import List, Optional

from condor_hooks.agent.gpus.child import Call
from condor_hooks.common.errors import Error
from condor_hooks.protocol.gpus import Device, Survey, Trials

TIMEOUT = 20.0
_WHO = "the NVIDIA driver"


def survey(
    trials: Optional[Trials] = None, previous: Optional[Survey] = None, timeout: float = TIMEOUT, lock: str = ""
) -> Survey:
    """Ask the driver, and run the trials whose findings `previous` lacks. It raises nothing.

    Probes that share a `lock` file do not pile up in a driver from which no signal frees them.
    """
    try:
        found = Call(_WHO, Survey, lambda: _ask(lock), timeout).result()
    except Error as error:
        found = Survey([], problem=str(error))
    found = follow(previous, found)
    if trials is None or not (trials.probes or trials.compat_dirs or trials.benchmark):
        return found._replace(devices=[one._replace(findings=None) for one in found.devices], trials=None)
    from condor_hooks.agent.gpus.trials import complete

    return complete(found, trials)


def follow(previous: Optional[Survey], found: Survey) -> Survey:
    """A startd keeps the devices that it began with, so one that is no longer listed stays, as unhealthy."""
    if previous is None:
        return found
    if found.problem:
        found = found._replace(cuda_version=previous.cuda_version, driver_version=previous.driver_version)
    same_driver = (found.cuda_version, found.driver_version) == (previous.cuda_version, previous.driver_version)
    listed, devices = {one.id: one for one in found.devices}, []
    for old in previous.devices:
        new = listed.pop(old.id, None) or Device(old.id, problem=found.problem or "the driver no longer lists it")
        device = old._replace(problem=new.problem) if new.problem else new
        devices.append(device._replace(findings=old.findings if same_driver else None))
    return found._replace(devices=[*devices, *listed.values()], trials=previous.trials)


class Watch:
    """Keeps `survey` up to date for a loop that must not wait. Only making one waits, for the driver and the trials."""

    def __init__(self, trials: Optional[Trials], interval: float, lock: str, timeout: float = TIMEOUT) -> None:
        self.survey = survey(trials, None, timeout, lock)
        self._interval, self._lock, self._timeout = interval, lock, timeout
        self._due = time.monotonic() + interval
        self._call: Optional[Call[Survey]] = None

    def poll(self) -> Survey:
        try:
            if self._call is None and time.monotonic() >= self._due:
                self._due = time.monotonic() + self._interval
                self._call = Call(_WHO, Survey, lambda: _ask(self._lock), self._timeout)
            if self._call is not None and self._call.is_done():
                call, self._call = self._call, None
                self.survey = follow(self.survey, call.result())
        except Error as error:
            self.survey = follow(self.survey, Survey([], problem=str(error)))
        return self.survey


def _ask(lock: str) -> Survey:
    """In the child. A Python without ctypes so gives a reason, and not a failure to import."""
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
    devices = [one._replace(problem=one.problem or nvml.problem(one.id)) for one in devices]
    devices = _visible(nvml.sliced_node(), devices) or devices
    return Survey(devices, cuda.version(), nvml.driver_version() or _kernel_module_version())


def _visible(managed: List[Device], shown: List[Device]) -> List[Device]:
    """NVML ignores CUDA_VISIBLE_DEVICES. Equal slices must look equal, so CUDA describes only whole GPUs."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    prefixes = tuple(re.findall(r"(?:MIG|GPU)-[^,\s]+", given or ""))
    by_id = {one.id: one for one in shown}
    return [
        one if one.id.startswith("MIG-") else by_id.get(one.id, one)
        for one in managed
        if given is None or one.id in by_id or one.id.startswith(prefixes)
    ]


def _kernel_module_version() -> str:
    with contextlib.suppress(OSError), open("/proc/driver/nvidia/version", errors="replace") as source:
        return "".join(re.findall(r" ([0-9]{3,}(?:\.[0-9]+){1,2}) ", source.readline())[:1])
    return ""
