"""A rig's life: its namespaces, and the links between its hosts."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.testbed import boot
from condor_hooks.testbed.host import Host, wait_for
from condor_hooks.testbed.root import cache, ensure_root

DEFAULT_SERIES = 23
FORMAT = 1


class Rig:
    """Rigs with different names are independent and can run side by side."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or os.environ.get("CONDOR_HOOKS_TESTBED", "default")
        if not re.fullmatch(r"\w[\w-]*", self.name):
            raise Error(f"the testbed's name is {self.name!r}: expected letters, digits, - and _")
        if os.geteuid() != 0:
            raise Error("the testbed makes namespaces and needs root: run it with sudo")
        self._state = cache() / "rigs" / self.name

    def __getitem__(self, name: str) -> Host:
        if name not in boot.ADDRESSES:
            raise Error(f"the testbed has no host {name!r}: choose from {', '.join(boot.ADDRESSES)}")
        if self._holder() is None:
            raise Error("the testbed is down: run `condor-hooks testbed up`")
        return Host(name, int((self._state / f"{name}.pid").read_text()))

    @property
    def series(self) -> int | None:
        """The HTCondor series of the pool, or None unless the rig is up and ready."""
        ready = self._state / "ready.json"
        if self._holder() is None or not ready.exists():
            return None
        return int(json.loads(ready.read_text())["series"])

    def up(self, series: int | None = None, progress: Callable[[str], None] = lambda step: None) -> None:
        if self.series is not None:
            if series not in (None, self.series):
                raise Error(f"the testbed runs HTCondor {self.series}: run `condor-hooks testbed down` first")
            return
        for tool in ("unshare", "nsenter", "pivot_root"):
            if not shutil.which(tool, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"):
                raise Error(f"the testbed needs {tool}: install util-linux and util-linux-extra")
        series = series or DEFAULT_SERIES
        root = ensure_root(series, progress)
        self.down()
        try:
            progress("Creating hosts: " + ", ".join(boot.ADDRESSES))
            self._create_hosts(root)
            boot.boot({name: self[name] for name in boot.ADDRESSES}, series, progress)
            (self._state / "ready.json").write_text(json.dumps({"format": FORMAT, "series": series}))
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        holder = self._holder()
        if holder is not None:
            # The kernel ends every process, mount and interface of the rig with its process 1.
            os.kill(holder, signal.SIGKILL)
            wait_for("the rig to end", lambda: not _alive(holder), every=0.05)
        shutil.rmtree(self._state, ignore_errors=True)

    @contextlib.contextmanager
    def running(self, series: int | None = None, progress: Callable[[str], None] = lambda step: None) -> Iterator[Rig]:
        self.up(series, progress)
        try:
            yield self
        finally:
            self.down()

    def cut(self, first: str, second: str) -> None:
        """Silently drop all traffic between two hosts."""
        for host, peer in ((self[first], self[second]), (self[second], self[first])):
            for address in boot.ADDRESSES[peer.name].values():
                host.run("nft", f"add rule inet testbed cut ip saddr {address} drop")

    def heal(self, *hosts: str) -> None:
        """Remove the faults in the network of these hosts, or of all."""
        for name in hosts or boot.ADDRESSES:
            self[name].run("nft", "flush chain inet testbed cut")

    def _holder(self) -> int | None:
        """The rig's process 1. Its command line tells it from a later process with the same number."""
        try:
            pid = int((self._state / "rig.pid").read_text())
            arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        except (OSError, ValueError):
            return None
        return pid if os.fsencode(self._state) in arguments else None

    def _create_hosts(self, root: Path) -> None:
        (self._state / "mnt").mkdir(parents=True)
        apps().mkdir(exist_ok=True)
        hosts = [
            f"{name}:" + ",".join(f"{network}={address}" for network, address in links.items())
            for name, links in boot.ADDRESSES.items()
        ]
        script = ["bash", str(boot.FILES / "namespaces.sh"), str(root), str(self._state), str(apps())]
        log = self._state / "log"
        with log.open("w") as output:
            holder = subprocess.Popen(
                ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", *script, *hosts],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env={"PATH": os.environ.get("PATH", os.defpath)},
                start_new_session=True,
            )
        last = self._state / f"{list(boot.ADDRESSES)[-1]}.pid"
        try:
            wait_for("the hosts", lambda: holder.poll() or (last.exists() and last.read_text()), every=0.05)
        except BaseException:
            holder.kill()
            raise
        if holder.returncode:
            raise Error(f"cannot create the testbed's namespaces: {log.read_text().strip()}")


def apps() -> Path:
    """A folder of the cache that the supercomputer's hosts and `kube` see, read-only, under the same path."""
    return cache() / "apps"


def _alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
