"""The headers of GNU tar, for plain files and folders without owners or times.

They have the same bytes as those of `tarfile`, which takes longer for a header than the disk for a small file.
Its reader would also expand sparse files, and hold extended headers of any size in memory.
"""

import os
import re
from typing import NamedTuple, Optional

from condor_hooks.common.errors import Refused

BLOCK = 512
FILE, FOLDER, LONG_NAME = b"0", b"5", b"L"
_END = bytes(BLOCK)
_TAIL = (bytes(100) + b"ustar  \0").ljust(355, b"\0")  # It follows the type.
_TAIL_SUM = sum(_TAIL) + sum(b" " * 8)  # The checksum's own field counts as spaces.
_FIELDS = re.compile(rb"(.{100})([0-7]{7})\0.{16}(?:([0-7]{11})\0|\x80(.{11})).{12}([0-7]{6})\0 (.)", re.DOTALL)


class Header(NamedTuple):
    name: str
    kind: bytes
    mode: int
    size: int


def encode(header: Header) -> bytes:
    """A name that does not fit goes first, as a member of its own."""
    name = os.fsencode(header.name) + (b"/" if header.kind == FOLDER else b"")
    block = _block(name, header.kind, header.mode, header.size)
    if len(name) <= 100:
        return block
    return _block(b"././@LongLink", LONG_NAME, 0, len(name) + 1) + name.ljust(padded(len(name) + 1), b"\0") + block


def decode(block: bytes, long_name: Optional[bytes] = None) -> Optional[Header]:
    """None stands for the archive's end."""
    if block == _END:
        return None
    fields = _FIELDS.match(block)
    if fields is None or int(fields.group(5), 8) != sum(block) - sum(block[148:156]) + sum(b" " * 8):
        raise Refused("the archive has a malformed header")
    short_name, mode, octal_size, binary_size, _, kind = fields.groups()
    name = short_name.partition(b"\0")[0] if long_name is None else long_name.rstrip(b"\0")
    size = int(octal_size, 8) if octal_size else int.from_bytes(binary_size, "big")
    return Header(os.fsdecode(name.rstrip(b"/") if kind == FOLDER else name), kind, int(mode, 8), size)


def padded(size: int) -> int:
    return size + -size % BLOCK


def _block(name: bytes, kind: bytes, mode: int, size: int) -> bytes:
    length = b"%011o\0" % size if size < 8 << 30 else b"\x80" + size.to_bytes(11, "big")
    start = b"%s%07o\0%07o\0%07o\0%s%011o\0" % (name[:100].ljust(100, b"\0"), mode, 0, 0, length, 0)
    return b"%s%06o\0 %s%s" % (start, sum(start) + sum(kind) + _TAIL_SUM, kind, _TAIL)
