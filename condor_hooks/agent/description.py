"""What this node is, as far as the allocation may use it."""

import contextlib
import os
import shutil
import time
from typing import Dict, Iterator, Optional, Tuple

from condor_hooks.protocol.messages import Description

_MIN_SCRATCH = 16 << 20
_LONGEST_PROLOG = 900  # a node that seems to start later than this has a wrong clock


def describe(scratch: str, containers: bool) -> Description:
    system = _fields("/etc/os-release", "=")
    memory_mb = int(_fields("/proc/meminfo", ":")["MemTotal"].split()[0]) // 1024
    memory_mb = min([memory_mb, *_cgroup_limits_mb()])
    cpus = _granted("SLURM_CPUS_ON_NODE") or len(os.sched_getaffinity(0))
    return Description(
        cpus=cpus,
        memory_mb=_granted("SLURM_MEM_PER_NODE") or _granted("SLURM_MEM_PER_CPU") * cpus or memory_mb,
        disk_kb=free_bytes(scratch) // 1024,
        arch=os.uname().machine,
        kernel=os.uname().release,
        os_id=system.get("ID", "linux"),
        os_version=system.get("VERSION_ID", ""),
        os_name=system.get("PRETTY_NAME", "Linux"),
        cpu_flags=[
            flag
            for flag in _fields("/proc/cpuinfo", ":").get("flags", "").split()
            if flag.startswith(("sse4", "ssse3", "avx"))
        ],
        containers=containers,
    )


def term(lifetime: float) -> Tuple[float, float]:
    """For how long the allocation has run, and for how long it was granted."""
    for names in (("SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME"), ("COBALT_STARTTIME", "COBALT_ENDTIME")):
        start, end = map(_granted, names)
        if 0 < start < end:
            late = time.time() - start
            return late if 0 < late < _LONGEST_PROLOG else 0, min(end - start, lifetime)
    return 0, lifetime


def scratch_problem(scratch: str, program: str) -> str:
    if free_bytes(scratch) < _MIN_SCRATCH:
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


def _cgroup_limits_mb() -> Iterator[int]:
    """The memory limits of this process's control group and of those above it, in either version."""
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as groups:
        for _, controllers, path in (line.strip().split(":", 2) for line in groups):
            parts = path.split("/")
            for depth in range(len(parts)) if controllers in ("", "memory") else ():
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                limit = os.path.join("/sys/fs/cgroup", controllers, *parts[: depth + 1], name)
                with contextlib.suppress(OSError, ValueError), open(limit) as source:
                    yield int(source.read()) >> 20


def _granted(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else 0


def _fields(path: str, separator: str) -> Dict[str, str]:
    fields = {}
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as source:
        for line in source:
            name, _, value = line.partition(separator)
            fields[name.strip()] = value.strip().strip("\"'")
    return fields
