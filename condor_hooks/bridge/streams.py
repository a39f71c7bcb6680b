"""Passes the packets of a site's streams between their processes on the bridge and their nodes.

It does not look into a packet, and drops one that finds no room. The ends of a stream make up for any loss.
"""

from __future__ import annotations

import collections
import contextlib
import secrets
import socket
import threading
import time

from condor_hooks.bridge.attempts import Attempt, AttemptLost
from condor_hooks.bridge.exchange import SLOWEST_TICK
from condor_hooks.bridge.state import SiteState
from condor_hooks.common.errors import StoreError
from condor_hooks.data.rendezvous import Rendezvous
from condor_hooks.data.storage.base import Storage
from condor_hooks.protocol import capabilities, layout, stream, tunnel
from condor_hooks.ssh import LinkDown

_RETURN_TIME = 60.0  # for a stream's process to come back after a restart of the daemon
_MAX_LISTING = 10000
_MAX_READ = 16 << 20  # in one tick
_OVERHEAD = 1000  # what a queued packet counts as, beyond its bytes


class _PacketQueue:
    """It never keeps a writer waiting, and holds two windows at most."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._packets: collections.deque[bytes] = collections.deque()
        self._size, self._is_closed = 0, False

    def put(self, packet: bytes) -> None:
        with self._changed:
            if self._size < 2 * stream.WINDOW and not self._is_closed:
                self._packets.append(packet)
                self._size += len(packet) + _OVERHEAD
                self._changed.notify()

    def take(self, wait: bool = False) -> list[bytes]:
        with self._changed:
            self._changed.wait_for(lambda: self._packets or self._is_closed or not wait)
            packets, self._size = [*self._packets], 0
            self._packets.clear()
            return packets

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()


class _Outlet(_PacketQueue):
    """A queue that drains into a socket, whose reader may be suspended or behind a frozen tunnel."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connection = connection

    def start(self) -> None:
        threading.Thread(target=self._drain, daemon=True).start()

    def close(self) -> None:
        super().close()
        tunnel.hang_up(self._connection)

    def _drain(self) -> None:
        with contextlib.suppress(OSError):
            while packets := self.take(wait=True):
                for packet in packets:
                    stream.send_packet(self._connection, packet)


class OpenStream:
    def __init__(self, name: str, attempt: Attempt, connection: socket.socket) -> None:
        self.name, self.attempt, self.node, self.connection = name, attempt, attempt.node.id, connection
        self.to_process, self.to_files = _Outlet(connection), _PacketQueue()
        self.to_tunnel: _Outlet | None = None
        self.uses_tunnel = False  # packets go to the node in the way in which its last one came


