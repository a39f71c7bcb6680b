"""The bridge's end of a tunnel. It connects a node to a service's own targets, and to nothing else."""

from __future__ import annotations

import contextlib
import logging
import secrets
import socket
import socketserver
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from condor_hooks.protocol import tunnel
from condor_hooks.services.meter import Meter
from condor_hooks.services.settings import Target

log = logging.getLogger(__name__)


class Caller:
    """A node, as the relays know it."""

    def __init__(self) -> None:
        self.key = secrets.token_hex(16)
        self.meter = Meter()
        self.heard = dict.fromkeys(tunnel.TUNNEL_NAMES, float("-inf"))


class Relay(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(
        self,
        path: Path,
        lane: str,
        targets: Mapping[str, Sequence[Target]],
        callers: Mapping[str, Caller],
        patience: float,
    ) -> None:
        """`callers` are by their keys. A service's targets are tried in turn."""
        self.path, self.lane, self.targets, self.callers, self.patience = path, lane, targets, callers, patience
        self.heard = float("-inf")  # from any node
        self.carried = 0
        self.last_calls: dict[str, tuple[float, str]] = {}  # by service: when, and why it failed
        self._failed: dict[Target, float] = {}
        path.unlink(missing_ok=True)
        super().__init__(str(path), _Call)

    def connect(self, service: str) -> socket.socket | None:
        """A target that has failed of late comes last, so that a silent one does not delay every connection."""
        targets, now, failures = self.targets[service], time.monotonic(), []
        for target in sorted(targets, key=lambda one: now < self._failed.get(one, float("-inf")) + 60):
            try:
                connection = socket.create_connection(target, self.patience / 2 / len(targets))
            except OSError as error:
                self._failed[target] = now
                failures.append(f"{target} ({error.strerror or error})")
            else:
                self.last_calls[service] = now, ""
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return connection
        knob = "SQUIDS" if service == tunnel.FRONTIER else "FORWARDS"
        self.last_calls[service] = now, f"the bridge cannot connect to {' or '.join(failures)}: check {knob}"
        return None

    def handle_error(self, request: object, client_address: object) -> None:
        log.exception("ERROR: a call through a tunnel failed")


class _Call(socketserver.BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        relay, node = self.server, self.request
        with contextlib.suppress(OSError):
            node.settimeout(2 * relay.patience)
            key, _, service = tunnel.read_line(node).partition(" ")
            caller = relay.callers.get(key)
            if caller is None:
                tunnel.send_line(node, "the bridge does not know this node")
            elif service == tunnel.PULSE:
                self._echo(caller)
            elif service not in relay.targets:
                tunnel.send_line(node, "the bridge has no such service")
            elif (target := relay.connect(service)) is None:
                tunnel.send_line(node, relay.last_calls[service][1] or "the bridge cannot connect")
            else:
                with target:
                    tunnel.send_line(node, tunnel.OK)
                    tunnel.splice(node, target, lambda size: self._count(caller, size))

    def _echo(self, caller: Caller) -> None:
        tunnel.send_line(self.request, tunnel.OK)
        for beat in iter(lambda: self.request.recv(1), b""):
            self.server.heard = caller.heard[self.server.lane] = time.monotonic()
            self.request.sendall(beat)

    def _count(self, caller: Caller, size: int) -> None:
        self.server.carried += size
        caller.meter.add(size, time.monotonic())
