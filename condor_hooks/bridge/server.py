"""The daemon's socket. The kernel says which uid calls, and a uid reaches only its own attempt."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import socketserver
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from condor_hooks.bridge import wakes
from condor_hooks.bridge.attempts import Attempt, AttemptLost
from condor_hooks.bridge.cache import CacheUser
from condor_hooks.bridge.cache_index import COMMON_INPUT
from condor_hooks.bridge.site import SiteRuntime
from condor_hooks.bridge.uids import UidPool
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused, StoreError
from condor_hooks.data.owners import Owner
from condor_hooks.data.transfer_queue import OUT
from condor_hooks.hook.calls import Reply, Request
from condor_hooks.images import ImageError
from condor_hooks.protocol import layout
from condor_hooks.protocol.archive import CHUNK, MAX_MANIFEST
from condor_hooks.ssh import LinkDown

log = logging.getLogger(__name__)
_TURN = 64 << 20  # bytes that a transfer moves before it lets others in
_MAX_REQUEST = MAX_MANIFEST
_LONGEST_POLL = 5
_PLUGIN_LEASE = 30  # after its last call, what a plugin has asked for is no longer wanted


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, path: Path, sites: Mapping[str, SiteRuntime], uids: UidPool) -> None:
        self.sites, self.uids = sites, uids
        path.unlink(missing_ok=True)
        super().__init__(str(path), _Call)
        os.chmod(path, 0o666)

    def verify_request(self, request: Any, client_address: object) -> bool:
        """Turn a stranger away before it costs a thread."""
        if self.uids.owner(_peer(request)) is not None:
            return True
        with contextlib.suppress(OSError):
            request.send(codec.dumps(Reply(lost="The bridge daemon has no node for this user")) + b"\n")
        return False

    def handle_error(self, request: object, client_address: object) -> None:
        log.exception("ERROR: a hook's call failed")


class _HookGone(Exception):
    """Kept apart from OSError, which here means a problem on the shared filesystem."""


class _Call(socketserver.StreamRequestHandler):
    server: Server
    timeout = 300

    def handle(self) -> None:
        self._uid = _peer(self.connection)
        self._confirmed = 0
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 << 20)
        # A hook repeats a call that gets no answer, which is right for a change that could not be stored.
        with contextlib.suppress(_HookGone, StoreError, ConnectionError, socket.timeout):
            try:
                reply = self._serve(codec.loads(Request, self.rfile.readline(_MAX_REQUEST)))
            except (AttemptLost, Refused) as error:
                reply = Reply(lost=str(error))
            except LinkDown as error:
                reply = Reply(trouble=str(error), offset=self._confirmed, link_down=True)
            except OSError as error:
                reply = Reply(trouble=str(error), offset=self._confirmed)
            self._send(codec.dumps(reply) + b"\n")

    def _serve(self, request: Request) -> Reply:
        owner = self.server.uids.owner(self._uid)
        if owner is None or not layout.ATTEMPT.match(request.attempt):
            raise AttemptLost("The bridge daemon knows no such attempt of this user")
        site, uid, name = self.server.sites[owner[0]], self._uid, request.attempt
        call, attempts, transfers = site.state.call, site.state.attempts, site.state.transfers
        if request.verb == "begin":
            node = call(attempts.begin, owner[1], uid, request)
            return Reply(terms=site.terms(node, Owner.of(request.identity or {}), request.text))
        if request.verb == "take over":
            heir = call(site.state.orphans.take_over, owner[1], uid, name, request.text[:64])
            order = heir and heir.record.order
            return Reply(attempt=heir.name, offset=order.credentials_serial) if heir and order else Reply()
        if request.credentials is not None and request.verb != "fetch":
            call(site.state.staging.entrust, uid, name, request.credentials)
        if request.verb == "resume":
            return Reply(progress=call(site.state.staging.resume, uid, name, request.text[:64]))
        if request.verb == "poll":
            attempt = self._find(site, name)
            attempt.finished.wait(min(request.seconds, _LONGEST_POLL))
            return Reply(progress=attempt.progress)
        if request.verb == "checkpoints":
            return Reply(progress=call(attempts.checkpoints, uid, name, request.serial))
        if request.verb == "deliver":
            return self._deliver(site, request)
        if request.verb == "fetch":  # a plugin's or a hook's, before its job has an attempt
            ticket, inputs = f"{uid}-{name}", {n: wanted for n, wanted in (request.stages or {}).items() if wanted.url}
            terms = Owner.of(request.identity or {}), _PLUGIN_LEASE, request.credentials
            if any(wanted.purpose for wanted in inputs.values()):  # What the plugin has fetched must stay meanwhile.
                transfers.renew(f"{uid}-", _PLUGIN_LEASE)
            transfers.want(ticket, inputs, *terms)
            transfers.wait(ticket, min(request.seconds, _LONGEST_POLL))
            return Reply(verdicts=transfers.want(ticket, inputs, *terms))
        if request.verb == "stream":
            return self._stream(site, request)
        if request.verb == "image":
            return self._image(site, request)
        if request.verb == "share":
            place = self._cache(site, request).take_for_common_input(request.text, request.size)
            return Reply(cached=f"{site.root}/{place.path}", offset=place.size or 0) if place else Reply()
        if request.verb == "put":
            host = self._find(site, name).node.id
            self._put(site, request, host.credentials(name, request.serial) if request.serial else host.input(name))
        elif request.verb == "put shared":
            self._put_shared(site, request)
        elif request.verb == "get":
            self._get(site, request)
        elif request.verb == "announce" and request.blob is not None:
            call(attempts.announce, uid, name, request.serial, request.blob)
        elif request.verb == "keep":
            call(site.state.orphans.prepare, uid, name, request.text[:64])
        elif request.verb == "stop":
            call(attempts.stop, uid, name)
        elif request.verb in ("suspend", "continue"):
            call(attempts.suspend, uid, name, request.verb == "suspend")
        elif request.verb == "end":
            call(attempts.end, uid, name, request.text)
        elif request.verb == "held":
            call(attempts.end, uid, name, "", request.text or "for no stated reason")
        else:
            raise Refused("The bridge daemon does not know this call")
        return Reply(offset=self._confirmed)

    def _find(self, site: SiteRuntime, name: str) -> Attempt:
        return site.state.call(site.state.attempts.find, self._uid, name)

    def _deliver(self, site: SiteRuntime, request: Request) -> Reply:
        """While the queue keeps up, a short wait spares the hook another start of Python."""
        state, stages, name = site.state, request.stages or {}, request.attempt
        requester = self._find(site, name).requester
        results = state.call(state.staging.stage_out, self._uid, name, stages)
        if len(results) < len(stages) and state.transfers.backlog(OUT) < wakes.PLACES:
            state.transfers.wait(requester, min(request.seconds, _LONGEST_POLL))
            results = state.call(state.staging.stage_out, self._uid, name, stages)
        if len(results) < len(stages):
            state.call(state.attempts.wakes.end_turn, name)
        return Reply(verdicts=site.transfers.keep_refused(requester, results))

    def _stream(self, site: SiteRuntime, request: Request) -> Reply:
        """After the answer, the connection carries packets both ways until the caller is gone."""
        kind, _, name = request.text.partition(" ")
        arguments = self._uid, request.attempt, name, kind, not request.serial, self.connection
        opened = site.state.call(site.streams.open, *arguments)
        if opened is None:
            return Reply(trouble="The job is being sent")
        try:
            self.connection.settimeout(None)
            self._send(codec.dumps(Reply()) + b"\n")
            site.streams.serve_process(opened)
        finally:
            site.state.call(site.streams.close, opened)
        raise _HookGone

    def _cache(self, site: SiteRuntime, request: Request) -> CacheUser:
        return CacheUser(site.state, site.rendezvous, self._uid, request.attempt)

    def _image(self, site: SiteRuntime, request: Request) -> Reply:
        node = self._find(site, request.attempt).node
        allowed = site.site.node_type(site.state.call(lambda: node.allocation.node_type)).registries
        try:
            place = site.images.fetch(request.text, allowed, node.record.description.arch, self._cache(site, request))
        except ImageError as error:
            return Reply(trouble=str(error))
        return Reply(cached=f"{site.root}/{place.path}", offset=place.size or 0)

    def _put_shared(self, site: SiteRuntime, request: Request) -> None:
        self._find(site, request.attempt)
        place = site.state.call(site.state.cache.made_by, request.attempt, COMMON_INPUT)
        if place is None:  # The answer to an earlier call was lost.
            return
        if place.size != request.size:
            raise Refused("The archive does not have the size for which room was made")
        self._confirmed = request.offset
        with site.rendezvous.session() as directory:
            directory.make_folder(layout.CACHE)
        self._put(site, request, place.path)
        site.state.call(site.state.cache.complete, place.name)

    def _put(self, site: SiteRuntime, request: Request, path: str) -> None:
        self._confirmed = request.offset
        try:
            while self._confirmed < request.size:
                chunks = self._receive(min(_TURN, request.size - self._confirmed))
                with site.rendezvous.session(request.size) as directory:
                    directory.write_range(path, self._confirmed, chunks, lambda end: setattr(self, "_confirmed", end))
                self._find(site, request.attempt)
        except (AttemptLost, _HookGone):
            # The attempt's files may have been removed before this one was written.
            site.state.call(site.state.outbox.discard, [path])
            raise

    def _get(self, site: SiteRuntime, request: Request) -> None:
        """Send the output or a checkpoint as frames: a line that gives the length, then that many bytes."""
        path, size = self._checkpoint(site, request) if request.serial else self._output(site, request)
        for offset in range(request.offset, size, _TURN):
            with site.rendezvous.session(size) as directory:
                directory.download(
                    path, offset, min(_TURN, size - offset), lambda data: self._send(b"%d\n" % len(data), data)
                )

    def _output(self, site: SiteRuntime, request: Request) -> tuple[str, int]:
        attempt = self._find(site, request.attempt)
        outcome = attempt.progress.outcome
        if outcome is None or outcome.output is None:
            raise AttemptLost("The attempt has no output")
        if outcome.staged:
            return layout.staged_archive(attempt.requester, outcome.staged[-1]), outcome.output.size
        return attempt.node.id.output(request.attempt), outcome.output.size

    def _checkpoint(self, site: SiteRuntime, request: Request) -> tuple[str, int]:
        attempt = site.state.call(site.state.attempts.of_user, self._uid, request.attempt)
        for checkpoint in attempt.progress.checkpoints or ():
            if checkpoint.serial == request.serial:
                return attempt.node.id.checkpoint(request.attempt, checkpoint.place), checkpoint.blob.size
        raise FileNotFoundError("the node has replaced this checkpoint")

    def _receive(self, size: int) -> Iterator[bytes]:
        while size:
            try:
                data = self.rfile.read(min(size, CHUNK))
            except OSError:
                raise _HookGone from None
            if not data:
                raise _HookGone
            size -= len(data)
            yield data

    def _send(self, *pieces: bytes) -> None:
        try:
            for piece in pieces:
                self.connection.sendall(piece)
        except OSError:
            raise _HookGone from None


def _peer(connection: socket.socket) -> int:
    _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(uid)
