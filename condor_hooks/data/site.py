"""One site's transfer queue, with the sessions and threads that serve it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from condor_hooks.common.daemon import start_thread
from condor_hooks.data.grid.sessions import GridSessions
from condor_hooks.data.input_cache import InputCache
from condor_hooks.data.kept_output import KeptOutput, Run
from condor_hooks.data.owners import OwnerRecords
from condor_hooks.data.records import KeptFolder, PartialFiles, Tables
from condor_hooks.data.sessions import EndpointPool
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.storage.base import endpoint_for
from condor_hooks.data.sweeper import Sweeper
from condor_hooks.data.transfer_queue import NUMBER, TransferQueue
from condor_hooks.data.turns import TransferContext
from condor_hooks.data.worker import TransferWorker
from condor_hooks.protocol.messages import TransferResult
from condor_hooks.ssh.link import Shell
from condor_hooks.ssh.login import Login

_SESSIONS_PER_LINK = 5  # one ssh process encrypts for all of them, and sshd allows ten


class Jobs(NamedTuple):
    """What the worker and the sweeper need to know of attempts and their jobs."""

    is_live: Callable[[str], bool]  # whether the attempt of that name, or its result, still exists
    run_of: Callable[[str], Run]  # of an attempt, which may have ended
    held: Callable[[str], Collection[str]]  # the GlobalJobIds of a schedd's held jobs
    inputs_in_use: Callable[[], Collection[str]]
    review_results: Callable[[], None]  # It forgets those whose jobs have left the queue.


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
        owners: OwnerRecords,
        jobs: Jobs,
        quota: Callable[[], int],
    ) -> None:
        self._site, self._interval = hpc_login.access.site, heartbeat_interval
        per_host = settings.max_stage_in + settings.max_stage_out + 1  # the sweeper needs a session too

        def pool(role: str, login: Login, size: int) -> EndpointPool:
            # Whether STORAGE says scp:// or sftp://, the queue uses the faster way if the server has it.
            return EndpointPool(endpoint_for("scp", f"{self._site}.{role}", login, _SESSIONS_PER_LINK), size)

        self._context = TransferContext(
            root,
            shell,
            queue,
            InputCache(settings, tables("kept", KeptFolder)),
            tables("partials", PartialFiles),
            pool("transfer", hpc_login, per_host * len(settings.endpoints)),
            {host: pool(login.access.role, login, per_host) for host, login in storage_logins.items()},
            GridSessions(settings),
            owners,
            jobs.inputs_in_use,
            quota,
        )
        # On a link that a person has opened, the rendezvous directory leaves one of sshd's ten sessions.
        self._worker = TransferWorker(self._context, settings, 3 * heartbeat_interval, lambda: hpc_login.is_shared)
        kept_output = KeptOutput(self._context.cache, jobs.run_of, jobs.held, time.time())
        self._sweeper = Sweeper(self._context, jobs.is_live, kept_output, jobs.review_results)

    @property
    def cached_bytes(self) -> int:
        return self._context.cache.size

    def start(self, on_result: Callable[[str], None]) -> None:
        """`on_result` is given the requester of each transfer that has ended."""
        start_thread(f"the transfers of {self._site}", lambda: self._worker.run(on_result))
        start_thread(f"the sweeper of {self._site}", lambda: self._sweeper.run(self._interval))

    def keep_refused(self, attempt: str, results: Mapping[str, TransferResult]) -> dict[str, TransferResult]:
        """Keep also the output that the queue has not admitted, as when STORAGE has changed while the job ran."""
        return {
            number: self._worker.keep_output(f"{attempt}.{number}", result)
            if result.error and not (result.source or result.rerun) and NUMBER.fullmatch(number)
            else result
            for number, result in results.items()
        }

    def close(self) -> None:
        self._context.grid.disconnect_if_idle(0)
        for pool in self._context.pools:
            pool.endpoint.close()
