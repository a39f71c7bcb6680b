"""What passes through a tunnel: a line each way, and then the service's own bytes.

The node says its key and a service's name, and the bridge answers OK or the reason why not. So one forwarded
port serves all services, leads nowhere else, and is of no use to other users of the login host.
"""

import contextlib
import socket
import threading
from typing import Callable

PRIMARY, BACKUP = TUNNEL_NAMES = ("primary", "backup")
FRONTIER, CVMFS = "frontier", "cvmfs"
PULSE = "-"  # A node asks for this in place of a service to ping the bridge, which returns each byte.
OK = "ok"
LOOPBACK = "127.0.0.1"
_MAX_LINE = 500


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


def splice(first: socket.socket, second: socket.socket, count: Callable[[int], None] = lambda size: None) -> None:
    """Copy both ways until both have ended."""

    def copy(source: socket.socket, target: socket.socket) -> None:
        try:
            for data in iter(lambda: source.recv(1 << 16), b""):
                count(len(data))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
        except OSError:
            hang_up(source)
            hang_up(target)

    first.settimeout(None)
    second.settimeout(None)
    back = threading.Thread(target=copy, args=(second, first), daemon=True)
    back.start()
    copy(first, second)
    back.join()


def hang_up(connection: socket.socket) -> None:
    """Unlike close, this wakes a thread that waits on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def ask_proxy(connection: socket.socket, url: str) -> str:
    """What is wrong with the HTTP proxy at the other end. Without a URL, any answer in HTTP will do."""
    host = url.split("/")[2] if url else "localhost"
    request = "%s HTTP/1.0\r\nHost: %s\r\n\r\n" % ("GET " + url if url else "OPTIONS *", host)
    connection.sendall(request.encode("ascii"))
    status = read_line(connection)
    if not status.startswith("HTTP/"):
        return "the answer is not HTTP: check SQUIDS"
    if url and not status.partition(" ")[2].startswith("2"):
        return "the squid answers PROBE_URL with %s" % status.partition(" ")[2][:60]
    return ""
