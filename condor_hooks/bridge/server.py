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

from condor_hooks.bridge.attempt import Lost
from condor_hooks.bridge.site import SiteRuntime
from condor_hooks.bridge.uids import Uids
from condor_hooks.bridge.usage import QUEUED
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.hook.calls import Reply, Request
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

    def __init__(self, path: Path, stations: Mapping[str, SiteRuntime], uids: Uids[tuple[str, str]]) -> None:
        self.stations, self.uids = stations, uids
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
    """Kept apart from OSError, which here means trouble on the shared filesystem."""


class _Call(socketserver.StreamRequestHandler):
    server: Server
    timeout = 300

    def handle(self) -> None:
        self._uid = _peer(self.connection)
        self._confirmed = 0
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 << 20)
        with contextlib.suppress(_HookGone, ConnectionError, socket.timeout):
            try:
                reply = self._serve(codec.loads(Request, self.rfile.readline(_MAX_REQUEST)))
            except (Lost, Refused) as error:
                reply = Reply(lost=str(error))
            except LinkDown as error:
                reply = Reply(trouble=str(error), offset=self._confirmed, link_down=True)
            except OSError as error:
                reply = Reply(trouble=str(error), offset=self._confirmed)
            self._send(codec.dumps(reply) + b"\n")

    def _serve(self, request: Request) -> Reply:
        owner = self.server.uids.owner(self._uid)
        if owner is None or not layout.ATTEMPT.match(request.attempt):
            raise Lost("The bridge daemon knows no such attempt of this user")
        station, uid, name = self.server.stations[owner[0]], self._uid, request.attempt
        roster = station.roster
        if request.verb == "begin":
            node_type = roster.begin(
                owner[1], uid, name, request.text, request.share, request.identity, request.starter
            )
            return Reply(terms=station.terms(node_type))
        if request.verb == "poll":
            attempt = roster.find(uid, name)[1]
            attempt.finished.wait(min(request.seconds, _LONGEST_POLL))
            return Reply(progress=attempt.progress)
        if request.verb == "deliver":
            roster.note(uid, name, QUEUED)
            return Reply(verdicts=roster.liaison.deliver(name, request.stages or {}))
        if request.verb == "fetch":  # a plugin's, before its job has an attempt
            ticket, stages = f"{uid}-{name}", {n: stage for n, stage in (request.stages or {}).items() if stage.url}
            roster.backlog.want(ticket, stages, _PLUGIN_LEASE)
            roster.backlog.wait(ticket, min(request.seconds, _LONGEST_POLL))
            return Reply(verdicts=roster.backlog.want(ticket, stages, _PLUGIN_LEASE))
        if request.verb == "put":
            self._put(station, request)
        elif request.verb == "get":
            self._get(station, request)
        elif request.verb == "announce" and request.blob is not None:
            roster.announce(uid, name, request.serial, request.blob)
        elif request.verb == "stop":
            roster.stop(uid, name)
        elif request.verb == "end":
            roster.end(uid, name, request.text)
        else:
            raise Refused("The bridge daemon does not know this call")
        return Reply(offset=self._confirmed)

    def _put(self, station: SiteRuntime, request: Request) -> None:
        node, _ = station.roster.find(self._uid, request.attempt)
        path = node.credentials(request.attempt, request.serial) if request.serial else node.input(request.attempt)
        self._confirmed = request.offset
        try:
            while self._confirmed < request.size:
                chunks = self._receive(min(_TURN, request.size - self._confirmed))
                with station.turn(request.size) as directory:
                    directory.upload(path, self._confirmed, chunks, lambda end: setattr(self, "_confirmed", end))
                station.roster.find(self._uid, request.attempt)
        except (Lost, _HookGone):
            station.roster.discard(path)  # the attempt's files may have been removed before this was written
            raise

    def _get(self, station: SiteRuntime, request: Request) -> None:
        """Send the output as frames: a line that gives the length, then that many bytes."""
        node, attempt = station.roster.find(self._uid, request.attempt)
        outcome = attempt.progress.outcome
        if outcome is None or outcome.output is None:
            raise Lost("The attempt has no output")
        size = outcome.output.size
        for offset in range(request.offset, size, _TURN):
            with station.turn(size) as directory:
                directory.download(
                    node.output(request.attempt),
                    offset,
                    min(_TURN, size - offset),
                    lambda data: self._send(b"%d\n" % len(data), data),
                )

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
