"""The bridge's end of a tunnel. It connects a node to a service's own targets, and to nothing else."""

from __future__ import annotations

import contextlib
import logging
import secrets
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from condor_hooks.protocol import tunnel
from condor_hooks.protocol.messages import TunnelEnd
from condor_hooks.services.settings import Target

log = logging.getLogger(__name__)


class TrafficMeter:
    """The bytes that one node's tunnels have carried in the last hour."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._minutes: dict[int, int] = {}

    def add(self, size: int, now: float) -> None:
        minute = int(now // 60)
        with self._lock:
            self._minutes[minute] = self._minutes.get(minute, 0) + size

    def last_hour(self, now: float) -> int:
        with self._lock:
            self._minutes = {minute: size for minute, size in self._minutes.items() if minute > now // 60 - 60}
            return sum(self._minutes.values())


class RelayClient:
    """A node, as the relays know it."""

    def __init__(self, end: Callable[[str], TunnelEnd | None]) -> None:
        """`end` tells where a tunnel to this node ends now."""
        self.key, self.end = secrets.token_hex(16), end
        self.name = tunnel.node_name(self.key)
        self.meter = TrafficMeter()
        self.last_heartbeat = dict.fromkeys(tunnel.TUNNEL_NAMES, float("-inf"))  # by tunnel, the last heartbeat

    def answer(self, tunnel_name: str, password: str) -> str:
        """The bridge's own password, or nothing if the node's is wrong."""
        if secrets.compare_digest(password.encode(), self.key.encode()):  # an agent of the first release
            return tunnel.OK
        end = self.end(tunnel_name)
        if end is None or end.salt is None:
            return ""
        expected = tunnel.passwords(self.key, end.salt)
        return expected.bridge if secrets.compare_digest(password.encode(), expected.node.encode()) else ""


class Relay(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024
    stream_end: Callable[[], socket.socket] | None = None

    def __init__(
        self,
        path: Path,
        tunnel_name: str,
        targets: Mapping[str, Sequence[Target]],
        clients: Mapping[str, RelayClient],
        timeout: float,
    ) -> None:
        """`clients` are indexed by their names. A service's targets are tried in turn."""
        self.path, self.tunnel_name, self.tunnel_timeout = path, tunnel_name, timeout
        self.targets, self.clients = targets, clients
        self.last_heartbeat = float("-inf")  # the last heartbeat of any node
        self.carried = 0
        self.last_connections: dict[str, tuple[float, str]] = {}  # by service: when, and why it failed
        self._failed: dict[Target, float] = {}
        path.unlink(missing_ok=True)
        super().__init__(str(path), _Connection)

    def connect(self, service: str) -> socket.socket | None:
        """A target that has failed recently comes last, so that a silent one does not delay every connection."""
        targets, now, failures = self.targets[service], time.monotonic(), []
        for target in sorted(targets, key=lambda target: now < self._failed.get(target, float("-inf")) + 60):
            try:
                connection = socket.create_connection(target, self.tunnel_timeout / 2 / len(targets))
            except OSError as error:
                self._failed[target] = now
                failures.append(f"{target} ({error.strerror or error})")
            else:
                self.last_connections[service] = now, ""
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return connection
        knob = "SQUIDS" if service == tunnel.FRONTIER else "FORWARDS"
        self.last_connections[service] = now, f"the bridge cannot connect to {' or '.join(failures)}: check {knob}"
        return None

    def handle_error(self, request: object, client_address: object) -> None:
        log.exception("ERROR: a connection through a tunnel failed")


class _Connection(socketserver.BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        relay, node = self.server, self.request
        with contextlib.suppress(OSError):
            node.settimeout(2 * relay.tunnel_timeout)
            password, _, service = tunnel.read_line(node).partition(" ")
            name, framed, _ = password.partition(".")
            client = relay.clients.get(name if framed else tunnel.node_name(password))
            if client is None or not (answer := client.answer(relay.tunnel_name, password)):
                tunnel.send_line(node, "the bridge does not know this node")
            elif service == tunnel.PULSE:
                tunnel.send_line(node, answer)
                self._echo(client)
            elif service == tunnel.STREAM and relay.stream_end is not None:
                with relay.stream_end() as end:
                    tunnel.send_line(node, answer)
                    tunnel.splice(end, node, lambda size: self._count(client, size))
            elif service not in relay.targets:
                tunnel.send_line(node, "the bridge has no such service")
            elif (target := relay.connect(service)) is None:
                tunnel.send_line(node, relay.last_connections[service][1] or "the bridge cannot connect")
            else:
                with target:
                    tunnel.send_line(node, answer)
                    tunnel.splice(target, node, lambda size: self._count(client, size), bool(framed))

    def _echo(self, client: RelayClient) -> None:
        for beat in iter(lambda: self.request.recv(1), b""):
            self.server.last_heartbeat = client.last_heartbeat[self.server.tunnel_name] = time.monotonic()
            self.request.sendall(beat)

    def _count(self, client: RelayClient, size: int) -> None:
        self.server.carried += size
        client.meter.add(size, time.monotonic())
