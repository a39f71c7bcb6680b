"""A fake NVIDIA driver for any host of a rig. What it shows can be changed at any time."""

from __future__ import annotations

import contextlib
import hashlib
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from condor_hooks.testbed import boot
from condor_hooks.testbed.host import Host

SCRIPT = "/usr/local/libexec/condor-hooks/gpu_probe"
SOURCE = boot.FILES / "fake-driver.c"
LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")
_FOLDER = "/opt/fake-driver"
_LOADER_PATH = "/etc/ld.so.conf.d/fake-driver.conf"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    memory_mb: int
    compute_units: int
    serial: str = ""  # tells devices of one model apart
    busy: int = 0  # percent
    fault: str = "none"  # or ecc, rows, lost, prohibited, failing, miscounting, or secretive about its memory
    slices: tuple[Gpu, ...] = ()

    @property
    def id(self) -> str:
        digest = hashlib.sha256(f"{self.name} {self.serial}".encode()).digest()
        return f"{'MIG' if ' MIG ' in self.name else 'GPU'}-{uuid.UUID(bytes=digest[:16])}"

    def numbered(self, count: int) -> tuple[Gpu, ...]:
        return tuple(replace(self, serial=f"{self.serial}{number}") for number in range(count))


K80 = Gpu("Tesla K80", "3.7", 11441, 13)
V100 = Gpu("Tesla V100-PCIE-32GB", "7.0", 32510, 80)
T4 = Gpu("Tesla T4", "7.5", 14910, 40)
A100 = Gpu("NVIDIA A100-SXM4-40GB", "8.0", 40536, 108)
A100_SLICE = Gpu("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "8.0", 4864, 14)
B200 = Gpu("NVIDIA B200", "10.0", 182631, 148)


def compiler(folder: str, source: str = str(SOURCE)) -> list[str]:
    """The command that builds the first of the LIBRARIES. A copy serves as the other. Both read `folder`/state."""
    return ["gcc", "-shared", "-fPIC", f'-DSTATE="{folder}/state"', "-o", f"{folder}/{LIBRARIES[0]}", source]


def state(gpus: Sequence[Gpu], cuda: int = 12020, driver: str = "535.104.05", behaviour: str = "works") -> str:
    """`behaviour` may also be hangs, crashes or mismatched. With the `driver` "-", NVML does not start."""
    devices = [(-1, gpu) for gpu in gpus] + [(index, part) for index, gpu in enumerate(gpus) for part in gpu.slices]
    rows = [
        (gpu.id, parent, *gpu.capability.split("."), gpu.memory_mb, gpu.compute_units, gpu.busy, gpu.fault, gpu.name)
        for parent, gpu in devices
    ]
    return "".join(" ".join(map(str, row)) + "\n" for row in [(cuda, driver, behaviour), *rows])


def install(host: Host, state: str) -> None:
    """Give the host the driver, unless it has it, and have that show this from now on."""
    host.write(f"{_FOLDER}/next", state)
    host.path(f"{_FOLDER}/next").rename(host.path(f"{_FOLDER}/state"))
    if not host.path(_LOADER_PATH).exists():
        host.run(*compiler(_FOLDER, f"/opt/testbed/{SOURCE.name}"))
        host.run("cp", *(f"{_FOLDER}/{name}" for name in LIBRARIES))
        host.write(_LOADER_PATH, _FOLDER + "\n")
        host.run("ldconfig")


def remove(host: Host) -> None:
    host.shell('rm -rf "$@"; ldconfig', _FOLDER, _LOADER_PATH)


@contextlib.contextmanager
def transform(access_point: Host) -> Iterator[None]:
    """The drop-in for GPU jobs, for a while."""
    name = "50-condor-hooks-gpu-jobs.conf"
    path = access_point.path(f"/etc/condor/config.d/{name}")
    path.write_text((boot.DROP_INS / name).read_text())
    try:
        access_point.run("condor_reconfig", "-schedd")
        yield
    finally:
        path.unlink()
        access_point.run("condor_reconfig", "-schedd")


def install_script(host: Host) -> None:
    """The package and the startd's script, unless the host has them."""
    if not host.path("/usr/local/bin/condor-hooks").exists():
        boot.install_product(host)
    host.write(SCRIPT, (boot.PACKAGE / "share/startd_cron/gpu_probe").read_text(), 0o755)
