"""What this node is, as far as the allocation may use it."""

import errno
import os
import shutil
import tempfile
import time
from typing import Dict, Iterator, Optional, Tuple

from condor_hooks.agent.processes import memory_cgroups
from condor_hooks.common.files import read_end
from condor_hooks.protocol.messages import Description

_MIN_SCRATCH, _PROBE_SIZE = 16 << 20, 8 << 10
_LONGEST_PROLOG = 900  # A node that seems to start later than this has a wrong clock.


def describe(scratch: str, containers: bool) -> Description:
    system = _fields("/etc/os-release", "=")
    memory_mb = int(_fields("/proc/meminfo", ":")["MemTotal"].split()[0]) // 1024
    memory_mb = min([memory_mb, *_cgroup_limits_mb()])
    cpus = _granted("SLURM_CPUS_ON_NODE") or len(os.sched_getaffinity(0))
    flags = _fields("/proc/cpuinfo", ":").get("flags", "").split()
    per_gpu = _granted("SLURM_MEM_PER_GPU") * _granted("SLURM_GPUS_ON_NODE")
    return Description(
        cpus=cpus,
        memory_mb=_granted("SLURM_MEM_PER_NODE") or _granted("SLURM_MEM_PER_CPU") * cpus or per_gpu or memory_mb,
        disk_kb=free_bytes(scratch) // 1024,
        arch=os.uname().machine,
        kernel=os.uname().release,
        os_id=system.get("ID", "linux"),
        os_version=system.get("VERSION_ID", ""),
        os_name=system.get("PRETTY_NAME", "Linux"),
        cpu_flags=[flag for flag in flags if flag.startswith(("sse4", "ssse3", "avx"))],
        containers=containers,
    )


def allocation_times(lifetime: float) -> Tuple[float, float]:
    """For how long the allocation has run, and for how long it was granted."""
    for names in (("SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME"), ("COBALT_STARTTIME", "COBALT_ENDTIME")):
        start, end = map(_granted, names)
        if 0 < start < end:
            late = time.time() - start
            return late if 0 < late < _LONGEST_PROLOG else 0, min(end - start, lifetime)
    return 0, lifetime


def scratch_problem(scratch: str, program: str) -> str:
    if free_bytes(scratch) < _MIN_SCRATCH or is_over_quota(scratch):
        return "the node's scratch space is full"
    if not os.access(program, os.X_OK):
        return "programs cannot run from the node's scratch space: set SCRATCH to a folder without noexec"
    return ""


def find_container_runtime(configured: str) -> Optional[str]:
    return shutil.which(configured) if configured else shutil.which("apptainer") or shutil.which("singularity")


def free_bytes(path: str) -> int:
    """The space left for new files, which is none once the inodes have run out."""
    try:
        status = os.statvfs(path)
    except OSError:
        return 0
    return 0 if status.f_files and not status.f_favail else status.f_bavail * status.f_frsize


def is_over_quota(folder: str) -> bool:
    """The free space of a filesystem says nothing of a user's or a group's quota on it."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(_PROBE_SIZE))
    except OSError as error:
        return error.errno == errno.EDQUOT
    return False


def _cgroup_limits_mb() -> Iterator[int]:
    for folder in memory_cgroups():
        for name in ("memory.max", "memory.limit_in_bytes"):
            limit = read_end(os.path.join(folder, name)).strip()
            if limit.isdigit():
                yield int(limit) >> 20


def _granted(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else 0


def _fields(path: str, separator: str) -> Dict[str, str]:
    """The first value of a name counts, because the last lines of a large node's cpuinfo are cut short."""
    lines = (line.partition(separator) for line in reversed(read_end(path).splitlines()))
    return {name.strip(): value.strip().strip("\"'") for name, _, value in lines}
