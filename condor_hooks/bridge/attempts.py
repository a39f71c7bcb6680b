"""A site's attempts. An attempt is one run of one job on a split node, from the hook's first call to its last."""

from __future__ import annotations

import base64
import collections
import logging
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from condor_hooks.bridge.health import PROVEN_AFTER
from condor_hooks.bridge.nodes import Node
from condor_hooks.bridge.records import ATTEMPT_CHANGES, AttemptRecord, AttemptState
from condor_hooks.bridge.usage import HEARD, SENT, STOPPING, in_words
from condor_hooks.bridge.wakes import Wakes
from condor_hooks.common.errors import Error
from condor_hooks.common.text import printable
from condor_hooks.data.credentials import JobCredentials
from condor_hooks.data.owners import Owner
from condor_hooks.hook import calls, hook_fifo
from condor_hooks.protocol.messages import CHECKPOINT_PLACES, HOLD, RETRY, STOPPED, Blob, Order, Outcome, Progress, Tail

if TYPE_CHECKING:
    from condor_hooks.bridge.state import SiteState

log = logging.getLogger(__name__)
_GAP = b"\n[condor-hooks: %d bytes are not shown while the job runs]\n"


class AttemptLost(Error):
    """The attempt cannot go on here, and the hook should give its job back."""


class Attempt:
    """A hook's thread may read `progress` and wait for `finished`."""

    def __init__(self, state: SiteState, name: str, record: AttemptRecord) -> None:
        self.name, self.record, self.node = name, record, state.nodes.by_name[record.node]
        self.place_hook(state)
        self.owner = record.owner or Owner.of(state.usage.identity(name))._replace(began_unrecorded=True)
        self.began = state.clock()
        self.progress = record.final or Progress()
        self.finished = threading.Event()
        self.credentials: JobCredentials | None = None
        self.inputs: set[str] = set()  # the sources in the input cache that its node has yet to copy
        self.input_wait = 0.0  # the seconds that it has taken to fetch those
        if record.final:
            self.finished.set()

    def place_hook(self, state: SiteState) -> None:
        self.slot_node = state.nodes.by_name[(self.record.claim or self.record).node]
        self.hook_folder = hook_fifo.hook_folder(state.bridge.slots_dir, self.slot_node.id, self.record.uid)
        self._shown: dict[str, int] = {}  # how much of each stream the hook has been sent

    @property
    def requester(self) -> str:
        """Its name in the transfer queue and in the staging area."""
        return self.record.origin or self.name

    def wake_hook(self) -> None:
        hook_fifo.send(self.hook_folder, [hook_fifo.WAKE])

    @property
    def streams(self) -> dict[str, str]:
        return (self.record.order and self.record.order.streams) or {}

    def wake_hook_for_streams(self) -> None:
        """If the job waits for a stream, its hook starts the process at the bridge's end."""
        if {*(self.progress.wanted_streams or ())} - {*self.streams.values()}:
            self.wake_hook()

    def relay(self, progress: Progress, tail_bytes: int) -> None:
        """Pass a node's news on to the hook. Only new chirped attributes or a checkpoint cost it a start of Python."""
        attributes = calls.usage_attributes(progress.usage) + calls.state_attributes(progress)
        lines = hook_fifo.lines("ad", attributes.encode())
        for stream, tail in (("out", progress.stdout), ("err", progress.stderr)):
            if tail is not None:
                lines += hook_fifo.lines(stream, self._unseen(stream, tail, tail_bytes))
        held = self.record.order.checkpoint or 0 if self.record.order else 0
        if progress.chirps != self.progress.chirps or any(new.serial > held for new in progress.checkpoints or ()):
            lines.append(hook_fifo.WAKE)
        self.progress = progress._replace(stdout=None, stderr=None, steps=None)
        hook_fifo.send(self.hook_folder, lines)
        self.wake_hook_for_streams()

    def _unseen(self, stream: str, tail: Tail, limit: int) -> bytes:
        try:
            data = base64.b64decode(tail.data)
        except ValueError:
            return b""
        data = data[max(0, len(data) - limit) :]
        new = tail.size - self._shown.get(stream, 0)
        self._shown[stream] = tail.size
        if new <= 0:
            return b""
        return data[-new:] if new <= len(data) else _GAP % (new - len(data)) + data


