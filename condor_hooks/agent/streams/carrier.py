"""Carries one stream's packets on the node: through a tunnel while one is up, and otherwise as files."""

import contextlib
import os
import socket
import threading
import time
from typing import List, Optional

from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.rendezvous import SLOWEST_POLL
from condor_hooks.agent.services.tunnels import STREAM_SOCKET, start_thread
from condor_hooks.common.files import PARTIAL, remove_tree, write_atomically
from condor_hooks.protocol import layout, tunnel
from condor_hooks.protocol.stream import MAX_PACKET, Stream, receive_packets, send_packet

_SLOWEST_POLL = 0.1  # A key must be echoed soon, however long the user has paused.
_TUNNEL_RETRY, _TUNNEL_TIMEOUT = 2.0, 10.0


class Carrier:
    def __init__(self, context: NodeContext, name: str) -> None:
        self.stream, self._context, self._name = Stream(), context, name
        self._tunnel: Optional[socket.socket] = None
        self._sending = threading.Lock()
        self._active, self._has_sent = time.monotonic(), threading.Event()
        for work in (self._keep_tunnel, self._send, self._read_files):
            start_thread(work)

    def _send(self) -> None:
        folder = self._context.shared(layout.STREAMS)
        for packet in self.stream.packets():
            with self._sending, contextlib.suppress(OSError):
                if self._tunnel is not None:
                    send_packet(self._tunnel, packet)
                    continue
                self._active, path = time.monotonic(), "%s/%s.%s" % (folder, self._name, os.urandom(8).hex())
                try:
                    write_atomically(path, [packet])
                except FileNotFoundError:
                    os.mkdir(folder, 0o700)
                    write_atomically(path, [packet])
                self._has_sent.set()
        for path in self._files(folder):
            remove_tree(path)

    def _read_files(self) -> None:
        while not self.stream.problem:
            for path in self._files(self._context.shared(self._context.node.data)):
                with contextlib.suppress(OSError):
                    with open(path, "rb") as source:
                        self.stream.accept(source.read(MAX_PACKET))
                    os.unlink(path)
                    self._active = time.monotonic()
            time.sleep(layout.poll_delay(time.monotonic() - self._active, _SLOWEST_POLL))
            if self._tunnel is not None or not self.stream.is_awaited:
                self._has_sent.wait(SLOWEST_POLL)
                self._has_sent.clear()

    def _files(self, folder: str) -> List[str]:
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(folder) if name.startswith(self._name) and not name.endswith(PARTIAL)]
            return [os.path.join(folder, name) for name in names]
        return []

    def _keep_tunnel(self) -> None:
        while not self.stream.problem:
            with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError):
                self._connect(connection)
                self._tunnel = connection
                self.stream.repeat()
                for packet in receive_packets(connection):
                    self.stream.accept(packet)
                tunnel.hang_up(connection)
                with self._sending:
                    self._tunnel = None
                self.stream.repeat()
            time.sleep(_TUNNEL_RETRY)

    def _connect(self, connection: socket.socket) -> None:
        folder = os.open(self._context.scratch, os.O_RDONLY)
        try:
            connection.settimeout(_TUNNEL_TIMEOUT)
            connection.connect("/proc/self/fd/%d/%s" % (folder, STREAM_SOCKET))  # A socket's path must be short.
        finally:
            os.close(folder)
        tunnel.send_line(connection, self._name)
        tunnel.read_line(connection)
        connection.settimeout(None)
