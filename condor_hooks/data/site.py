"""One site's transfer queue, with the sessions and threads that serve it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from condor_hooks.condor.daemon import start_thread
from condor_hooks.data.input_cache import InputCache
from condor_hooks.data.records import KeptFolder, PartialFiles, Tables
from condor_hooks.data.sessions import SessionPool
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.sweeper import Sweeper
from condor_hooks.data.transfer_queue import TransferQueue
from condor_hooks.data.worker import TransferWorker
from condor_hooks.ssh.link import Shell
from condor_hooks.ssh.login import Login


class SiteTransfers:
    def __init__(
        self,
        settings: TransferSettings,
        heartbeat_interval: float,
        root: str,
        shell: Shell,
        hpc_login: Login,
        storage_logins: Mapping[str, Login],
        tables: Tables,
        queue: TransferQueue,
        is_live: Callable[[str], bool],
    ) -> None:
        """`is_live` says whether an attempt is."""
        self._site, self._interval = hpc_login.access.site, heartbeat_interval
        hpc = SessionPool(f"{self._site}.transfer", hpc_login)
        endpoints = {host: SessionPool(f"{self._site}.{one.access.role}", one) for host, one in storage_logins.items()}
        self._pools = [hpc, *endpoints.values()]
        cache, partials = InputCache(settings, tables("kept", KeptFolder)), tables("partials", PartialFiles)
        self._worker = TransferWorker(settings, 3 * heartbeat_interval, root, queue, cache, partials, hpc, endpoints)
        self._sweeper = Sweeper(shell, root, queue, cache, partials, endpoints, is_live)

    def start(self, on_result: Callable[[str], None]) -> None:
        """`on_result` is given the owner of each transfer that has ended."""
        start_thread(f"the transfers of {self._site}", lambda: self._worker.run(on_result))
        start_thread(f"the sweeper of {self._site}", lambda: self._sweeper.run(self._interval))

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
