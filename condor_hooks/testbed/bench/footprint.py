"""Whether the daemons on a bridge grow during a long run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from condor_hooks.testbed.bench import Figure, memory_kb
from condor_hooks.testbed.host import Host

_DAEMONS = "condor_hooks (monitor )?daemon"
_MAX_LOG = 10  # HTCondor's default, in MiB


class Footprint:
    def __init__(self, bridge: Host) -> None:
        self._bridge = bridge
        self._memory_kb: list[int] = []  # of the largest daemon, in each sample
        self._descriptors = self._log_bytes = 0

    def sample(self) -> None:
        bridge, pids = self._bridge, self._bridge.programs(_DAEMONS)
        self._memory_kb.append(max((memory_kb(bridge, pid, "status", "VmHWM") for pid in pids), default=0))
        for pid in pids:
            with contextlib.suppress(OSError):  # it has ended
                self._descriptors = max(self._descriptors, len([*bridge.path(f"/proc/{pid}/fd").iterdir()]))
        sizes = bridge.find("/var/log/condor", "-type", "f", "-printf", "%s\n").split()
        self._log_bytes = max(self._log_bytes, *map(int, sizes))

    def figures(self) -> Iterator[Figure]:
        early = max(self._memory_kb[: (len(self._memory_kb) + 1) // 2])
        yield Figure("most memory of a daemon", max(self._memory_kb) / 1024, "MB")
        yield Figure("that against the first half of the run", max(self._memory_kb) / early, "x", at_most=1.5)
        yield Figure("most descriptors of a daemon", self._descriptors, at_most=200)
        yield Figure("largest log on the bridge", self._log_bytes / 2**20, "MiB", at_most=1.1 * _MAX_LOG)
