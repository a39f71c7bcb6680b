"""The agent's main loop on a split node. It keeps one JobRunner process for each attempt in its orders."""

import contextlib
import os
import selectors
import time
from typing import Dict, List, Optional, Set, Tuple

from condor_hooks.agent import processes, self_test
from condor_hooks.agent.context import NodeContext, install_program
from condor_hooks.agent.description import scratch_problem
from condor_hooks.agent.gpus.meter import UsageMeter
from condor_hooks.agent.gpus.probe import HEARTBEATS_PER_SURVEY, GpuMonitor
from condor_hooks.agent.isolation.account import ssh_keys
from condor_hooks.agent.jobs import trial
from condor_hooks.agent.jobs.agent_link import Instruction
from condor_hooks.agent.jobs.runner import JobRunner, Share, is_urgent
from condor_hooks.agent.limits import cores
from condor_hooks.agent.limits.scratch import ScratchWatcher
from condor_hooks.agent.pipe import Pipe, start_child
from condor_hooks.agent.rendezvous import SLOWEST_POLL, RendezvousClient
from condor_hooks.agent.services.node_services import NodeServices
from condor_hooks.agent.streams import sessions
from condor_hooks.agent.workload import Workload
from condor_hooks.common.files import remove_tree
from condor_hooks.common.text import native
from condor_hooks.protocol import capabilities, layout
from condor_hooks.protocol.messages import RETRY, Order, Orders, Outcome, Progress, SelfTest, Tunnels

_SAMPLE_INTERVAL = 2.0
_QUICK_TEST = 1.0  # The first report waits this long for the self-test, so that most slots are ready from their start.


class _Attempt:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.progress = Progress()
        self.pid = 0
        self.pipe: Optional[Pipe[Progress]] = None

    def record(self, progress: Progress) -> None:
        """The agent and the runner each measure a part of the usage."""
        self.progress = progress._replace(usage=processes.peak_usage(self.progress.usage, progress.usage))

    def instruct(self, sample: Optional[List[int]] = None) -> None:
        if self.pipe is not None:
            with contextlib.suppress(OSError):  # The runner is busy or gone. The next sample tells it again.
                self.pipe.send(Instruction(self.order, sample))


