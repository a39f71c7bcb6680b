"""Things that go wrong at real sites, done to the rig. A fault that lasts is a context manager."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from condor_hooks.testbed.boot import CONNECTED_NODE, NODES
from condor_hooks.testbed.host import Host, wait_for
from condor_hooks.testbed.pool import RENDEZVOUS, Pool

MOUNT = "/mnt/hpc"
# The heartbeat timeout passes in seconds, and everything else in proportion.
BRISK = {"HEARTBEAT_INTERVAL": "1s", "HEARTBEAT_TIMEOUT": "10s", "LINK_TIMEOUT": "4s", "BATCH_POLL_INTERVAL": "1s"}
AGENT = r"^\S*python[0-9.]* -I \S*agent.pyz"
_SESSIONS = "^sshd-session: hpcuser(@notty)?$"
_ROOM = "8g"


class Faults:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._rig = pool, pool.rig

    def kill_agent(self, node: str) -> None:
        host = self._rig[node]
        oldest = host.attempt("pgrep", "--oldest", "-f", AGENT).stdout.split()
        host.kill("KILL", [int(pid) for pid in oldest])

    def kill_node(self, node: str) -> None:
        """All that the account runs there ends at once, with no chance to clean up."""
        for name in ("STOP", "KILL"):
            self._rig[node].kill(name, self.account_processes(self._rig[node]))

    @contextlib.contextmanager
    def frozen_node(self, node: str) -> Iterator[None]:
        """To the bridge, a death that Slurm does not notice. Afterwards the node goes on."""
        host = self._rig[node]
        # The first node also runs srun, which serves the others.
        pids = sorted({*self.account_processes(host)} - {*host.pids("^srun")})
        with self.stopped(host, pids):
            yield

    def cancel_allocation(self, node: str) -> None:
        self._pool.login.run("scancel", "--user=hpcuser", f"--nodelist={node}")

    @contextlib.contextmanager
    def suspended_allocation(self, node: str) -> Iterator[None]:
        login = self._pool.login
        batch_ids = self._running_on(node)
        for batch_id in batch_ids:
            login.attempt("scontrol", "suspend", batch_id)
        try:
            yield
        finally:
            for batch_id in batch_ids:
                login.attempt("scontrol", "resume", batch_id)

    def expire_allocation(self, node: str) -> None:
        """Slurm looks for allocations past their time limit every 30 s."""
        login = self._pool.login
        for batch_id in self._running_on(node):
            login.attempt("scontrol", "update", f"JobId={batch_id}", "EndTime=now+1")

    @contextlib.contextmanager
    def cut_link(self) -> Iterator[None]:
        self._rig.cut("bridge", "login")
        try:
            yield
        finally:
            self._rig.heal()

    @contextlib.contextmanager
    def frozen_link(self) -> Iterator[None]:
        """TCP still connects and acknowledges, but no sshd answers."""
        login = self._pool.login
        with self.stopped(login, login.pids("^sshd")):
            yield

    @contextlib.contextmanager
    def slow_link(self, bytes_per_second: int) -> Iterator[Callable[[], int]]:
        """Limit each direction between the bridge and the login host. Yields a count of the bytes since."""
        login = self._pool.login
        counters = [f"/sys/class/net/site/statistics/{way}_bytes" for way in ("rx", "tx")]

        def total() -> int:
            return sum(map(int, login.run("cat", *counters).split()))

        before = total()
        rule = f"limit rate over {bytes_per_second} bytes/second burst 1 mbytes drop"
        login.run("nft", f"add rule inet testbed cut iifname site {rule}")
        self._pool.bridge.run("nft", f"add rule inet testbed cut tcp sport 22 {rule}")
        try:
            yield lambda: total() - before
        finally:
            self._rig.heal(login.name, self._pool.bridge.name)

    def kill_sshd(self) -> None:
        self._pool.login.kill("KILL", self._pool.login.pids(_SESSIONS))

    def sshd_killed_every(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        return repeatedly(self.kill_sshd, seconds)

    def kill_daemon(self) -> None:
        """Kill the bridge daemon, and wait for condor_master to bring it back."""
        bridge = self._pool.bridge
        before = self._pool.bridge_log().count("Configuration read")
        bridge.kill("KILL", bridge.pids("condor_hooks daemon bridge"))
        wait_for("a new bridge daemon", lambda: self._pool.bridge_log().count("Configuration read") > before)

    def reboot_bridge(self) -> None:
        """Every HTCondor process and every hook ends at once. What is on disk stays."""
        bridge = self._pool.bridge
        pattern = (
            "^condor_|^/usr/.*/condor_|condor_hooks (monitor )?daemon|condor-hooks/slots|condor-hooks/bridge/links"
        )

        # A starter that was born meanwhile and outlived the procd would hold its job, as none can at a reboot.
        stopped: set[int] = set()
        while running := {*bridge.pids(pattern)} - stopped:
            bridge.kill("STOP", [*running])
            stopped |= running

        def all_gone() -> bool:
            pids = bridge.pids(pattern)
            bridge.kill("KILL", pids)
            return not pids

        wait_for("the bridge's processes to end", all_gone)
        bridge.shell("rm -rf /run/lock/condor/* /run/condor/*; condor_master")
        wait_for("condor_master", lambda: bridge.pids("condor_hooks daemon bridge"))

    def full_shared_filesystem(self) -> contextlib.AbstractContextManager[None]:
        return self._full(self._pool.login, "/gpfs")

    def full_scratch(self, node: str) -> contextlib.AbstractContextManager[None]:
        return self._full(self._rig[node], "/scratch")

    @contextlib.contextmanager
    def damaged_files(self, pattern: str, late: bool = False, most: int = 3) -> Iterator[list[str]]:
        """Truncate rendezvous files as they appear, or hide them until the end. Yields the names of those hit."""
        root = self._pool.login.path(RENDEZVOUS)
        hit: list[str] = []
        hidden = {}

        def strike() -> None:
            with contextlib.suppress(OSError):
                for path in root.glob(pattern):
                    if len(hit) == most or path.name in hit or not path.stat().st_size:
                        continue
                    if late:
                        hidden[path.rename(self._pool.login.path("/gpfs") / f"late.{path.name}")] = path
                    else:
                        os.truncate(path, path.stat().st_size // 2)
                    hit.append(path.name)

        try:
            with repeatedly(strike, 0.002):
                yield hit
        finally:
            for away, path in hidden.items():
                try:
                    away.rename(path)
                except OSError:  # its allocation has ended
                    away.unlink()

    def skewed_python(self, hours: int) -> str:
        """A command for the site's PYTHON knob, under which the agent's clock is wrong."""
        command = f"/usr/local/bin/python-skewed{hours:+}"
        script = (
            "#!/bin/sh\nexport LD_PRELOAD=$(echo /usr/lib/*/faketime/libfaketime.so.1)\n"
            f"export FAKETIME={hours:+}h FAKETIME_DONT_FAKE_MONOTONIC=1 FAKETIME_DISABLE_SHM=1\n"
            'exec /usr/bin/python3 "$@"\n'
        )
        for node in NODES:
            self._rig[node].write(command, script, 0o755)
        return command

    @contextlib.contextmanager
    def mounted(self) -> Iterator[str]:
        """Not a fault: the site's directory, mounted on the bridge with sshfs as docs/bridge.md says."""
        self.mount()
        try:
            yield MOUNT
        finally:
            self.unmount()

    def mount(self) -> None:
        options = (
            "IdentityFile=/etc/condor/hpc/key,UserKnownHostsFile=/etc/condor/hpc/known_hosts,"
            "dir_cache=no,attr_timeout=0,entry_timeout=0,negative_timeout=0,"
            "reconnect,ConnectTimeout=3,ServerAliveInterval=1,ServerAliveCountMax=3"
        )
        self._pool.bridge.run("install", "-d", "-o", "condor", "-m", "700", MOUNT)
        script = 'sshfs -o "$1" "hpcuser@login:$2" "$3" &>/dev/null'
        self._pool.bridge.shell(script, options, RENDEZVOUS, MOUNT, user="condor")

    def unmount(self) -> None:
        self._pool.bridge.attempt("umount", "--lazy", MOUNT)
        self._pool.bridge.kill("KILL", self._pool.bridge.pids("^sshfs"))

    def leftovers(self) -> list[str]:
        """Files and processes that remain, on either side, of a site that holds no allocation."""
        pool = self._pool
        # The staging area keeps inputs and failed output for their own times, and software is the site's.
        lasting = "! -name reports ! -name batches ! -name probe.* ! -path */stage* ! -path */software*"
        found = pool.login.find(RENDEZVOUS, "-mindepth", "2", *lasting.split())
        found += pool.bridge.find("/var/lib/condor-hooks/slots", "-mindepth", "1")
        found += pool.bridge.attempt("pgrep", "-af", "condor_start|condor-hooks/slots").stdout
        for node in (*NODES, CONNECTED_NODE):
            found += self._rig[node].find("/scratch", "-mindepth", "1")
            found += self._rig[node].attempt("pgrep", "-a", "-u", "hpcuser").stdout
        return found.splitlines()

    def _running_on(self, node: str) -> list[str]:
        return self._pool.login.run("squeue", "-h", "-o", "%i", "-t", "R", f"--nodelist={node}").split()

    @staticmethod
    def account_processes(host: Host) -> list[int]:
        return [int(pid) for pid in host.attempt("pgrep", "-u", "hpcuser").stdout.split()]

    @contextlib.contextmanager
    def stopped(self, host: Host, pids: list[int]) -> Iterator[None]:
        host.kill("STOP", pids)
        try:
            yield
        finally:
            host.kill("CONT", pids)

    @contextlib.contextmanager
    def _full(self, host: Host, mount: str) -> Iterator[None]:
        ballast = host.path(f"{mount}/ballast")

        def fill() -> None:
            with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
                while file.write(bytes(1 << 20)):
                    pass

        status = os.statvfs(host.path(mount))
        used = (status.f_blocks - status.f_bfree) * status.f_frsize
        host.run("mount", "-o", f"remount,size={used + (64 << 20)}", mount)
        try:
            fill()
            with repeatedly(fill, 0.005):  # what is freed is taken at once, as by other users
                yield
        finally:
            ballast.unlink()
            host.run("mount", "-o", f"remount,size={_ROOM}", mount)


@contextlib.contextmanager
def repeatedly(action: Callable[[], None], seconds: float) -> Iterator[None]:
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
