"""Job and machine ads as the starter writes them, and the syntaxes of arguments and environments."""

from __future__ import annotations

import re
from typing import Any

import classad2

from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of, text_of

_WORD = re.compile(r"(?:'(?:[^']|'')*'|[^'\s])+|'", re.ASCII)
_REMAP = re.compile(r"(?:^|;)((?:[^=;]|(?<=\\)=)*?)(?<!\\)=((?:\\;|[^;])*)")


class Ad:
    """An ad whose strings may hold any bytes. The bindings insist on UTF-8, so they are given Latin-1."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        # parseOne leaks in older bindings, which does no harm in the short processes that use this class.
        self._ad = classad2.parseOne(data.decode("latin-1"), classad2.ParserType.Old)

    @classmethod
    def read(cls, path: str) -> Ad:
        with open(path, "rb") as source:
            return cls(source.read())

    def has(self, name: str) -> bool:
        return name in self._ad

    def text(self, name: str) -> str | None:
        value = self._value(name)
        return text_of(value.encode("latin-1")) if isinstance(value, str) else None

    def number(self, name: str) -> int | None:
        value = self._value(name)
        return int(value) if type(value) in (int, float) else None

    def flag(self, name: str, default: bool) -> bool:
        value = self._value(name)
        return bool(value) if type(value) in (bool, int) else default

    def holds(self, expression: str) -> bool:
        return classad2.ExprTree(expression).eval(self._ad) is True

    def version(self, name: str) -> tuple[int, ...]:
        """The numbers in a $CondorVersion, or none."""
        found = re.search(r"(\d+)\.(\d+)\.(\d+)", self.text(name) or "")
        return tuple(map(int, found.groups())) if found else ()

    def files(self, name: str) -> list[str] | None:
        listed = self.text(name)
        return None if listed is None else [entry.strip() for entry in listed.split(",") if entry.strip()]

    def replaced(self, name: str, text: str) -> bytes:
        """The ad's file, with one string attribute changed."""
        line = bytes_of(f'{name} = "{text}"')
        return re.sub(rb"(?im)^%s = .*$" % name.encode(), lambda _: line, self.data)

    def _value(self, name: str) -> Any:
        try:
            return self._ad.eval(name)
        except KeyError:
            return None


def arguments(job: Ad, program: str = "") -> list[str]:
    """Those of the job itself, or with "Pre" or "Post" those of its script."""
    new_syntax = job.text(f"{program}Arguments")
    if new_syntax is not None:
        return split_words(new_syntax)
    return re.findall(r"[^ \t\r\n]+", job.text(f"{program}Args") or "")


def environment(job: Ad, program: str = "") -> dict[str, str]:
    new_syntax = job.text(f"{program}Environment")
    if new_syntax is not None:
        entries = split_words(new_syntax)
    else:
        delimiter = (job.text("EnvDelim") or ";")[0]
        entries = [entry.lstrip() for entry in (job.text(f"{program}Env") or "").split(delimiter)]
    pairs = [entry.partition("=") for entry in entries if entry]
    for name, equals, _ in pairs:
        if not name or not equals:
            raise Error(f"The job's environment has an entry that is not NAME=value: {name!r}")
    return {name: value for name, _, value in pairs}


def remaps(job: Ad) -> dict[str, str]:
    """NAME = TARGET; ... A backslash escapes only the sign that would end the part, and the first rule counts."""
    rules: dict[str, str] = {}
    for name, target in _REMAP.findall(re.sub(r"[\t\n]", "", job.text("TransferOutputRemaps") or "")):
        rules.setdefault(name.replace("\\=", "=").strip(" \r"), target.replace("\\;", ";").strip(" \r"))
    return rules


def split_words(text: str) -> list[str]:
    """HTCondor's new syntax: white space separates, single quotes group, and a doubled quote stands for one."""
    words = _WORD.findall(text)
    if "'" in words:
        raise Error(f"Unbalanced quote in the job's arguments or environment: {text[:200]}")
    return [re.sub(r"'((?:[^']|'')*)'", lambda part: part.group(1).replace("''", "'"), word) for word in words]
