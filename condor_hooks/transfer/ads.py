"""The ads in which a starter asks its plugin for transfers, and is told how they went."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import classad2

from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of, text_of

_MAX_ERROR = 400
_HIGH_BYTE = re.compile(r"\\([23][0-7][0-7])|([\x80-\xff])|\\.")


class Request(NamedTuple):
    url: str
    local: str


Results = Iterator[tuple[Request, dict[str, object]]]


def answer(infile: str, outfile: str, transfer: Callable[[Sequence[Request]], Results]) -> bool:
    """Give every request its ad, whatever happens, and return whether all have succeeded.

    HTCondor takes a missing ad, and a failure ad with exit code 0, for success.
    """
    asked = [Request("scp://", "")]  # to carry the reason, if the list cannot be read
    results: dict[Request, dict[str, object]] = {}
    try:
        asked = requests(infile)
        write(outfile, [result(request, "the scp plugin was killed before it had finished") for request in asked])
        results.update(transfer(asked))
    except Error as error:
        results = {**{request: result(request, str(error)) for request in asked}, **results}
    write(outfile, [results[request] for request in asked])
    return all(ad["TransferSuccess"] for ad in results.values())


def requests(path: str) -> list[Request]:
    """HTCondor 25 may add ads that have no Url."""

    def text(ad: classad2.ClassAd, name: str) -> str:
        return text_of(ad[name].encode("latin-1"))

    try:
        with open(path, encoding="latin-1") as source:
            content = _HIGH_BYTE.sub(_widen, source.read())
        ads = [*classad2.parseAds(content, classad2.ParserType.New)]
        return [Request(text(ad, "Url"), text(ad, "LocalFileName")) for ad in ads if "Url" in ad]
    except Exception as error:  # the class differs between versions of the bindings
        raise Error(f"cannot read the list of transfers in {path}: {error!r}") from None


def result(request: Request, error: str, **statistics: float) -> dict[str, object]:
    ad = {
        "TransferSuccess": not error,
        "TransferUrl": request.url,
        "TransferFileName": request.local,
        "TransferProtocol": request.url.partition(":")[0].lower(),
        **statistics,
    }
    line = "".join(char if char.isprintable() else " " for char in error)
    if len(line) > _MAX_ERROR:  # the cause comes last
        line = f"{line[: _MAX_ERROR // 2]}...{line[-_MAX_ERROR // 2 :]}"
    return {**ad, "TransferError": line} if error else ad


def write(path: str, ads: Iterable[Mapping[str, object]]) -> None:
    """In place and in request call, since the starter has padded the file to reserve disk."""
    lines = ["[ " + "; ".join(f"{name} = {_literal(value)}" for name, value in ad.items()) + " ]\n" for ad in ads]
    with open(path, "ab"), open(path, "r+b", buffering=0) as target:
        size = target.seek(0, 2)
        target.seek(0)
        target.write("".join(lines).encode("ascii").ljust(size))


def _widen(found: re.Match[str]) -> str:
    """A name may hold any bytes, and the bindings return only UTF-8. So each byte becomes a character."""
    char = chr(int(found[1], 8)) if found[1] else found[2]
    return _literal(char)[1:-1] if char else found[0]


def _literal(value: object) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    return '"' + re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found.group()[0], bytes_of(value)).decode() + '"'
