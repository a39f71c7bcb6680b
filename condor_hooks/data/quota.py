"""A disk quota, from what the usual commands print. All of them count in KiB."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_NUMBER = r"(\d{1,20})\*?"  # the star marks what is over its limit
_LIMITS = rf"{_NUMBER}\s+{_NUMBER}\s+{_NUMBER}\s+\S+"  # used, soft, hard, and the grace period
_DF = re.compile(r"\s\d+\s+(\d{1,20})\s+(\d{1,20})\s+\d+%\s+/")
_TABLE = re.compile(rf"^\s*\S*/\S*\s+{_LIMITS}\s+{_LIMITS}\s*$", re.MULTILINE)  # lfs quota, quota -wp
_DU = re.compile(r"^(\d{1,20})\t[^\d\s]", re.MULTILINE)
_PLAIN = re.compile(r"^ *(\d{1,20}) +(\d{1,20})(?: +(\d{1,20}) +(\d{1,20}))? *$", re.MULTILINE)


class Quota(NamedTuple):
    """A limit of 0 means no limit."""

    used_bytes: int
    limit_bytes: int = 0
    used_files: int = 0
    limit_files: int = 0


def parse(text: str) -> Quota | None:
    """If there are several quotas, such as the user's and the group's, those nearest to their limits count."""
    found = [*_gpfs(text), *_others(text)]
    if not found:
        return None
    used, limit = max((row[:2] for row in found), key=_nearness)
    return Quota(used << 10, limit << 10, *max((row[2:] for row in found), key=_nearness))


def free_bytes(text: str) -> int | None:
    """The room that `df -Pk` shows. A quota that the account's shell prints at login is not taken for it."""
    found = _DF.search(text)
    return int(found[2]) << 10 if found else None


def _nearness(pair: tuple[int, int]) -> tuple[bool, float]:
    used, limit = pair
    return bool(limit), used / (limit or 1)


def _gpfs(text: str) -> Iterator[tuple[int, int, int, int]]:
    """mmlsquota -Y names its fields in a header. What is in doubt counts against the quota."""
    names: list[str] = []
    for fields in (line.split(":") for line in text.splitlines() if line.startswith("mmlsquota:")):
        if "HEADER" in fields:
            names = fields
            continue
        row = {name: int(value) for name, value in zip(names, fields) if re.fullmatch(r"\d{1,20}", value)}
        if "blockUsage" in row:
            blocks, files = (
                (
                    row.get(f"{what}Usage", 0) + row.get(f"{what}InDoubt", 0),
                    row.get(f"{what}Quota") or row.get(f"{what}Limit", 0),
                )
                for what in ("block", "files")
            )
            yield (*blocks, *files)


def _others(text: str) -> Iterator[tuple[int, int, int, int]]:
    for row in _TABLE.findall(text):
        used, soft, hard, files, soft_files, hard_files = map(int, row)
        yield used, soft or hard, files, soft_files or hard_files
    for used_text, available in _DF.findall(text):
        yield int(used_text), int(used_text) + int(available), 0, 0
    for used_text in _DU.findall(text):
        yield int(used_text), 0, 0, 0
    for row in _PLAIN.findall(text.expandtabs()):
        used, limit, files, limit_files = (int(number or 0) for number in row)
        yield used, limit, files, limit_files
