"""What only NVIDIA's management library knows: the driver's version, MIG slices, health and use."""

import contextlib
from ctypes import byref, c_int, c_uint, c_ulonglong, c_void_p, create_string_buffer
from typing import Any, Iterator, List

from condor_hooks.agent.gpus.library import Failed, Library
from condor_hooks.protocol.gpus import Device

_FATAL = {15: "it has fallen off the bus", 16: "it needs a reset"}
_UNCORRECTED, _SINCE_RESET, _CLOCK_SM = 1, 0, 1


class Nvml(Library):
    def __init__(self) -> None:
        super().__init__("libnvidia-ml.so.1")
        self.call("nvmlInit_v2")

    def driver_version(self) -> str:
        return self._text("nvmlSystemGetDriverVersion")

    def sliced_node(self) -> List[Device]:
        """All slices and all GPUs that are whole, if any GPU is in MIG mode. CUDA then shows a process only some."""
        devices, sliced = [], False
        for gpu in self._handles("nvmlDeviceGetHandleByIndex_v2", self._numbers("nvmlDeviceGetCount_v2")[0]):
            if self._numbers("nvmlDeviceGetMigMode", gpu, count=2)[0]:
                sliced, most = True, self._numbers("nvmlDeviceGetMaxMigDeviceCount", gpu)[0]
                devices += [(part, gpu) for part in self._handles("nvmlDeviceGetMigDeviceHandleByIndex", most, gpu)]
            else:
                devices.append((gpu, gpu))
        return [device for device in (self._device(*pair) for pair in devices) if device.id] if sliced else []

    def handle(self, uuid: str) -> c_void_p:
        handle = c_void_p()
        self.call("nvmlDeviceGetHandleByUUID", uuid.encode(), byref(handle))
        return handle

    def problem(self, uuid: str) -> str:
        """Why no job should get this device. What cannot be asked, or is not allowed to be, is no problem."""
        try:
            gpu = self.handle(uuid)
        except Failed as error:
            return _FATAL.get(error.status, "")
        return self._health_problem(gpu)

    def percent_busy(self, handle: c_void_p) -> int:
        """Over the driver's last sample period, which is at most a second. A MIG slice has no such figure."""
        rates = (c_uint * 2)()
        self.call("nvmlDeviceGetUtilizationRates", handle, rates)
        return min(int(rates[0]), 100)

    def _health_problem(self, gpu: c_void_p) -> str:
        errors = c_ulonglong()
        try:
            self.call("nvmlDeviceGetTotalEccErrors", gpu, _UNCORRECTED, _SINCE_RESET, byref(errors))
        except Failed as error:
            if error.status in _FATAL:
                return _FATAL[error.status]
        if errors.value:
            return "it has had %d uncorrectable memory errors since its last reset" % errors.value
        if self._numbers("nvmlDeviceGetRemappedRows", gpu, count=4)[3]:
            return "it has failed to remap a faulty row of memory"
        return ""

    def _device(self, handle: c_void_p, gpu: c_void_p) -> Device:
        """A slice has memory and multiprocessors of its own, and the rest from its GPU."""
        memory, attributes = (c_ulonglong * 3)(), (c_uint * 16)()
        with contextlib.suppress(Failed):
            self.call("nvmlDeviceGetMemoryInfo", handle, memory)
        with contextlib.suppress(Failed):
            self.call("nvmlDeviceGetAttributes_v2", handle, attributes)
        major, minor = self._numbers("nvmlDeviceGetCudaComputeCapability", gpu, count=2)
        ecc = self._numbers("nvmlDeviceGetEccMode", gpu, count=2, unknown=-1)[0]
        return Device(
            id=self._text("nvmlDeviceGetUUID", handle),
            name=self._text("nvmlDeviceGetName", handle) or self._text("nvmlDeviceGetName", gpu),
            capability=1000 * major + 10 * minor,
            memory_mb=memory[0] >> 20,
            compute_units=attributes[0],
            clock_khz=1000 * self._numbers("nvmlDeviceGetMaxClockInfo", gpu, _CLOCK_SM)[0],
            ecc=None if ecc < 0 else bool(ecc),
            problem=self._health_problem(gpu),
        )

    def _handles(self, name: str, count: int, *arguments: Any) -> Iterator[c_void_p]:
        for index in range(count):
            handle = c_void_p()
            try:
                self.call(name, *arguments, index, byref(handle))
            except Failed:  # The index is unused, or the device is not this allocation's.
                continue
            yield handle

    def _numbers(self, name: str, *arguments: Any, count: int = 1, unknown: int = 0) -> List[int]:
        results = [c_int() for _ in range(count)]
        try:
            self.call(name, *arguments, *map(byref, results))
        except Failed:
            return [unknown] * count
        return [result.value for result in results]

    def _text(self, name: str, *arguments: Any) -> str:
        text = create_string_buffer(97)
        with contextlib.suppress(Failed):
            self.call(name, *arguments, text, len(text) - 1)
        return text.value.decode("ascii", "replace")
