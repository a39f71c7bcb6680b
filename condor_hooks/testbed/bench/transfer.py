"""The scp plugin, called as a starter calls it, and the transfer queue. Both verify, and scp and rsync do not."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

from condor_hooks.testbed.bench import DAEMON, ROUND_TRIP_MS, Figure, cpu_seconds, delayed, warm_memory, xrootd
from condor_hooks.testbed.boot import NODES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import Pool

_PLUGIN = "/usr/local/libexec/condor-hooks/scp_plugin"
_JOBS = 300
_AT_ONCE, _EACH_MIB = 15, 128
_TARGETS = {
    ("big", "plugin"): 2,
    ("big", "plugin, SFTP only"): 1.2,
    ("many", "plugin"): 30,
    ("many", "plugin, SFTP only"): 30,
}
# Prints a command's seconds, and the peak memory of the largest of its processes in KiB.
_MEASURE = (
    "import resource, subprocess, sys, time; began = time.monotonic()\n"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)\n"
    "print(time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def plugin(pool: Pool) -> Iterator[Figure]:
    ap, storage = pool.ap, pool.rig["storage"]
    ap.shell("head -c 1G /dev/urandom >big; mkdir many; head -c 64000K big | split -b 64K -a 4 - many/", user="alice")
    starts = [_measure(pool, _PLUGIN, "-classad")[0] for _ in range(21)]
    yield Figure("-classad", 1000 * statistics.median(starts), "ms", at_most=30)
    peaks = []
    for label, port in (("", contextlib.nullcontext(22)), (f", {ROUND_TRIP_MS} ms", delayed(storage))):
        with port as number:
            for name, rounds in ({"big": 3, "many": 1} if label else {"big": 3}).items():
                what = ("1 GiB" if name == "big" else "1000 files of 64 KiB") + label
                measured = {way: _upload(pool, argv, name, rounds) for way, argv in _ways(pool, name, number).items()}
                scp = measured.pop("scp")[0]
                yield Figure(f"{what}: scp", scp, "s")
                for way, (seconds, _) in measured.items():
                    yield Figure(f"{what}: {way}", scp / seconds, "x scp", at_least=_TARGETS.get((name, way)))
                peaks += [peak for way, (_, peak) in measured.items() if way.startswith("plugin")]
    yield Figure("the plugin's peak memory", max(peaks) * 1024 / 1e6, "MB", at_most=64)
    yield from _together(pool)
    ap.shell("rm -r big many", user="alice")


def queue(pool: Pool) -> Iterator[Figure]:
    """Real jobs' outputs, which a frozen storage host holds back until all of them are under way."""
    bridge, storage, gib = pool.bridge, pool.rig["storage"], _AT_ONCE * _EACH_MIB / 1024
    source = "/gpfs/projects/demo/source"
    pool.login.shell(f"head -c {_EACH_MIB}M /dev/urandom >{source}", user="hpcuser")
    checksum = pool.login.shell(f"cksum <{source}").strip()

    def check_and_clear() -> None:
        assert storage.shell("cksum /data/*; rm /data/*").count(checksum + " ") == _AT_ONCE

    storage.shell("rm -rf /data/*")
    pool.configure(MAX_STAGE_OUT=_AT_ONCE)
    sshd = storage.pids("^sshd")
    with warm_memory(pool.ap, _AT_ONCE * _EACH_MIB + 300):
        storage.kill("STOP", sshd)
        remap = 'transfer_output_remaps = "x = scp://storage/data/$(Process)"'
        job = pool.submit(f"ln -s {source} x", f"request_disk = 1MB\ntransfer_output_files = x\n{remap}", jobs=_AT_ONCE)
        wait_for("the transfers", lambda: pool.status()["transfers"]["out"]["active"] == _AT_ONCE, every=1)
    began, before = time.monotonic(), cpu_seconds(bridge, f"{DAEMON}|^ssh ")
    storage.kill("CONT", sshd)
    wait_for("the files", lambda: len([*storage.path("/data").glob("[0-9]*")]) == _AT_ONCE, 300, 0.05)
    seconds, cpu = time.monotonic() - began, cpu_seconds(bridge, f"{DAEMON}|^ssh ") - before
    job.wait(times=_AT_ONCE)
    check_and_clear()
    pool.configure()
    yield Figure(f"queue, {_AT_ONCE} at once: rate", 1024 * gib / seconds, "MiB/s")
    yield Figure(f"queue, {_AT_ONCE} at once: CPU on the bridge", cpu / gib, "s/GiB")

    keys = "-i /etc/condor/hpc/key -i /etc/condor/hpc/storage_key -oUserKnownHostsFile=/etc/condor/hpc/known_hosts"
    for label, options, target in (("scp -3", "", 0.5), ("scp -3 with our cipher", "-c aes128-gcm@openssh.com", None)):
        # A default sshd drops some of so many logins at once.
        copy = f"until scp -3q {keys} {options} hpcuser@login:{source} alice@storage:/data/$n; do sleep 0.1; done"
        with warm_memory(pool.ap, _AT_ONCE * _EACH_MIB + 300):
            script = (
                f"TIMEFORMAT='%R %U %S'; {{ time {{ for n in $(seq {_AT_ONCE}); do {copy} & done; wait; }}; }} 2>&1"
            )
        seconds, *spent = map(float, bridge.shell(script, user="condor").split()[-3:])
        check_and_clear()
        yield Figure(f"{label}: rate", 1024 * gib / seconds, "MiB/s")
        yield Figure(f"{label}: the queue's CPU against its", cpu / sum(spent), "x", at_most=target)
    pool.login.run("rm", source)


