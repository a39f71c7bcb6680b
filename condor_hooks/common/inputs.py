"""Reads a file that a person has named. It may come from Windows, or be a pipe or a device that never ends."""

import codecs
import errno
import os
import re
import select
import time
from typing import Iterable, Iterator, Tuple

from condor_hooks.common.text import bytes_of, text_of

LIMIT = 1 << 20
PATIENCE = 10  # seconds
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # Windows PowerShell's > writes UTF-16.


def read_text(path: str) -> str:
    """All of a small file, as `normalised` makes it. Raises OSError, also for one that is too long or too slow."""
    text, is_whole = read_start(path)
    if not is_whole:
        raise OSError(errno.EFBIG, "it is longer than the limit of %d MiB" % (LIMIT >> 20))
    return text


def read_start(path: str) -> Tuple[str, bool]:
    """The text up to the limit, and whether that is all of it."""
    content = _start(path)
    return text_of(b"".join(normalised([content]))), len(content) <= LIMIT


def has_mark(path: str) -> bool:
    """Whether the file starts with a byte-order mark."""
    return _start(path).startswith((codecs.BOM_UTF8, *_UTF16_MARKS))


def _start(path: str) -> bytes:
    content, deadline = bytearray(), time.monotonic() + PATIENCE
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        while len(content) <= LIMIT:
            if not select.select([file], [], [], max(0, deadline - time.monotonic()))[0]:
                raise OSError(errno.ETIMEDOUT, "it has not ended within the limit of %d s" % PATIENCE)
            chunk = file.read(LIMIT + 1 - len(content))
            if not chunk:
                break
            content += chunk
    return bytes(content)


def normalised(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The same text in UTF-8, with Unix line ends, and without a byte-order mark at the start of any line.

    Files that were joined have such marks in the middle. Each block yields one, and there is one more at the end.
    """
    decoder, held, line_end = None, b"", b"\n"
    for number, block in enumerate(blocks):
        if number == 0 and block.startswith(_UTF16_MARKS):
            decoder = codecs.getincrementaldecoder("utf-16")("replace")
        text = line_end + held + (bytes_of(decoder.decode(block)) if decoder else block)
        unfinished = re.search(rb"(\r{1,2}|\xef\xbb?)\Z", text[-2:])
        held = unfinished.group() if unfinished else b""
        text = text[: len(text) - len(held)]
        if b"\r" in text:
            text = text.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")  # A file may have been converted twice.
        text = text.replace(b"\n" + codecs.BOM_UTF8, b"\n")
        yield text[len(line_end) :]
        line_end = b"\n" * text.endswith(b"\n")
    yield held.rstrip(b"\r")
