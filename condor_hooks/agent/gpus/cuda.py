"""The devices as the CUDA driver library shows them to this process."""

import contextlib
import os
from ctypes import byref, c_char_p, c_int, c_size_t, create_string_buffer
from typing import Any, List

from condor_hooks.agent.gpus.library import MISSING, Failed, Library, unless
from condor_hooks.common.errors import Error
from condor_hooks.protocol.gpus import Device

LIBRARY = "libcuda.so.1"  # libcuda.so comes only with the development files.
_INVALID_VALUE, _NO_DEVICE = 1, 100
_CLOCK_RATE, _MULTIPROCESSORS, _COMPUTE_MODE, _ECC_ENABLED, _MAJOR, _MINOR = 13, 16, 20, 32, 75, 76
_PROHIBITED = 2


class Cuda(Library):
    def __init__(self, folder: str = "") -> None:
        super().__init__(os.path.join(folder, LIBRARY))
        self.count = 0
        with unless(_NO_DEVICE):
            self.call("cuInit", 0)
            self.count = self.get(c_int, "cuDeviceGetCount")
        if not self.count:
            raise Error("the driver finds no GPU")

    def get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """The result of a function that gives it through its first argument."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value

    def explain(self, status: int) -> str:
        name = c_char_p()
        with contextlib.suppress(AttributeError):
            self._library.cuGetErrorName(status, byref(name))
        return "%s (%d)" % ((name.value or b"error").decode("ascii", "replace"), status)

    def version(self) -> int:
        return int(self.get(c_int, "cuDriverGetVersion"))

    def devices(self) -> List[Device]:
        given = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
        names = given if len(given) >= self.count and given[0] else [str(index) for index in range(self.count)]
        devices = [self._device(index, names[index]) for index in range(self.count)]
        if len({device.id for device in devices}) < len(devices):
            return [device._replace(id=name) for device, name in zip(devices, names)]
        return devices

    def _device(self, index: int, fallback_id: str) -> Device:
        device, name = Device(fallback_id), create_string_buffer(256)
        try:
            handle = index
            with unless(MISSING):
                handle = self.get(c_int, "cuDeviceGet", index)
            with unless(MISSING):  # Drivers before CUDA 9.2 have no UUIDs.
                device = Device(self._uuid(handle))
            self.call("cuDeviceGetName", name, len(name) - 1, handle)
            device = device._replace(name=name.value.decode("ascii", "replace"))
            return device._replace(
                capability=1000 * self._attribute(handle, _MAJOR) + 10 * self._attribute(handle, _MINOR),
                memory_mb=self.get(c_size_t, "cuDeviceTotalMem_v2", handle) >> 20,
                compute_units=self._attribute(handle, _MULTIPROCESSORS),
                clock_khz=self._attribute(handle, _CLOCK_RATE),
                ecc=bool(self._attribute(handle, _ECC_ENABLED)),
                problem="its compute mode is Prohibited" * (self._attribute(handle, _COMPUTE_MODE) == _PROHIBITED),
            )
        except Failed as error:
            return device._replace(problem=str(error))

    def _attribute(self, handle: int, attribute: int) -> int:
        with unless(_INVALID_VALUE):  # This driver does not know the attribute.
            return max(int(self.get(c_int, "cuDeviceGetAttribute", attribute, handle)), 0)
        return 0

    def _uuid(self, handle: int) -> str:
        """For a MIG slice, the function's first version gives the whole GPU's."""
        own = create_string_buffer(16)
        self.call("cuDeviceGetUuid_v2", own, handle)
        whole = create_string_buffer(own.raw, 16)
        with unless(MISSING):
            self.call("cuDeviceGetUuid", whole, handle)
        digits = own.raw.hex()
        groups = digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]
        return "-".join(["GPU" if own.raw == whole.raw else "MIG", *groups])
