"""The agent's main loop in a Lumberjack allocation. Each node is a connected one, of the pool on the first node."""

import contextlib
import os
import signal
import subprocess
import time
from typing import Optional

from condor_hooks.agent.connected import launching
from condor_hooks.agent.connected.workload import ConnectedWorkload
from condor_hooks.agent.context import NodeContext, bundled
from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.lumberjack.run_folder import PoolSetup, Pulse, RunFolder
from condor_hooks.agent.rendezvous import RendezvousClient
from condor_hooks.common import codec
from condor_hooks.common.files import read_end, remove_tree, write_atomically
from condor_hooks.common.text import bytes_of
from condor_hooks.protocol import batch

_LONGEST_SILENCE = 300  # Of the pool.
_LOOK = 1.0
_STOP_TIME = 40  # For the last results. The agent leaves a minute before the time limit.


class LumberjackWorkload(ConnectedWorkload):
    def __init__(self, context: NodeContext, rendezvous: RendezvousClient) -> None:
        settings = context.settings.startd
        assert settings is not None
        self._run = RunFolder(os.path.join(context.shared(batch.folder(context.node.allocation)), _run_name()))
        self._pool = self._start_pool(context) if self._run.claim() else None
        self._pool_folder = os.path.join(context.scratch, "pool")
        self._heard, self._next_look = time.monotonic(), 0.0
        self._pulse = self._await_pool(rendezvous)
        settings = settings._replace(
            configuration="%sCOLLECTOR_HOST = %s\n" % (settings.configuration, self._pulse.collector)
        )
        context = context._replace(settings=context.settings._replace(startd=settings))
        super().__init__(context, rendezvous, self._run.token)

    def step(self) -> None:
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look, pulse = now + _LOOK, self._run.read()
            if pulse is not None and pulse != self._pulse:
                self._pulse, self._heard = pulse, now
            self._rendezvous.leaving = self._rendezvous.leaving or self._ending()
        if self._pulse.is_busy:  # No node leaves while another has a job, since the first has that job's shadow.
            self._last_busy = now
        super().step()

    def stop(self) -> None:
        self._stop_pool()
        super().stop()

    def _start_pool(self, context: NodeContext) -> "subprocess.Popen[bytes]":
        settings, folder = context.settings.startd, os.path.join(context.scratch, "pool")
        assert settings is not None
        remove_tree(os.path.join(self._run.batch, batch.ENDED))  # A folder that is carried over may be run again.
        os.mkdir(folder, 0o700)
        head = os.fsencode("CONDOR_HOOKS_NODE_DIR = %s\n" % folder)
        parts = [head, bytes_of(settings.configuration), bundled("lumberjack/pool.conf")]
        write_atomically(folder + "/condor_config", parts)
        setup = PoolSetup(self._run.path, context.settings.heartbeat_interval, settings.idle_timeout)
        codec.write(folder + "/setup", setup)
        launching.install(context)
        return launching.start(context, settings, "lumberjack.pool", [self._run.batch])

    def _await_pool(self, rendezvous: RendezvousClient) -> Pulse:
        while True:
            pulse = self._run.read()
            problem = rendezvous.leaving or (pulse.ending if pulse else self._pool_problem())
            if problem:
                self._stop_pool()
                raise NodeError(problem)
            if pulse is not None:
                return pulse
            time.sleep(0.2)

    def _ending(self) -> str:
        return self._pulse.ending or self._pool_problem()

    def _pool_problem(self) -> str:
        if self._pool is not None and self._pool.poll() is not None:
            last: Optional[Pulse] = self._run.read()
            return (last.ending if last else "") or "the private pool has failed: see the allocation's log"
        if time.monotonic() - self._heard > _LONGEST_SILENCE:
            return "the private pool has been silent for %d s" % _LONGEST_SILENCE
        return ""

    def _stop_pool(self) -> None:
        if self._pool is not None and self._pool.poll() is None:
            pid = read_end(self._pool_folder + "/pid")  # Our own child may be a container runtime.
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                os.kill(int(pid) if pid.isdigit() else self._pool.pid, signal.SIGTERM)
                self._pool.wait(_STOP_TIME)


def _run_name() -> str:
    """The same on all nodes of an allocation, and another if the batch is run again."""
    batch_id = launching.batch_id() or str(os.getpid())
    return "run.%s.%s" % (batch_id.replace("/", "_"), os.environ.get("SLURM_RESTART_COUNT", "0"))
