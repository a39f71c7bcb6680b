"""The pipe on which a waiting hook sleeps. Its lines are described in hook/hook.sh."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import termios
from collections.abc import Iterable
from pathlib import Path

from condor_hooks.protocol.layout import NodeId

WAKE = b"wake\n"
LOOK = b"out\n"  # At the slot's activity. To a hook of version 0.1.0 it means nothing.
_ESCAPES = [bytes([byte]) if bytes([byte]).isalnum() else b"\\0%03o" % byte for byte in range(256)]
_PIECE = 800  # Even when escaped, this many bytes fit into one atomic write.


def hook_folder(slots_dir: Path, node: NodeId, uid: int) -> Path:
    """The folder that belongs to one job's uid, and holds its FIFO."""
    return slots_dir / str(node) / "hooks" / str(uid)


def lines(verb: str, data: bytes) -> list[bytes]:
    return [
        b"%s %s\n" % (verb.encode(), b"".join(map(_ESCAPES.__getitem__, data[start : start + _PIECE])))
        for start in range(0, len(data), _PIECE)
    ]


def send(folder: Path, messages: Iterable[bytes] = ()) -> bool:
    """Write without waiting, and return whether a hook is there at all."""
    try:
        fifo = _open(folder)
    except OSError as error:
        # Our own shortage of descriptors or memory says nothing about the hook.
        return error.errno not in (errno.ENXIO, errno.ENOENT, errno.ELOOP)
    try:
        if not stat.S_ISFIFO(os.fstat(fifo).st_mode):
            return False
        with contextlib.suppress(OSError):  # All that a busy hook misses here is sent again.
            for message in messages:
                os.write(fifo, message)
        return True
    finally:
        os.close(fifo)


def has_unread(folder: Path) -> bool:
    """Whether the hook is too busy to have read its last lines."""
    with contextlib.suppress(OSError), open(_open(folder), "wb", buffering=0) as fifo:
        return any(fcntl.ioctl(fifo, termios.FIONREAD, bytes(4)))
    return False


def _open(folder: Path) -> int:
    return os.open(f"{folder}/bell", os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
