"""Nodes and hooks that speak the real protocol but run no job. This module runs inside the rig."""

from __future__ import annotations

import os
import random
import resource
import selectors
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from condor_hooks.common import codec
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.hook import hook_fifo
from condor_hooks.hook.client import Client
from condor_hooks.protocol.archive import Archive
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Description, Orders, Progress, Report, Usage
from condor_hooks.slots.records import Slot, SlotList
from condor_hooks.testbed.pool import RENDEZVOUS

_NODE = Description(
    56, 96000, 1 << 27, "x86_64", "5.14", "sles", "15.4", "SLES 15", ["sse4_2", "avx", "avx2"], False, "namespaces"
)
_STATE = Path("/var/lib/condor-hooks")
_HEARTBEAT = 20
_HOOKS_PER_PROCESS = 900


@dataclass
class _Node:
    id: NodeId
    due: float = 0.0
    serial: int = 0
    orders_seen: int = 0
    attempts: list[str] = field(default_factory=list)

    def beat(self, root: str) -> None:
        folder = f"{root}/{self.id.orders}"
        for serial in sorted(int(name) for name in os.listdir(folder) if name.isdigit()):
            self.orders_seen = serial
            self.attempts = [*codec.unseal(Orders, Path(folder, str(serial)).read_bytes()).attempts]
            remove_tree(f"{folder}/{serial}")
        usage = Usage(self.serial * 19.5, self.serial * 0.25, 2_000_000, 500_000)
        report = Report(_NODE, self.orders_seen, dict.fromkeys(self.attempts, Progress(usage)), left=7 * 3600)
        write_atomically(f"{root}/{self.id.report(self.serial + 1)}", [codec.seal(report)])
        remove_tree(f"{root}/{self.id.report(self.serial)}")
        self.due = time.monotonic() + (_HEARTBEAT if self.serial else random.uniform(0, _HEARTBEAT))
        self.serial += 1


def nodes() -> None:
    """One node for each allocation in the synthetic queue."""
    (root,) = map(str, Path(RENDEZVOUS).iterdir())
    running: dict[str, _Node] = {}
    while True:
        allocated = {*os.listdir("/run/synthetic-queue")}
        running = {batch_id: node for batch_id, node in running.items() if batch_id in allocated}
        for batch_id in allocated - {*running}:
            node = running[batch_id] = _Node(NodeId(f"{int(batch_id):08x}", "synthetic"))
            for folder in (node.id.orders, node.id.data):
                os.mkdir(f"{root}/{folder}")
        for node in running.values():
            if time.monotonic() >= node.due:
                node.beat(root)
        Path("/run/synthetic-jobs").write_text(str(sum(len(node.attempts) for node in running.values())))
        time.sleep(0.1)


def hooks(jobs: int) -> None:
    """Begin jobs all over the slots, each under its own uid, and leave processes behind that hold their bells."""
    slots = codec.unseal(SlotList, (_STATE / "bridge/slots").read_bytes()).slots
    places = [(slots[number % len(slots)], number // len(slots)) for number in range(jobs)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for start in range(0, jobs, _HOOKS_PER_PROCESS):
        bells = [_begin(slot, slot.first_uid + core) for slot, core in places[start : start + _HOOKS_PER_PROCESS]]
        if os.fork() == 0:
            os.closerange(0, 3)
            _listen(bells)
        for descriptor in bells:
            os.close(descriptor)


def _begin(slot: Slot, uid: int) -> int:
    folder = hook_fifo.hook_folder(_STATE / "slots", slot.node, uid)
    folder.mkdir(parents=True, exist_ok=True)
    remove_tree(str(folder / "bell"))
    os.mkfifo(folder / "bell")
    os.chmod(folder / "bell", 0o622)
    descriptor = os.open(folder / "bell", os.O_RDWR)
    client = Client(str(_STATE / "bridge/socket"), os.urandom(12).hex(), lambda: None)
    os.seteuid(uid)
    client.call("begin", text=f"synthetic#1.{uid}#0")
    client.send(Archive(b"", []), 0, patience=60)
    os.seteuid(0)
    return descriptor


def _listen(bells: list[int]) -> None:
    selector = selectors.DefaultSelector()
    for descriptor in bells:
        selector.register(descriptor, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            os.read(key.fd, 65536)


if __name__ == "__main__":
    if sys.argv[1] == "nodes":
        nodes()
    else:
        hooks(int(sys.argv[2]))