def rush(pool: Pool) -> Iterator[Figure]:
    """Real jobs on split slots, which one signal ends, each with 1 MiB for an sshd with its default limits."""
    storage, nodes = pool.rig["storage"], [pool.rig[name] for name in NODES]
    storage.shell("rm -rf /data/*")
    pool.configure(CPUS=_JOBS // 2, MEMORY=f"{_JOBS}GB", HEARTBEAT_INTERVAL="20s", LINK_TIMEOUT="60s")
    pool.renew_allocations()
    commands = 'request_disk = 1MB\ntransfer_output_remaps = "x = scp://storage/data/$(Process)"'
    job = pool.submit("head -c 1M /dev/urandom >x; cksum <x; sleep 3600; true", commands, jobs=_JOBS)
    wait_for("all jobs to run", lambda: sum(len(node.pids("^sleep 3600")) for node in nodes) == _JOBS, 900, 3)
    sleepers = [(node, node.pids("^sleep 3600")) for node in nodes]
    began = time.monotonic()
    for node, pids in sleepers:
        node.kill("KILL", pids)
    job.wait(times=_JOBS, timeout=900)
    seconds = time.monotonic() - began
    stored = storage.shell(f"for n in $(seq 0 {_JOBS - 1}); do cksum </data/$n || echo; done").splitlines()
    whole = sum(job.read(f"out.{number}").strip() == checksum for number, checksum in enumerate(stored))
    yield Figure(f"queue, {_JOBS} jobs that end together: complete", whole, at_least=_JOBS)
    yield Figure(f"queue, {_JOBS} jobs that end together: time", seconds, "s", at_most=60)


PARTS: dict[str, Callable[[Pool], Iterator[Figure]]] = {"plugin": plugin, "queue": queue, "rush": rush, **xrootd.PARTS}


def _ways(pool: Pool, name: str, port: int) -> Mapping[str, list[str]]:
    ways = {
        "scp": ["scp", "-qr", f"-P{port}", name, "storage:/data/"],
        "rsync": ["rsync", "-r", "-e", f"ssh -p{port} -c aes128-gcm@openssh.com", name, "storage:/data/"],
    }
    for way, user in (("plugin", "alice"), ("plugin, SFTP only", "dropbox")):
        request = f'[ Url = "scp://{user}@storage:{port}/data/{name}"; LocalFileName = "{name}" ]\n'
        pool.ap.write(f"/home/alice/{user}.in", request)
        ways[way] = [_PLUGIN, "-infile", f"{user}.in", "-outfile", "result", "-upload"]
    return ways


def _upload(pool: Pool, argv: list[str], name: str, rounds: int) -> tuple[float, float]:
    """The median time and the highest peak. The copy is compared with its original."""
    storage, measured = pool.rig["storage"], []
    checksums = f"find {name} -type f | sort | xargs cksum"
    for _ in range(rounds):
        with warm_memory(pool.ap):
            storage.shell("rm -rf /data/*")
        measured.append(_measure(pool, *argv))
        assert storage.shell(f"cd /data; {checksums}") == pool.ap.shell(checksums, user="alice")
    return statistics.median(seconds for seconds, _ in measured), max(peak for _, peak in measured)


def _measure(pool: Pool, *argv: str) -> tuple[float, float]:
    seconds, peak = pool.ap.run("python3", "-IS", "-c", _MEASURE, *argv, user="alice", timeout=900).split()
    return float(seconds), float(peak)


def _together(pool: Pool) -> Iterator[Figure]:
    """So many plugins are started at once, with 1 MiB each, against an sshd with its default limits."""
    script = f"""head -c 1M big >small
    for job in $(seq {_JOBS}); do echo '[ Url = "scp://storage/data/'$job'"; LocalFileName = "small" ]' >$job.in; done
    for job in $(seq {_JOBS}); do {_PLUGIN} -infile $job.in -outfile $job.out -upload & done
    wait"""
    storage = pool.rig["storage"]
    storage.shell("rm -rf /data/*")
    seconds, _ = _measure(pool, "bash", "-c", script)
    whole = storage.shell("cksum /data/*").count(pool.ap.shell("cksum <small", user="alice").strip() + " ")
    results = pool.ap.shell("cat [0-9]*.out", user="alice")
    yield Figure(f"{_JOBS} at once: complete", min(whole, results.count("TransferSuccess = true")), at_least=_JOBS)
    yield Figure(f"{_JOBS} at once: of those, after a retry", _JOBS - results.count("TransferTries = 1 "))
    yield Figure(f"{_JOBS} at once: time", seconds, "s")
