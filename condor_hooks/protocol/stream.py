"""A stream: bytes both ways between a process on the bridge and one job on its node.

Only its two ends have state. What lies between them carries packets, as files or through a tunnel, and may lose,
repeat or reorder any. So a stream outlasts a lost link, a lost tunnel and a restart of the bridge daemon.
"""

import contextlib
import socket
import struct
import threading
import time
import zlib
from typing import Callable, Dict, Iterator, NamedTuple, Optional, Tuple

# What a stream is for.
SHELL, SFTP, CHIRP = KINDS = ("shell", "sftp", "chirp")
MAX_STREAMS = 16  # For one job.
MAX_DATA = 256 << 10  # In one packet.
WINDOW = 4 << 20  # The most that an end sends before the other has read it.
_CHECKSUM, _HEADER, _LENGTH = struct.Struct("!I"), struct.Struct("!QQ?"), struct.Struct("!I")
MAX_PACKET = _CHECKSUM.size + _HEADER.size + MAX_DATA
_MAX_EARLY = 512  # Packets that are kept because they have overtaken another.
_PACE = 0.02  # After a packet that was not full. Each may become a file, and a terminal's output comes in crumbs.
_PROBE = 4096
_ACK_DELAY = 0.5  # An answer usually comes sooner, and takes the acknowledgement along.
_FIRST_RETRY, _LAST_RETRY = 3.0, 20.0


class Packet(NamedTuple):
    """Offsets count bytes from the stream's start, and its end as one more."""

    acknowledged: int  # How much of the other direction has been read.
    offset: int
    is_last: bool
    data: bytes

    def encode(self) -> bytes:
        body = _HEADER.pack(self.acknowledged, self.offset, self.is_last) + self.data
        return _CHECKSUM.pack(zlib.crc32(body)) + body

    @staticmethod
    def decode(packet: bytes) -> Optional["Packet"]:
        """None if it is damaged."""
        body = packet[_CHECKSUM.size :]
        if len(body) < _HEADER.size or len(packet) > MAX_PACKET or _CHECKSUM.unpack_from(packet)[0] != zlib.crc32(body):
            return None
        acknowledged, offset, is_last = _HEADER.unpack_from(body)
        return Packet(acknowledged, offset, is_last, body[_HEADER.size :])


