"""Structure-aware fuzzing, as docs/testbed.md describes. A case's number is its seed, and decides all of its input."""

import itertools
import json
import os
import random
import stat
import time
import typing
import zlib

import pytest

from condor_hooks.common import codec

_FEWEST_CASES = 40  # On a busy machine too, a run gets this far.
_NUMBERS = [0, 1, 2, 255, 256, 511, 512, 2**16, 2**31 - 1, 2**31, 2**32, 2**40, 10**18, 2**62]
_NO_NUMBERS = [-1, 2**62 + 1, 10**400, float("nan"), float("inf"), -0.0, 5e-324, 0.5]
_TEXTS = [
    *("", " ", ".", "..", "/", "../", "/..", "//", "~", "-", "*", "0", "-1", "9" * 30, "٣", "²", "é", "\U0001f600"),
    *("\n", "\r", "\0", "\t", "\x1b[2J", "\x85", "\u2028", "\udc80", "\ud800", "\\", '"', "'", "%s", "%", "{}", "="),
    *("$(INJECTED)", "\nINJECTED = 1\n", "\n@end\n", '"; INJECTED = "', "x" * 255, "x" * 256, "é" * 127, "x" * 5000),
]
_WRONG_TYPES = [None, True, 1, "x", [], {}, [[]], {"x": {}}]


def fuzzed(test):
    """Gives a test the argument `cases`, which lasts for a second, and with --release for a minute too."""
    lengths = [pytest.param(1, id="second"), pytest.param(60, id="minute", marks=pytest.mark.release)]
    return pytest.mark.parametrize("cases", lengths, indirect=True)(test)


class Cases:
    def __init__(self, first, seconds):
        self._first, self._seconds, self.number = first, seconds, None
        self.words = []  # Texts that mean something to this parser.
        self._reached = set()

    def __iter__(self):
        end = time.monotonic() + self._seconds
        for number in itertools.count(self._first):
            if number >= self._first + _FEWEST_CASES and time.monotonic() > end:
                return
            self.number = number
            yield Case(number, self.words)

    def reach(self, outcome):
        self._reached.add(outcome)

    def expect(self, *outcomes):
        """A target whose input has fallen behind its parser would pass, since all of that input is refused."""
        assert self._first or {*outcomes} <= self._reached


class Case(random.Random):
    def __new__(cls, *_):  # Before Python 3.11 the base class takes only a seed here.
        return super().__new__(cls)

    def __init__(self, number, words):
        super().__init__(number)
        self._words = words
        self._rate = self.choice([0.02, 0.05, 0.2, 0.5])

    def sometimes(self, weight=1):
        """Some cases are almost right, and others are wrong all over."""
        return self.random() < self._rate * weight

    def text(self):
        parts = [self.choice(self.choice([_TEXTS, self._words or _TEXTS])) for _ in range(self.choice([1, 1, 2, 4]))]
        return "".join(parts)

    def near(self, text):
        """Mostly this text, and sometimes another, or this with something put into it."""
        if not self.sometimes():
            return text
        cut = self.choice([0, len(text), self.randint(0, len(text))])
        return self.choice([self.text(), text[:cut] + self.text() + text[cut:]])

    def garble(self, data):
        data = bytearray(data)
        for _ in range(self.randint(1, 4)):
            start = self.randint(0, len(data))
            end = start + self.choice([0, 1, 1, 8, 512, len(data)])
            pieces = [b"", self.randbytes(min(end - start, 512)), encoded(self.text()), data[start:end] * 2]
            data[start:end] = self.choice(pieces)
        return bytes(data)

    def json(self, record):
        """A record's JSON with changes. They follow its annotations, so a new field is fuzzed without further ado."""
        data = json.dumps(self._vary(type(record), record)).encode()
        return self.garble(data) if self.sometimes(0.1) else data

    def sealed(self, record):
        body = self.json(record)
        data = b"condor-hooks %d %d %08x\n%s" % (codec.VERSION, len(body), zlib.crc32(body), body)
        return self.garble(data) if self.sometimes(0.1) else data

    def _vary(self, kind, value):
        """Where the value is None, one is made up."""
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if self.sometimes(0.005):
            return self.choice(_WRONG_TYPES + _NO_NUMBERS)
        if origin is typing.Union:
            return None if (value is None) != self.sometimes() else self._vary(arguments[0], value)
        if hasattr(kind, "_fields"):
            given = zip(kind.__annotations__.items(), value or itertools.repeat(None))
            fields = {name: self._vary(inner, item) for (name, inner), item in given if not self.sometimes(0.005)}
            return {**fields, self.text(): 1} if self.sometimes(0.005) else fields
        if origin in (list, dict):
            items = [*(value.items() if isinstance(value, dict) else (("", item) for item in value or ()))]
            items = [item for item in items if not self.sometimes(0.3)]
            while len(items) < 5 and (self.sometimes() or (value is None and self.random() < 0.5)):
                items.append((self.text(), self.choice([(None, None), *items])[1]))
            varied = [(name, self._vary(arguments[-1], item)) for name, item in items]
            return dict(varied) if origin is dict else [item for _, item in varied]
        if kind is str:
            return self.text() if value is None else self.near(value)
        if value is not None and not self.sometimes():
            return value
        return self.random() < 0.5 if kind is bool else kind(self.choice(_NUMBERS))


def encoded(text):
    return text.encode("utf-8", "surrogatepass")


def survey(folder, without=None):
    """The mode of all that lies below a folder, and each plain file's content."""
    found = {}
    for entry in os.scandir(folder):
        if entry.path != str(without):
            mode = entry.stat(follow_symlinks=False).st_mode
            found[entry.path] = mode, _content(entry.path, mode)
            found.update(survey(entry.path, without) if stat.S_ISDIR(mode) else {})
    return found


def _content(path, mode):
    if not (stat.S_ISREG(mode) and mode & stat.S_IRUSR):
        return b""
    with open(path, "rb") as file:
        return file.read()
