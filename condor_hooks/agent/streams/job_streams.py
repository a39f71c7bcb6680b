"""A running job's streams, kept in step with its orders. A job that has none has no thread and no polling."""

import time
from typing import Dict, List, Optional, Set

from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.streams.access_point import AccessPoint
from condor_hooks.agent.streams.carrier import Carrier
from condor_hooks.agent.streams.sessions import Sessions
from condor_hooks.agent.streams.streamed_output import StreamedOutput
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import Job, Order
from condor_hooks.protocol.stream import CHIRP, SFTP, SHELL, Stream

_LAST_OUTPUT_TIME = 5.0


class JobStreams:
    def __init__(self, context: NodeContext, job: Job, sandbox: Sandbox, access_point: AccessPoint) -> None:
        self._context, self._access_point = context, access_point
        self.sessions: Optional[Sessions] = None  # Until the job's own program has started, a session waits.
        self._output = StreamedOutput(job, sandbox, access_point)
        # A starter would take the signal for an eviction. The program also ends by itself after a while.
        self._has_placeholder = bool(job.hint_interactive) and not job.policy.starter
        self._open: Dict[str, Stream] = {}
        self._in_sessions: Set[str] = set()
        self._stopped_at: Optional[float] = None

    @property
    def wanted(self) -> Optional[List[str]]:
        return [CHIRP] if self._access_point.is_wanted else None

    def follow(self, order: Order, job_runs: bool) -> None:
        """The bridge takes a stream out of the orders once its own end has read all that it wants."""
        ordered = order.streams or {}
        self._close(self._open.keys() - ordered.keys())
        self._access_point.close_if_idle()
        for name in filter(layout.ATTEMPT.match, ordered.keys() - self._open.keys()):
            sessions, is_session = self.sessions, ordered[name] in (SHELL, SFTP)
            if is_session and sessions is None:
                continue
            stream = self._open[name] = Carrier(self._context, name).stream
            if is_session and sessions is not None:
                self._in_sessions.add(name)
                sessions.start(ordered[name], stream)
                if self._has_placeholder and job_runs:
                    sessions.end_placeholder()
                self._has_placeholder = False
            elif ordered[name] == CHIRP:
                self._access_point.attach(stream)
            else:
                stream.finish()
        if job_runs:
            self._output.send_news()

    def delays_end(self, order: Order) -> bool:
        """Once the job has ended, its sessions go on. One that was stopped returns only the output that it streams."""
        if not order.stop:
            return bool(self._in_sessions) or self._access_point.is_uploading
        self._stopped_at = self._stopped_at or time.monotonic()
        return time.monotonic() < self._stopped_at + _LAST_OUTPUT_TIME and self._output.send_news(at_once=True)

    def close(self) -> None:
        self._close({*self._open})

    def _close(self, names: Set[str]) -> None:
        for name in names:
            self._open.pop(name).abort("the bridge has closed the stream")
            self._in_sessions.discard(name)