class StreamRelay:
    def __init__(self, state: SiteState, rendezvous: Rendezvous) -> None:
        self._state, self._rendezvous = state, rendezvous
        self._streams: dict[str, OpenStream] = {}  # only the state thread changes it
        self._closed: collections.deque[OpenStream] = collections.deque()  # their files are yet to be removed
        self._work = threading.Event()
        self._started = self._active = state.clock()

    # On the state thread.

    def open(
        self, uid: int, attempt_name: str, name: str, kind: str, is_new: bool, connection: socket.socket
    ) -> OpenStream | None:
        """Order the node to serve a stream. None means that the job has yet to be sent."""
        attempt = self._state.attempts.find(uid, attempt_name)
        order = attempt.record.order
        if capabilities.STREAMS not in attempt.node.agent.capabilities:
            raise AttemptLost("The agent on the job's node is too old for this")
        if order is None:
            return None
        streams = order.streams or {}
        if attempt.record.final is not None or not (is_new or name in streams):
            raise AttemptLost("The job has ended" if attempt.record.final else "The bridge was away for too long")
        if name in self._streams or not layout.ATTEMPT.match(name) or kind not in stream.KINDS:
            raise AttemptLost("The bridge daemon does not know this kind of stream")
        if name not in streams:
            if len(streams) >= stream.MAX_STREAMS or kind == stream.CHIRP in streams.values():
                raise AttemptLost("The job has too many sessions")
            self._state.attempts.amend(attempt, streams={**streams, name: kind})
        self._streams[name] = OpenStream(name, attempt, connection)
        return self._streams[name]

    def tend(self) -> None:
        """Hang up on the streams of jobs that have ended, and take those without a process out of the orders."""
        for opened in self._streams.values():
            if not self._can_serve(opened.attempt):
                opened.to_process.close()
        if self._state.clock() - self._started > _RETURN_TIME:
            for attempt in self._state.attempts.with_streams():
                self._withdraw(attempt, {name for name in attempt.streams if name not in self._streams})

    def close(self, opened: OpenStream) -> None:
        self._closed.append(self._streams.pop(opened.name))
        self._work.set()
        opened.to_process.close()
        if opened.to_tunnel is not None:
            opened.to_tunnel.close()
        self._withdraw(opened.attempt, {opened.name})

    def _can_serve(self, attempt: Attempt) -> bool:
        return attempt.name in self._state.attempts and not (attempt.record.final or attempt.node.record.lost)

    def _withdraw(self, attempt: Attempt, names: set[str]) -> None:
        if names and self._can_serve(attempt):
            with contextlib.suppress(StoreError):  # `tend` tries again
                rest = {name: kind for name, kind in attempt.streams.items() if name not in names}
                self._state.attempts.amend(attempt, streams=rest or None)
                attempt.wake_hook_for_streams()

    # On the thread of a connection.

    def serve_process(self, opened: OpenStream) -> None:
        """Returns when the stream's process on the bridge is gone."""
        opened.to_process.start()
        self._note_activity()
        for packet in stream.receive_packets(opened.connection):
            if opened.uses_tunnel and (outlet := opened.to_tunnel) is not None:
                outlet.put(packet)
            else:
                opened.to_files.put(packet)
                self._note_activity()

    def tunnel_end(self) -> socket.socket:
        """What a node's connection through a tunnel leads to. It begins with a stream's name, which is a secret."""
        ours, theirs = socket.socketpair()
        threading.Thread(target=self._serve_tunnel, args=(ours,), daemon=True).start()
        return theirs

    def _serve_tunnel(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_RETURN_TIME)
            if (opened := self._streams.get(tunnel.read_line(connection))) is None:
                return
            tunnel.send_line(connection, tunnel.OK)
            connection.settimeout(None)
            with contextlib.closing(_Outlet(connection)) as outlet:
                earlier, opened.to_tunnel = opened.to_tunnel, outlet
                if earlier is not None:
                    earlier.close()
                outlet.start()
                for packet in stream.receive_packets(connection):
                    opened.uses_tunnel = True
                    opened.to_process.put(packet)
            if opened.to_tunnel is outlet:
                opened.to_tunnel, opened.uses_tunnel = None, False
                self._note_activity()

    def _note_activity(self) -> None:
        self._active = self._state.clock()
        self._work.set()

    # On the relay's own thread, which sleeps while the site has no streams.

    def run(self) -> None:
        while True:
            delay = layout.poll_delay(self._state.clock() - self._active, SLOWEST_TICK)
            self._work.wait(delay if self._streams or self._closed else None)
            self._work.clear()
            try:
                with self._rendezvous.polling_session() as directory:
                    self.tick(directory)
            except (LinkDown, OSError):  # the exchange logs why
                time.sleep(SLOWEST_TICK)

    def tick(self, directory: Storage) -> None:
        streams, closed = self._streams.copy(), [*self._closed]
        directory.write_files(
            {
                f"{opened.node.data}/{name}.{secrets.token_hex(8)}": packet
                for name, opened in streams.items()
                for packet in opened.to_files.take()
            }
        )
        wanted, done, budget = {}, [], _MAX_READ
        for name, size in _listing(directory, layout.STREAMS).items():
            path, (owner, *suffixes) = f"{layout.STREAMS}/{name}", name.split(".")
            if owner not in self._streams or not 0 <= size <= stream.MAX_PACKET:
                done.append(path)
            elif owner in streams and len(suffixes) == 1 and budget > 0:  # with more, it is being written
                wanted[path], budget = size, budget - size
        for path, packet in directory.read_files(wanted).items():
            opened = streams[path.partition("/")[2].partition(".")[0]]
            opened.uses_tunnel, self._active = False, self._state.clock()
            opened.to_process.put(packet)
        for opened in closed:
            unread = [name for name in _listing(directory, opened.node.data) if name.startswith(f"{opened.name}.")]
            done += [f"{opened.node.data}/{name}" for name in unread]
        directory.remove([*wanted, *done])
        for _ in closed:
            self._closed.popleft()


def _listing(directory: Storage, folder: str) -> dict[str, int]:
    """A node makes the folder for its first packet, and its own goes with its allocation."""
    with contextlib.suppress(OSError):
        return directory.list(folder, _MAX_LISTING)
    return {}
