"""Which user is at the other end of a TCP connection on loopback. SO_PEERCRED tells that only for Unix sockets."""

import contextlib
import socket
import struct
from typing import Optional, Tuple

_Address = Tuple[str, int]
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL = 0xFFFFFFFF
_LOOPBACK_INTERFACE = 1
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_ANSWER = struct.Struct("=4x4s56xII")  # The ports, the uid and the inode of an inet_diag_msg.
_MAPPED = bytes(10) + b"\xff\xff"


class PeerFinder:
    """Asks the kernel for the one socket. A kernel without the module tcp_diag can only list them all."""

    def __init__(self) -> None:
        self._find = _ask_kernel
        with socket.socket() as listener, socket.socket() as client:
            listener.bind(("127.0.0.1", 0))
            listener.listen(1)
            client.connect(listener.getsockname())
            if _ask_kernel(client.getsockname(), client.getpeername()) is None:
                self._find = _search_proc

    def uid(self, connection: socket.socket) -> Optional[int]:
        """None if the client has closed its socket, because the kernel then forgets whose it was."""
        try:
            return self._find(connection.getpeername(), connection.getsockname())
        except OSError:
            return None


def _ask_kernel(client: _Address, server: _Address) -> Optional[int]:
    """A query for IPv4 also finds an IPv6 socket that has connected to a mapped address."""
    ports = struct.pack("!HH", client[1], server[1])
    addresses = b"".join(socket.inet_aton(host).ljust(16, b"\0") for host, _ in (client, server))
    request = struct.pack("=BB2xI", socket.AF_INET, socket.IPPROTO_TCP, _ALL) + ports + addresses
    request += struct.pack("=III", _LOOPBACK_INTERFACE, _ALL, _ALL)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
            kernel.send(header + request)
            answer = kernel.recv(4096)
    except OSError:
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    found, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # If the connection is gone, the kernel describes whatever listens on the client's port.
    return int(uid) if found == ports and inode else None


def _search_proc(client: _Address, server: _Address) -> Optional[int]:
    for table, prefix in (("tcp", b""), ("tcp6", _MAPPED)):
        wanted = [_as_in_proc(prefix + socket.inet_aton(host), port) for host, port in (client, server)]
        with contextlib.suppress(FileNotFoundError), open("/proc/net/" + table) as lines:
            for fields in map(str.split, lines):
                if fields[1:3] == wanted and fields[9] != "0":
                    return int(fields[7])
    return None


def _as_in_proc(address: bytes, port: int) -> str:
    return "".join("%08X" % word for (word,) in struct.iter_unpack("=I", address)) + ":%04X" % port