class SplitWorkload(Workload):
    CAPABILITIES = (
        capabilities.CACHE,
        capabilities.CONFINEMENT,
        capabilities.CREDENTIALS,
        capabilities.GRID_STORAGE,
        capabilities.LIFE_CYCLE,
        capabilities.SELF_TEST,
        capabilities.SERVICES,
        capabilities.STREAMS,
        capabilities.SUSPENSION,
        capabilities.TUNNEL_PASSWORDS,
        capabilities.URL_TRANSFERS,
    )

    def __init__(self, context: NodeContext, rendezvous: RendezvousClient) -> None:
        self._context, self._rendezvous = context, rendezvous
        self._chirp_program = install_program("jobs/condor_chirp.sh", context.bin, "condor_chirp")
        install_program("jobs/condor-hooks-stage.sh", context.bin, "condor-hooks-stage")
        sessions.install(context.bin)
        self._attempts: Dict[str, _Attempt] = {}
        self._runner_pids: List[int] = []
        self._services = NodeServices(context)
        self._gpus: Optional[GpuMonitor] = None
        self._gpu_meter: Optional[UsageMeter] = None
        if context.settings.gpus is not None:
            interval = HEARTBEATS_PER_SURVEY * context.settings.heartbeat_interval
            self._gpus = GpuMonitor(context.settings.gpus, interval, os.path.join(context.scratch, "driver.lock"))
            self._gpu_meter = UsageMeter([device.id for device in self._gpus.survey.devices])
        self._cores, self._scratch = cores.CoreAssignment(os.sched_getaffinity(0)), ScratchWatcher(context.scratch)
        self._logins: Set[Tuple[str, ...]] = set()  # Those of the tunnels whose keys are hidden.
        self._selector = selectors.PollSelector()
        self._selector.register(self._scratch.pipe.fileno(), selectors.EVENT_READ)
        self._tester = self_test.SelfTester(self._run_trial, context.settings.heartbeat_interval)
        self._order_test(self_test.shipped(context.shared(context.node.allocation)))
        self._tester.wait(_QUICK_TEST)
        self._active = time.monotonic()
        self._next_sample = self._next_poll = 0.0

    def step(self) -> None:
        rendezvous, now, lease = self._rendezvous, time.monotonic(), self._context.settings.lease
        if now >= self._next_poll:
            orders = rendezvous.fetch_orders()
            if orders is not None:
                self._active = now
                self._apply_orders(orders)
            self._next_poll = now + layout.poll_delay(now - self._active, SLOWEST_POLL)
        if self._services.poll() or (self._gpus is not None and self._gpus.survey != self._gpus.poll()):
            rendezvous.next_report = 0.0
        if self._tester.poll():
            self._report_at_once()
        if now >= self._next_sample:
            self._next_sample = now + _SAMPLE_INTERVAL
            self._sample_usage()
        if now >= rendezvous.next_report:
            self._report()
            if rendezvous.silence > lease:
                rendezvous.leaving = rendezvous.unreadable or "nothing was heard from the bridge for %g s" % lease
        for key, _ in self._selector.select(min(self._next_poll, rendezvous.next_report) - time.monotonic()):
            if key.data is None:
                self._pass_on_shortage()
            else:
                self._read_progress(key.data)
        self._reap()

    def stop(self) -> None:
        self._tester.stop()
        self._services.stop()
        self._scratch.pipe.close()
        for attempt in self._attempts.values():
            self._close_runner(attempt)
        self._report()
        deadline = time.monotonic() + 20
        while self._runner_pids and time.monotonic() < deadline:
            time.sleep(0.02)
            self._reap()
        processes.kill_descendants()

    def _apply_orders(self, orders: Orders) -> None:
        self._services.apply_orders(orders.services)
        if orders.services is not None and orders.services.tunnels is not None:
            self._hide_keys(orders.services.tunnels)
        self._order_test(orders.self_test)
        for name in set(self._attempts) - set(orders.attempts):
            self._close_runner(self._attempts.pop(name))
            self._cores.give_back(name)
        for name, order in orders.attempts.items():
            known = self._attempts.get(name)
            if known is None and layout.ATTEMPT.match(name):
                self._start_runner(name, order)
            elif known is not None and known.order != order:
                known.order = order
                known.instruct()

    def _order_test(self, test: Optional[SelfTest]) -> None:
        """No job that asks for one of the site's images matches a node without a container runtime."""
        if test is not None:
            self._tester.order(test if self._rendezvous.description.containers else test._replace(images=None))

    def _run_trial(self, test: SelfTest) -> None:
        gpus = [device.id for device in self._gpus.survey.devices if not device.problem] if self._gpus else []
        share = Share(os.sched_getaffinity(0), 1, self._scratch, None)
        trial.run(self._context, self._rendezvous.description, share, gpus, test)

    def _hide_keys(self, tunnels: Tunnels) -> None:
        for host in {end.host or "localhost" for end in tunnels.hops.values()} or {"localhost"}:
            login = (host, *map(native, tunnels.ssh_options))
            if login not in self._logins:
                self._logins.add(login)
                self._context.private.extend(ssh_keys(login[1:], host))

    def _pass_on_shortage(self) -> None:
        try:
            self._scratch.pipe.receive()
        except EOFError:
            self._selector.unregister(self._scratch.pipe.fileno())
            self._rendezvous.leaving = self._rendezvous.leaving or "the watcher of the scratch space was killed"
        for attempt in self._attempts.values():
            attempt.instruct()

    def _start_runner(self, name: str, order: Order) -> None:
        attempt, all_cpus = _Attempt(order), self._rendezvous.description.cpus
        self._attempts[name], cpus = attempt, order.cpus or all_cpus
        share = Share(self._cores.take(name, cpus), min(cpus / all_cpus, 1), self._scratch, self._gpu_meter)
        try:
            attempt.pid, attempt.pipe = start_child(
                lambda agent: JobRunner(self._context, name, order, agent, share).run(), Progress
            )
        except OSError as error:
            self._conclude(attempt, Outcome(RETRY, reason="Cannot start a process: %s" % error))
            return
        self._selector.register(attempt.pipe.fileno(), selectors.EVENT_READ, name)
        self._runner_pids.append(attempt.pid)

    def _read_progress(self, name: str) -> None:
        attempt = self._attempts[name]
        assert attempt.pipe is not None
        try:
            for progress in attempt.pipe.receive():
                has_checkpoint = progress.checkpoints and progress.checkpoints != attempt.progress.checkpoints
                if is_urgent(progress, attempt.progress) or has_checkpoint:
                    self._report_at_once()
                steps = {step: self._rendezvous.age(when) for step, when in (progress.steps or {}).items()}
                attempt.record(progress._replace(steps=steps or None))
                if progress.outcome is not None:
                    self._conclude(attempt, progress.outcome)
                    self._cores.give_back(name)
        except EOFError:
            self._close_runner(attempt)
            if attempt.progress.outcome is None:
                self._conclude(attempt, Outcome(RETRY, reason="The process that watched the job was killed"))
                self._kill_orphans(attempt.pid)
                remove_tree(os.path.join(self._context.scratch, name))

    def _conclude(self, attempt: _Attempt, outcome: Outcome) -> None:
        attempt.progress = attempt.progress._replace(outcome=outcome)
        if outcome.service:
            self._services.recheck()
        self._report_at_once()

    def _report_at_once(self) -> None:
        self._active = time.monotonic()
        self._rendezvous.next_report = self._next_poll = 0.0

    def _close_runner(self, attempt: _Attempt) -> None:
        """A runner whose pipe closes kills its job and cleans up."""
        if attempt.pipe is not None:
            self._selector.unregister(attempt.pipe.fileno())
            attempt.pipe.close()
            attempt.pipe = None

    def _kill_orphans(self, dead_runner: int) -> None:
        table = processes.ProcessTable()
        helpers = self._services.pid, self._scratch.pid, self._gpu_meter.pid if self._gpu_meter else 0
        children = [*self._runner_pids, *helpers, self._tester.pid]
        living = [pid for pid in children if pid not in (dead_runner, 0)]
        watched = {*living, *(process.pid for pid in living for process in table.descendants(pid))}
        processes.kill(process for process in table.descendants(os.getpid()) if process.pid not in watched)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            for pid, _ in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid in self._runner_pids:
                    self._runner_pids.remove(pid)

    def _sample_usage(self) -> None:
        """One pass over /proc serves all jobs."""
        running = {name: attempt for name, attempt in self._attempts.items() if attempt.progress.outcome is None}
        if not running:
            return
        table = processes.ProcessTable()
        for name, attempt in (pair for pair in running.items() if pair[1].pid in table.by_pid):
            usage = table.usage(attempt.pid)._replace(gpus=attempt.progress.usage.gpus)
            attempt.record(attempt.progress._replace(usage=usage))
            job = table.job(attempt.pid)
            cores.keep_on(self._cores.by_job[name], job)
            attempt.instruct([process.pid for process in job])

    def _report(self) -> None:
        report = self._rendezvous.new_report(scratch_problem(self._context.scratch, self._chirp_program))
        attempts = {name: attempt.progress for name, attempt in self._attempts.items()}
        survey = self._gpus.survey if self._gpus else None
        report = report._replace(self_test=self._tester.result)
        self._rendezvous.send(report._replace(attempts=attempts, services=self._services.problems, gpus=survey))