class Stream:
    """One end. Its user calls `read`, `write` and `finish`, and the threads that carry its packets call the rest."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._changed = clock, threading.Condition()
        self.problem = ""  # Why it has been aborted.
        self._outgoing = bytearray()  # From `_acknowledged` on.
        self._acknowledged = self._sent = self._written = 0
        self._is_finished = self._is_probing = False
        self._retry_delay, self._retry_at = _FIRST_RETRY, 0.0
        self._incoming = bytearray()  # From `_read` on.
        self._early: Dict[int, Packet] = {}
        self._read = self._reported = 0
        self._has_ended = self.is_awaited = False  # The latter while `read` waits.
        self._report_at: Optional[float] = None

    @property
    def is_readable(self) -> bool:
        """Whether `read` would return at once."""
        return bool(self._incoming or self._has_ended or self.problem)

    def write(self, data: bytes) -> None:
        """It waits while the other end is a window behind. Raises ConnectionError once the stream is aborted."""
        with self._changed:
            self._changed.wait_for(lambda: self.problem or len(self._outgoing) < WINDOW)
            if self.problem or self._is_finished:
                raise ConnectionError(self.problem or "the stream has been finished")
            self._outgoing += data
            self._written += len(data)
            self._changed.notify_all()

    def finish(self) -> None:
        """End our direction."""
        with self._changed:
            self._written += not self._is_finished
            self._is_finished = True
            self._changed.notify_all()

    def read(self, size: int) -> bytes:
        """At most so many bytes, and none only at the end. Raises ConnectionError if the stream was aborted first."""
        with self._changed:
            self.is_awaited = True
            self._changed.wait_for(lambda: self.is_readable)
            self.is_awaited = False
            if not (self._incoming or self._has_ended):
                raise ConnectionError(self.problem)
            data = bytes(self._incoming[:size])
            del self._incoming[:size]
            self._read += len(data)
            self._report_within(0 if self._read - self._reported >= WINDOW // 4 else _ACK_DELAY)
            return data

    def abort(self, reason: str) -> None:
        with self._changed:
            self.problem = self.problem or reason
            self._changed.notify_all()

    def wait_for_abort(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.problem)

    def accept(self, encoded: bytes) -> None:
        """Take in a packet, which may be damaged or forged."""
        packet = Packet.decode(encoded)
        if packet is None or packet.acknowledged > self._written:
            return
        with self._changed:
            if packet.acknowledged > self._acknowledged:
                del self._outgoing[: packet.acknowledged - self._acknowledged]
                self._acknowledged, self._sent = packet.acknowledged, max(self._sent, packet.acknowledged)
                self._is_probing, self._retry_delay = False, _FIRST_RETRY
                self._retry_at = self._clock() + _FIRST_RETRY
            if (packet.data or packet.is_last) and packet.offset + len(packet.data) <= self._read + WINDOW:
                self._take_data(packet)
            self._changed.notify_all()

    def repeat(self) -> None:
        """Packets now take another way, and those on the earlier one may be lost."""
        with self._changed:
            self._sent, self._is_probing, self._retry_delay = self._acknowledged, False, _FIRST_RETRY
            self._report_within(0)

    def packets(self) -> Iterator[bytes]:
        """Each as it becomes due, until the stream is aborted."""
        while True:
            with self._changed:
                packet = self.due_packet()
                while packet is None and not self.problem:
                    times = [self._report_at, self._retry_at if self._sent > self._acknowledged else None]
                    self._changed.wait(min((at - self._clock() for at in times if at is not None), default=None))
                    packet = self.due_packet()
            if packet is None or self.problem:
                return
            yield packet
            if len(packet) < MAX_PACKET:
                time.sleep(_PACE)

    def due_packet(self) -> Optional[bytes]:
        with self._changed:
            now = self._clock()
            if self._sent > self._acknowledged and now >= self._retry_at:
                # The other end may be away for hours, so only a little is repeated until it answers.
                self._sent, self._is_probing = self._acknowledged, True
                self._retry_delay = min(2 * self._retry_delay, _LAST_RETRY)
            start = self._sent - self._acknowledged
            data = bytes(self._outgoing[start : min(start + MAX_DATA, _PROBE if self._is_probing else WINDOW)])
            is_last = self._is_finished and self._sent + len(data) + 1 == self._written
            if not (data or is_last or (self._report_at is not None and now >= self._report_at)):
                return None
            if start == 0:
                self._retry_at = now + self._retry_delay
            self._reported, self._report_at = self._read + (self._has_ended and not self._incoming), None
            packet = Packet(self._reported, self._sent, is_last, data)
            self._sent += len(data) + is_last
            return packet.encode()

    def _take_data(self, packet: Packet) -> None:
        waiting = [packet, *self._early.values()]
        self._early, room = {}, WINDOW
        for found in sorted(waiting, key=lambda found: found.offset):
            known = self._read + len(self._incoming) - found.offset
            if known < 0 and len(self._early) < _MAX_EARLY and len(found.data) <= room:
                self._early[found.offset], room = found, room - len(found.data)
            elif 0 <= known <= len(found.data) and not self._has_ended:
                self._incoming += found.data[known:]
                self._has_ended = found.is_last
        self._report_within(_ACK_DELAY)  # Also for a repeated one, as our last acknowledgement may have been lost.

    def _report_within(self, seconds: float) -> None:
        due = self._clock() + seconds
        self._report_at = due if self._report_at is None else min(due, self._report_at)
        self._changed.notify_all()


def send_packet(connection: socket.socket, packet: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(packet)) + packet)


def receive_packets(connection: socket.socket) -> Iterator[bytes]:
    """Until the connection ends, or brings what can be no packet."""
    with contextlib.suppress(OSError):
        while True:
            (size,) = _LENGTH.unpack(read_exactly(connection.recv, _LENGTH.size))
            if size > MAX_PACKET:
                return
            yield read_exactly(connection.recv, size)


def read_exactly(read: Callable[[int], bytes], size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        more = read(size - len(data))
        if not more:
            raise ConnectionError("the other end has closed")
        data += more
    return bytes(data)


def message(kind: int, body: bytes = b"") -> bytes:
    """What a stream's users tell each other. Written at once, it is not mixed with another thread's."""
    return bytes([kind]) + _LENGTH.pack(len(body)) + body


def read_message(read: Callable[[int], bytes], limit: int) -> Tuple[int, bytes]:
    header = read_exactly(read, 1 + _LENGTH.size)
    (size,) = _LENGTH.unpack(header[1:])
    if size > limit:
        raise ConnectionError("the other end has sent a message that is too long")
    return header[0], read_exactly(read, size)
