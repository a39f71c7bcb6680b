"""What passes through a tunnel: a line each way, and then the service's bytes in frames.

The node says a password and a service's name, and the bridge answers with its own password or the reason why not.
So one forwarded port serves all services, leads nowhere else, and is of no use to other users of its host.
"""

import contextlib
import hmac
import socket
import struct
import threading
from typing import Callable, Iterator, NamedTuple

PRIMARY, BACKUP = TUNNEL_NAMES = ("primary", "backup")
FRONTIER, CVMFS = "frontier", "cvmfs"
PULSE = "-"  # A node asks for this in place of a service to ping the bridge, which returns each byte.
STREAM = "+"  # It asks for this to have the packets of one stream carried.
OK = "ok"
LOOPBACK = "127.0.0.1"
_MAX_LINE = 500
_LENGTH = struct.Struct("!H")
_MAX_FRAME = 0xFFFF


class Passwords(NamedTuple):
    node: str
    bridge: str


def node_name(key: str) -> str:
    """What a node's password begins with, before a dot. It is no secret."""
    return _derive(key, "name")


def passwords(key: str, salt: str) -> Passwords:
    """They hold for one opening of one tunnel. Once its port is closed, any user can listen there and hear a node."""
    return Passwords(node_name(key) + "." + _derive(key, "node " + salt), OK + " " + _derive(key, "bridge " + salt))


def _derive(key: str, purpose: str) -> str:
    return hmac.new(key.encode(), purpose.encode(), "sha256").hexdigest()[:32]


def send_line(connection: socket.socket, line: str) -> None:
    connection.sendall(line.encode("ascii", "replace")[: _MAX_LINE - 1] + b"\n")


def read_line(connection: socket.socket) -> str:
    """One line, and not a byte of what follows it."""
    line = b""
    while not line.endswith(b"\n"):
        ahead = connection.recv(_MAX_LINE - len(line), socket.MSG_PEEK) if len(line) < _MAX_LINE else b""
        if not ahead:
            raise ConnectionError("the other end has closed")
        line += connection.recv(ahead.find(b"\n") + 1 or len(ahead))
    return line.decode("ascii", "replace").strip()


def splice(
    peer: socket.socket, tunnel: socket.socket, count: Callable[[int], None] = lambda size: None, framed: bool = True
) -> None:
    """Copy both ways between a job or a server, and a tunnel, until both ways have ended.

    ssh makes a broken connection look like a finished one. So only an empty frame ends the data, and without
    that the peer's connection is reset when the caller closes it. Agents of the first release have no frames.
    """
    broken = threading.Event()

    def copy(pieces: Iterator[bytes], target: socket.socket, in_frames: bool) -> None:
        try:
            for data in pieces:
                count(len(data))
                target.sendall(frame(data) if in_frames else data)
            if in_frames:
                target.sendall(frame(b""))
            else:
                target.shutdown(socket.SHUT_WR)
        except OSError:
            broken.set()
            hang_up(tunnel)
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RD)  # This wakes the other thread, and tells the peer nothing.

    reset_on_close(peer)
    peer.settimeout(None)
    tunnel.settimeout(None)
    incoming = _frames(tunnel) if framed else _pieces(tunnel)
    back = threading.Thread(target=copy, args=(incoming, peer, False), daemon=True)
    back.start()
    copy(_pieces(peer), tunnel, framed)
    back.join()
    reset_on_close(peer, broken.is_set())


def frame(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _pieces(connection: socket.socket) -> Iterator[bytes]:
    return iter(lambda: connection.recv(_MAX_FRAME), b"")


def _frames(connection: socket.socket) -> Iterator[bytes]:
    with connection.makefile("rb") as stream:

        def exactly(size: int) -> bytes:
            data = stream.read(size)
            if len(data) < size:
                raise ConnectionError("the tunnel has broken")
            return data

        yield from iter(lambda: exactly(_LENGTH.unpack(exactly(_LENGTH.size))[0]), b"")


def reset_on_close(connection: socket.socket, reset: bool = True) -> None:
    """Have the other side see an error in place of the data's end, even if this process is killed."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


def hang_up(connection: socket.socket) -> None:
    """Unlike close, this wakes a thread that waits on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def ask_proxy(connection: socket.socket, url: str, framed: bool = False) -> str:
    """What is wrong with the HTTP proxy at the other end. Without a URL, any answer in HTTP will do."""
    host = url.split("/")[2] if url else "localhost"
    request = "%s HTTP/1.0\r\nHost: %s\r\n\r\n" % ("GET " + url if url else "OPTIONS *", host)
    connection.sendall(frame(request.encode("ascii")) if framed else request.encode("ascii"))
    answer = b""
    for piece in _frames(connection) if framed else _pieces(connection):
        answer += piece
        if b"\n" in answer or len(answer) > _MAX_LINE:
            break
    else:
        raise ConnectionError("the other end has closed")
    status = answer.partition(b"\n")[0].decode("ascii", "replace").strip()
    if not status.startswith("HTTP/"):
        return "the answer is not HTTP: check SQUIDS"
    if url and not status.partition(" ")[2].startswith("2"):
        return "the squid answers PROBE_URL with %s" % status.partition(" ")[2][:60]
    return ""
