"""Stands in for the kernel's word on who calls the daemon's socket, since only root can give each hook a uid.

Only the daemon under test imports this. It is told the uid that a test has noted for the caller's session, or for the
name of the caller's socket. For any other caller it is told the truth.
"""

import contextlib
import os
import socket
import struct

_real_getsockopt = socket.socket.getsockopt


def _getsockopt(connection, level, option, *size):
    value = _real_getsockopt(connection, level, option, *size)
    if (level, option) != (socket.SOL_SOCKET, socket.SO_PEERCRED):
        return value
    pid, uid, gid = struct.unpack("iII", value)
    with contextlib.suppress(OSError):
        caller = os.path.basename(connection.getpeername()) or str(os.getsid(pid))
        with open(os.path.join(os.environ["LOOPBACK_FOLDER"], "callers", caller)) as note:
            uid = gid = int(note.read())
    return struct.pack("iII", pid, uid, gid)


socket.socket.getsockopt = _getsockopt
