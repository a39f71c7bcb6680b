"""One job's ad in a history. Only what is asked for is parsed, since the bindings take a millisecond for a whole ad."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from typing import Union

Value = Union[str, bool, int, float, None]
_NAME = re.compile(rb"[a-z_]\w*")
_ONCE = (b"\nclusterid = ", b"\nglobaljobid = ", b"\njobstatus = ")
_WORDS: dict[bytes, Value] = {b"true": True, b"false": False, b"undefined": None}
_WORTH_CACHING = 2000


class Record:
    """Names are given as bytes in lower case. A value that is undefined or an error is None."""

    __slots__ = ("_folded", "_text")

    def __init__(self, lines: bytes) -> None:
        self._text = b"\n%s\n" % lines
        self._folded = self._text.lower()

    def is_whole(self) -> bool:
        """After a crash or a full disk, the schedd appends the next ad to a part of one, or to zeros."""
        return b"\0" not in self._text and all(self._folded.count(name) == 1 for name in _ONCE)

    def source(self, name: bytes) -> bytes | None:
        """An attribute's expression, as it is written."""
        start = self._folded.rfind(b"\n%s = " % name)
        if start < 0:
            return None
        start += len(name) + 4
        return self._text[start : self._text.index(b"\n", start)]

    def value(self, name: bytes) -> Value:
        source = self.source(name)
        if source is None:
            return None
        if source[:1] == source[-1:] == b'"' and source.count(b'"') == 2:  # a backslash escapes only a quote
            return source[1:-1].decode(errors="replace")
        if source in _WORDS:
            return _WORDS[source]
        if source.isdigit() and len(source) < 19:
            return int(source)
        if source.replace(b".", b"", 1).isdigit():
            return _plain(float(source))
        return self.evaluate(source)

    def number(self, *names: bytes) -> float | None:
        """The first of these attributes that is a plausible count or time. A job's owner can set them to anything."""
        for name in names:
            found = self.value(name)
            if isinstance(found, (int, float)) and 0 <= found < 1e11:
                return float(found)
        return None

    def evaluate(self, expression: bytes) -> Value:
        """Evaluate in an ad with just the attributes that are needed. Many jobs share such an ad."""
        lines, seen, pending = [b"_result = " + expression], set(), [expression]
        while pending:
            for name in _NAME.findall(pending.pop().lower()):
                if name not in seen:
                    seen.add(name)
                    if (source := self.source(name)) is not None:
                        lines.insert(0, b"%s = %s" % (name, source))
                        pending += [] if source[:1] == b'"' and source.count(b'"') == 2 else [source]
        ad = b"\n".join(lines)
        return (_result if len(ad) < _WORTH_CACHING else _result.__wrapped__)(ad)


@functools.lru_cache(maxsize=1024)
def _result(text: bytes) -> Value:
    from condor_hooks.condor import ads  # Most reports never need classad2.

    return _plain(ads.value(ads.parse_ad(text.decode("latin-1")), "_result"))


def _plain(found: object) -> Value:
    if isinstance(found, float):
        return found if math.isfinite(found) else None
    if found is None or isinstance(found, (str, int)):
        return found
    if isinstance(found, list):
        return "{" + ", ".join(str(_plain(item)) for item in found) + "}"
    with contextlib.suppress(UnicodeError):
        return " ".join(str(found).encode("latin-1").decode(errors="replace").split())
    return None
