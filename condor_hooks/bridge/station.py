"""All that the bridge daemon holds for one HPC site."""

from __future__ import annotations

import contextlib
import hashlib
import queue
import threading
from collections.abc import Callable, Iterator, Mapping

from condor_hooks import Error
from condor_hooks.batch.slurm import Slurm
from condor_hooks.bridge import bundle
from condor_hooks.bridge.directory import Directory, MountedDirectory
from condor_hooks.bridge.exchange import Exchange
from condor_hooks.bridge.records import Terms
from condor_hooks.bridge.roster import Roster
from condor_hooks.bridge.settings import Bridge, Site
from condor_hooks.condor.daemon import start_thread
from condor_hooks.provision.decide import Nodes
from condor_hooks.provision.loop import Provisioner, Shape
from condor_hooks.rendezvous import codec, layout
from condor_hooks.ssh.link import Link, Login
from condor_hooks.ssh.sftp import SftpDirectory

SMALL = 1 << 20  # archives up to this size never wait behind large ones
_SESSIONS = 4  # for each of the two sizes


class _Lane:
    """A few sessions that transfers take turns at."""

    def __init__(self, connect: Callable[[], Directory]) -> None:
        self.sessions = [connect() for _ in range(_SESSIONS)]
        self._free: queue.LifoQueue[Directory] = queue.LifoQueue()
        self._turn = threading.Lock()  # keeps a transfer from taking back its session ahead of those that wait
        for session in self.sessions:
            self._free.put(session)

    @contextlib.contextmanager
    def turn(self) -> Iterator[Directory]:
        with self._turn:
            session = self._free.get()
        try:
            yield session
        finally:
            self._free.put(session)


class Station:
    """A site's links, and the threads that use them."""

    def __init__(self, bridge: Bridge, site: Site, roster: Roster) -> None:
        self.site, self.roster = site, roster
        self.terms = Terms(site.policy, list(bridge.thread_variables), 3 * site.heartbeat_interval, site.lease)
        login = Login(site.login_hosts, _ssh_options(site), site.link_timeout)
        # A login host kills a busy link for its CPU time, and that must not take the heartbeats along.
        links = bridge.daemon_dir / "links"
        self._control = Link(f"{site.id}.control", login, links)
        self._bulk = Link(f"{site.id}.bulk", login, links, ["Ciphers=^aes128-gcm@openssh.com"])
        root = bridge.rendezvous(site, site.directory)

        def connect(link: Link) -> Directory:
            if site.mounted_directory:
                return MountedDirectory(site.mounted_directory, bridge.rendezvous(site, site.mounted_directory))
            return SftpDirectory(link, root)

        self._small, self._large = _Lane(lambda: connect(self._control)), _Lane(lambda: connect(self._bulk))
        self._listener = connect(self._control)
        self.exchange = Exchange(site, roster, self._listener)
        shape = Shape(
            site=site.id,
            prefix=f"condor-{hashlib.sha256(root.encode()).hexdigest()[:8]}-",
            directory=root,
            wanted=site.allocations,
            nodes=site.nodes,
            lifetime=site.lifetime,
            options=site.submit_options,
            python=site.python,
            poll_interval=site.batch_poll_interval,
            start_timeout=site.heartbeat_timeout,
        )
        self._provisioner = Provisioner(shape, Slurm(), self._control, roster.allocations, self)

    @property
    def operations(self) -> int:
        return sum(one.operations for one in (self._listener, *self._small.sessions, *self._large.sessions))

    def start(self) -> None:
        start_thread(f"the exchange with {self.site.id}", self.exchange.run)
        start_thread(f"the provisioner of {self.site.id}", self._provisioner.run)

    def close(self) -> None:
        self._control.close()
        self._bulk.close()

    def turn(self, size: int) -> contextlib.AbstractContextManager[Directory]:
        """A session for moving a part of an archive of this size."""
        return (self._small if size <= SMALL else self._large).turn()

    # The provisioner's tenant.

    def can_hear(self) -> bool:
        return self.exchange.can_hear

    def nodes(self) -> Mapping[str, Nodes]:
        return self.roster.nodes()

    def furnish(self, allocation: str, batch_script: bytes) -> None:
        files = {
            layout.AGENT: bundle.agent(),
            layout.BATCH_SCRIPT: batch_script,
            layout.SETTINGS: codec.seal(self.site.agent_settings),
        }
        with self._small.turn() as directory:
            for name, error in directory.write({f"{allocation}/{name}": files[name] for name in files}).items():
                raise Error(f"cannot write {name} to the shared filesystem: {error}")

    def drain(self, allocations: frozenset[str]) -> None:
        self.roster.drain(allocations)

    def evict(self, allocation: str, reason: str) -> None:
        self.roster.evict(allocation, reason)

    def release(self, allocation: str) -> bool:
        return self.roster.release(allocation)


def _ssh_options(site: Site) -> list[str]:
    options = list(site.ssh_options)
    if site.ssh_key:
        options += ["-i", site.ssh_key, "-oIdentitiesOnly=yes"]
    if site.ssh_known_hosts:
        options.append(f'-oUserKnownHostsFile="{site.ssh_known_hosts}"')
    return options
