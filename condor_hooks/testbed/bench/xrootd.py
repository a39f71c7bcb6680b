"""Reads by xrootd on an isolated node, beside what one would do without them, and beside output."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator

from condor_hooks.testbed.bench import Figure, warm_memory
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import RENDEZVOUS, Pool

_PLAIN = "/gpfs/projects/demo/plain"
_KEYS = "-i /etc/condor/hpc/key -oUserKnownHostsFile=/etc/condor/hpc/known_hosts"
_TIMED = 'TIMEFORMAT=%R; timed() { { time "$@" 2>/dev/null; } 2>&1 || exit; }'
_LIMIT_MIB, _SHARE, _READERS, _OUTPUT_MIB = 40, 50, 6, 200


def reads(pool: Pool) -> Iterator[Figure]:
    storage, (by_hand, first, cached, direct) = pool.rig["storage"], (list[float]() for _ in range(4))
    _configure(pool, BINDS=f"{_PLAIN}:{_PLAIN}:ro")
    storage.shell("head -c 1G /dev/urandom >/data/big; xrdfs localhost query checksum /data/big", user="alice")
    copy = f"xrdcp -s root://storage//data/big /tmp/big && scp -q {_KEYS} /tmp/big hpcuser@login:{_PLAIN}"
    read = "timed xrdcp -sf root://storage//data/big /dev/null"
    for _ in range(3):
        with warm_memory(pool.ap, 2300):
            pool.login.shell(f"rm -rf {_PLAIN} {RENDEZVOUS}/*/stage/in.*")
        by_hand.append(float(pool.bridge.shell(f"{_TIMED}; timed sh -c '{copy}'; rm /tmp/big", user="condor")))
        job = pool.submit(f"{_TIMED}; {read}; {read}; timed xrdcp -sf {_PLAIN} /dev/null")
        job.wait(timeout=300)
        for times, seconds in zip((first, cached, direct), job.read().split()):
            times.append(float(seconds))
    median = statistics.median
    yield Figure("1 GiB by xrdcp to the bridge and scp onward", median(by_hand), "s")
    yield Figure("1 GiB, first read on the node", median(by_hand) / median(first), "x that", at_least=1)
    yield Figure("1 GiB by xrdcp from the shared filesystem", median(direct), "s")
    yield Figure("1 GiB, cached read", median(direct) / median(cached), "x that", at_least=0.9)
    pool.login.shell(f"rm -rf {_PLAIN} {RENDEZVOUS}/*/stage/in.*")
    storage.shell("rm /data/big")
    pool.configure()


def shares(pool: Pool) -> Iterator[Figure]:
    """One job stores a file while the reads of others would fill the whole bandwidth."""
    storage = pool.rig["storage"]
    _configure(pool, BANDWIDTH=f"{_LIMIT_MIB}MB", OUTPUT_SHARE=_SHARE)
    storage.shell(f"for n in $(seq 0 {_READERS - 1}); do head -c 300M /dev/zero >/data/in.$n; done", user="alice")
    readers = pool.submit("xrdcp -s root://storage//data/in.$1 /dev/null", "arguments = $(Process)", jobs=_READERS)
    wait_for("the reads", lambda: pool.status()["transfers"]["in"]["bytes_per_second"], every=0.5)
    remap = 'transfer_output_remaps = "x = root://storage//data/out"'
    writer = pool.submit(f"head -c {_OUTPUT_MIB}M /dev/zero >x", f"request_disk = 1GB\n{remap}")
    wait_for("the upload", lambda: [*storage.path("/data").glob(".*.partial")], every=0.02)
    began = time.monotonic()
    wait_for("the output", storage.path("/data/out").exists, every=0.02)
    rate = _OUTPUT_MIB / (time.monotonic() - began)
    waiting = pool.status()["transfers"]["in"]
    writer.wait()
    readers.wait(times=_READERS, timeout=300)
    yield Figure("reads under way at the output's end", waiting["active"] + waiting["pending"], at_least=1)
    yield Figure("stage-out meanwhile", 100 * rate / (_LIMIT_MIB * _SHARE / 100), "% of its share", at_least=90)
    storage.shell("rm /data/in.* /data/out")
    pool.login.shell(f"rm -rf {RENDEZVOUS}/*/stage/in.*")
    pool.configure()


PARTS: dict[str, Callable[[Pool], Iterator[Figure]]] = {"reads": reads, "shares": shares}


def _configure(pool: Pool, **knobs: object) -> None:
    pool.configure(pool.bridge.path("/opt/testbed/xrootd.conf").read_text(), **knobs)
    wait_for("slots with xrootd", lambda: [slot.get("HasXrootd") for slot in pool.slots()] == [True] * 2)