class AttemptRegistry:
    def __init__(self, state: SiteState) -> None:
        self._state, self._site = state, state.site
        self._records = state.table("attempt", AttemptRecord, ATTEMPT_CHANGES)
        self._attempts: dict[str, Attempt] = {}
        self.wakes = Wakes(state.clock)
        self._heirs: dict[str, Attempt] = {}  # by the attempt whose result each has taken over
        self._by_node: dict[str, dict[str, Attempt]] = {}
        self._by_slot: dict[str, dict[str, Attempt]] = {}
        for name in self._records:
            self._add(name)

    def __contains__(self, name: object) -> bool:
        return name in self._attempts

    def get(self, name: str) -> Attempt | None:
        return self._attempts.get(name)

    def all(self) -> Iterable[Attempt]:
        return self._attempts.values()

    def heir_of(self, name: str) -> Attempt | None:
        return self._heirs.get(name)

    def on(self, node: Node) -> Mapping[str, Attempt]:
        return self._by_node.get(node.name, {})

    def in_slot_of(self, node_name: str) -> Mapping[str, Attempt]:
        """Those whose starters are there. Only after a restart of the bridge are they not the ones on the node."""
        return self._by_slot.get(node_name, {})

    def phases(self) -> collections.Counter[str]:
        """How many attempts are in each of the phases that users see."""

        def phase(attempt: Attempt) -> str:
            if attempt.record.state is AttemptState.FINISHED:
                return calls.STAGING_OUT if self._state.transfers.waits(attempt.requester) else calls.RETURNING
            return calls.SENDING if attempt.record.state is AttemptState.SENDING else calls.RUNNING

        return collections.Counter(map(phase, self._attempts.values()))

    def with_streams(self) -> list[Attempt]:
        return [attempt for attempt in self._attempts.values() if attempt.streams]

    def cached(self) -> set[str]:
        """The names of the files in the site's cache that are in use."""
        return {name for attempt in self._attempts.values() for name in attempt.record.cached or ()}

    def any_stopping(self) -> bool:
        """Whether any job has been told to stop, and its hook is still there."""
        records = (attempt.record for attempt in self._attempts.values())
        return any(record.order and record.order.stop and not record.orphaned for record in records)

    # What hooks ask for. Each call may come twice.

    def begin(self, node_name: str, uid: int, request: calls.Request) -> Node:
        node, name = self._state.nodes.by_name.get(node_name), request.attempt
        if node is None:
            raise AttemptLost("The node is gone")
        if node.record.lost:
            raise _gone(node)
        if name not in self._attempts:
            orphans, job, owner = self._state.orphans, printable(request.text), Owner.of(request.identity or {})
            for earlier in [attempt for attempt in self.in_slot_of(node_name).values() if attempt.record.uid == uid]:
                if not orphans.keep(earlier):
                    self.drop(earlier, None)
            if orphans.of_job(job, owner.user):
                orphans.note_begun(job)
            else:
                self._state.room.admit(node, request.share, name)
            node.update(node.record._replace(worked=True))
            self._records[name] = AttemptRecord(node_name, uid, job, request.share, owner=owner)
            self._add(name)
            entry = self._state.usage.new_entry(name, node, job, request.identity or {}, request.share.cpus)
            self._state.usage.record(entry._replace(starter=request.starter), at_once=True)
            self._state.staging.take_over_inputs(self._attempts[name])
            log.info("%s: job %s begins on %s as attempt %s", self._site.id, job, node_name, name)
        return self.find(uid, name).node

    def of_user(self, uid: int, name: str) -> Attempt:
        attempt = self._attempts.get(name)
        if attempt is None or attempt.record.uid != uid:
            raise AttemptLost("The bridge daemon knows no such attempt of this user")
        return attempt

    def find(self, uid: int, name: str) -> Attempt:
        """The attempt, provided that it is this uid's and can still yield a result."""
        attempt = self.of_user(uid, name)
        if attempt.node.record.lost and attempt.record.state is not AttemptState.FINISHED:
            raise _gone(attempt.node)
        return attempt

    def announce(self, uid: int, name: str, serial: int, blob: Blob) -> None:
        """An archive is whole on the shared filesystem: the input, or with a serial, new credentials."""
        attempt = self.find(uid, name)
        order = attempt.record.order
        if order is None:
            self._change_order(attempt, Order(blob))
            self._state.usage.note(name, SENT)
            log.info("%s: job %s is sent: %d bytes", self._site.id, attempt.record.job, blob.size)
        elif serial > order.credentials_serial:
            self._change_order(attempt, order._replace(credentials=blob, credentials_serial=serial))

    def stop(self, uid: int, name: str) -> None:
        attempt = self.find(uid, name)
        if attempt.record.order is not None and not attempt.record.order.stop:
            self._change_order(attempt, attempt.record.order._replace(stop=True))
            self._state.usage.note(name, STOPPING)

    def checkpoints(self, uid: int, name: str, held: int) -> Progress:
        """Note which checkpoint the hook has. Those that the node has reported can be read even once it is lost."""
        attempt = self.of_user(uid, name)
        order = attempt.record.order
        if order is not None and held > (order.checkpoint or 0):
            self._change_order(attempt, order._replace(checkpoint=held))
        return Progress(checkpoints=attempt.progress.checkpoints)

    def suspend(self, uid: int, name: str, suspended: bool) -> None:
        self.amend(self.find(uid, name), suspended=suspended or None)

    def amend(self, attempt: Attempt, **changes: Any) -> None:
        """Change fields of the order for a job that has been sent."""
        if attempt.record.order is not None:
            self._change_order(attempt, attempt.record.order._replace(**changes))

    def store(self, attempt: Attempt, record: AttemptRecord) -> None:
        self._records[attempt.name] = record
        attempt.record = record
        if record.origin:
            self._heirs[record.origin] = attempt
        if record.final:
            attempt.progress = record.final
            attempt.finished.set()

    def rebind(self, attempt: Attempt, record: AttemptRecord) -> None:
        """Store a record that has another hook, or none."""
        self.store(attempt, record)
        _unlist(self._by_slot, attempt.slot_node, attempt)
        attempt.place_hook(self._state)
        self._list_in_slot(attempt)
        self.wakes.forget(attempt.name)
        self._state.outbox.renew(record.node)

    def wake_in_turn(self, attempt: Attempt) -> None:
        if not attempt.record.orphaned:
            self.wakes.add(attempt.name, attempt.wake_hook)

    def note_cached(self, attempt: Attempt, names: Iterable[str]) -> None:
        self.store(attempt, attempt.record._replace(cached=sorted(names)))

    def end(self, uid: int, name: str, rerun_reason: str = "", hold_reason: str = "") -> None:
        """The hook is done with the attempt, or gone. What fails on the bridge says nothing of the node."""
        attempt = self._attempts.get(name)
        if attempt is None or attempt.record.uid != uid:
            return
        record = attempt.record
        outcome = record.final.outcome if record.final else None
        if rerun_reason:
            outcome = Outcome(RETRY, reason=printable(rerun_reason), service=outcome.service if outcome else None)
        elif record.state is AttemptState.STOPPING:
            outcome = Outcome(STOPPED, reason="before the node had answered")
        result = Outcome(HOLD, reason=printable(hold_reason)) if hold_reason else outcome
        self.drop(attempt, result, is_sound=not rerun_reason)
        if outcome is not None and record.order is not None:
            self._state.health.record(record.node, record.job, outcome, self._state.clock())
        ending = in_words(result) if result else "given up"
        log.info("%s: job %s ends on %s: %s", self._site.id, record.job, record.node, ending)

    # What the nodes, the transfer queue and the passing of time bring.

    def apply_progress(self, attempt: Attempt, progress: Progress) -> bool:
        """Returns whether the attempt has just finished."""
        if attempt.record.state not in (AttemptState.RUNNING, AttemptState.STOPPING):
            return False
        self._state.cache.follow(attempt, progress)
        if progress.outcome is None:
            attempt.relay(progress, self._site.tail_size)
            self._state.staging.apply_progress(attempt, progress)
            if self._state.clock() - attempt.began > PROVEN_AFTER:
                self._state.health.worked(attempt.record.node, attempt.record.job)
            return False
        outcome = progress.outcome._replace(reason=printable(progress.outcome.reason))
        final = progress._replace(
            stdout=None, stderr=None, outcome=outcome, stages=None, steps=None, inputs_in_use=None
        )
        self.store(attempt, attempt.record._replace(final=final))
        self._state.staging.apply_progress(attempt, progress)
        self._state.usage.note(attempt.name, HEARD)
        if outcome.output is not None:
            log.info("%s: job %s returns %d bytes", self._site.id, attempt.record.job, outcome.output.size)
        self.wake_in_turn(attempt)
        return True

    def check_hooks(self) -> None:
        """End or orphan the attempts whose hook is gone, and remind the others of a result or a loss.

        That reminder is also how a finished job's output gets into the transfer queue again after a restart.
        """
        self._state.orphans.tend()
        for attempt in [attempt for attempt in self._attempts.values() if not attempt.record.orphaned]:
            finished = attempt.record.state is AttemptState.FINISHED
            has_news = not self._state.transfers.waits(attempt.requester) if finished else attempt.node.record.lost
            # The hook looks for a suspension, and for a renewed credential.
            is_watchful = attempt.record.state is AttemptState.RUNNING or (finished and attempt.record.has_credentials)
            if not hook_fifo.send(attempt.hook_folder, [hook_fifo.LOOK] if is_watchful and not has_news else []):
                if not self._state.orphans.keep(attempt):
                    self.end(attempt.record.uid, attempt.name)
            elif has_news and attempt.name not in self.wakes and not hook_fifo.has_unread(attempt.hook_folder):
                self.wake_in_turn(attempt)

    def _change_order(self, attempt: Attempt, order: Order) -> None:
        self.store(attempt, attempt.record._replace(order=order))
        self._state.outbox.renew(attempt.record.node)

    def _add(self, name: str) -> None:
        attempt = self._attempts[name] = Attempt(self._state, name, self._records[name])
        self._by_node.setdefault(attempt.record.node, {})[name] = attempt
        self._list_in_slot(attempt)
        if attempt.record.origin:
            self._heirs[attempt.record.origin] = attempt

    def _list_in_slot(self, attempt: Attempt) -> None:
        if not attempt.record.orphaned:
            self._by_slot.setdefault(attempt.slot_node.name, {})[attempt.name] = attempt

    def drop(self, attempt: Attempt, outcome: Outcome | None, is_sound: bool = True) -> None:
        """Forget an attempt, have its node kill the job, and have its files removed, unless they can still serve."""
        state, name, node, order = self._state, attempt.name, attempt.node, attempt.record.order
        state.results.settle(name, attempt.record, is_sound)
        if not attempt.record.orphaned:
            state.late_holds.watch(name, attempt.slot_node, attempt.record.uid)
        state.usage.close(name, node, outcome)  # first, so that a crash in between cannot lose the outcome
        del self._records[name], self._attempts[name]
        _unlist(self._by_node, node, attempt)
        _unlist(self._by_slot, attempt.slot_node, attempt)
        state.orphans.forget(attempt)
        self._heirs.pop(attempt.requester, None)
        self.wakes.forget(name)
        serials = range(1, 1 + min(order.credentials_serial if order else 0, 10000))
        credentials = [node.id.credentials(name, serial) for serial in serials]
        has_checkpoints = attempt.progress.checkpoints or (order and order.checkpoint)
        checkpoints = [node.id.checkpoint(name, place) for place in range(CHECKPOINT_PLACES) if has_checkpoints]
        state.outbox.discard([node.id.input(name), node.id.output(name), *credentials, *checkpoints])
        if order is not None:
            state.outbox.renew(node.name)
        state.transfers.want(attempt.requester, {})
        node.last_busy = state.clock()


def _unlist(index: dict[str, dict[str, Attempt]], node: Node, attempt: Attempt) -> None:
    if index.get(node.name, {}).pop(attempt.name, None) and not index[node.name]:
        del index[node.name]


def _gone(node: Node) -> AttemptLost:
    return AttemptLost(f"The node {node.id.host} is gone: {node.record.lost}")
