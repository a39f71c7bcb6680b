"""Watches the room in the node's scratch space, which all its jobs share.

A job whose write fails often goes on and exits with 0. So a shortage must be seen even if it lasts only for a
moment, and the agent, which may be waiting for the shared filesystem, leaves that to a process of its own.
"""

import contextlib
import mmap
import os
import signal
import socket
import struct
import time
from typing import NamedTuple

from condor_hooks.agent.description import free_bytes, is_over_quota
from condor_hooks.agent.pipe import readable, start_child
from condor_hooks.agent.processes import ENDING_SIGNALS
from condor_hooks.common import codec
from condor_hooks.common.files import write_atomically

FULL = 1 << 20  # A filesystem with less room than this counts as full.
_FILE = "shortages"
_LOW_PART, _MOST_LOW = 20, 4 << 30
_MOST_PER_POLL = 128 << 20  # What a node's jobs can write in the shortest interval.
_SHORTEST_POLL, _LONGEST_POLL = 0.01, 0.05
_PROBE_INTERVAL = 2.0  # A quota shows only in a write, which costs a shared filesystem more.


class Shortages(NamedTuple):
    """Counts, since the agent's start."""

    low: int  # The room was short, and had shrunk further.
    full: int  # A write may have failed.


class ScratchGauge:
    """What a ScratchWatcher has seen. Processes that are forked from its maker can read it too."""

    def __init__(self, folder: str, counts: mmap.mmap) -> None:
        self._folder, self._counts = folder, counts
        (self.room,) = struct.unpack_from("Q", counts, 16)  # At the agent's start.
        self.low = max(FULL, min(self.room // _LOW_PART, _MOST_LOW))  # With less, the room is short.

    @staticmethod
    def attach(folder: str) -> "ScratchGauge":
        """For a process that is not forked from the maker of an `attachable` watcher."""
        with open(os.path.join(folder, _FILE), "rb") as counts:
            return ScratchGauge(folder, mmap.mmap(counts.fileno(), 0, access=mmap.ACCESS_READ))

    def read(self) -> Shortages:
        return Shortages(*struct.unpack_from("QQ", self._counts))

    def is_full(self) -> bool:
        return free_bytes(self._folder) < FULL or is_over_quota(self._folder)


class ScratchWatcher(ScratchGauge):
    """`pipe` has news whenever a count has risen."""

    def __init__(self, folder: str, attachable: bool = False) -> None:
        start = struct.pack("QQQ", 0, 0, free_bytes(folder))
        if attachable:
            write_atomically(os.path.join(folder, _FILE), [start])
            with open(os.path.join(folder, _FILE), "r+b") as shared:
                counts = mmap.mmap(shared.fileno(), 0)
        else:
            counts = mmap.mmap(-1, len(start))
            counts.write(start)
        super().__init__(folder, counts)
        self.pid, self.pipe = start_child(self._watch, Shortages)

    def _watch(self, connection: socket.socket) -> None:
        counts, free, told = Shortages(0, 0), self.room, self.room
        next_probe = 0.0
        for number in ENDING_SIGNALS:  # It ends when its pipe closes.
            signal.signal(number, signal.SIG_IGN)
        while not readable([connection], min(_SHORTEST_POLL * max(free / _MOST_PER_POLL, 1), _LONGEST_POLL)):
            before, free = free, free_bytes(self._folder)
            if time.monotonic() >= next_probe:
                next_probe = time.monotonic() + _PROBE_INTERVAL
                free = 0 if is_over_quota(self._folder) else free
            # At the present rate it would be full, and perhaps free again, before the next look.
            is_full = free < max(FULL, min(before - free, _MOST_PER_POLL))
            if is_full or free < min(self.low, told * 3 // 4):
                counts = Shortages(counts.low + 1, counts.full + is_full)
                self._counts[:16] = struct.pack("QQ", *counts)
                if free != told:
                    with contextlib.suppress(OSError):  # The agent is busy, and has older news to read.
                        connection.send(codec.dumps(counts) + b"\n", socket.MSG_DONTWAIT)
                told = free
            told = max(told, free)
