"""Reads a file that an administrator has named, which may be a pipe or a device that never ends."""

from __future__ import annotations

import codecs
import errno
import os
import select
import time

LIMIT = 1 << 20
_SECONDS = 10


def read(path: str) -> tuple[str, bool]:
    """The start of the text, without a byte-order mark and with Unix line ends, and whether that is all of it."""
    content, deadline = bytearray(), time.monotonic() + _SECONDS
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        while len(content) <= LIMIT:
            if not select.select([file], [], [], max(0, deadline - time.monotonic()))[0]:
                raise OSError(errno.ETIMEDOUT, f"it has not ended within the limit of {_SECONDS} s")
            if not (chunk := file.read(LIMIT + 1 - len(content))):
                break
            content += chunk
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return content.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n"), len(content) <= LIMIT
