"""Reads ads in the long form that HTCondor's tools print, with one `Name = expression` on each line.

In the bindings of HTCondor 23 and 24.0, parseOne, parseNext and parseAds never free the ad that they have read. The
constructor of ClassAd does not leak, but takes only the bracketed syntax, so the text is rewritten to that here.
"""

from __future__ import annotations

import functools
import os
import re
from typing import Any

import classad2

_ATTRIBUTE = re.compile(r"[ \t]*(?![#\s])([^='\\]+)=(.*)", re.ASCII)
# In the long form a backslash stands for itself, except before a quote that does not end the line.
_QUOTED = re.compile(r"""(["'])((?:\\\1(?!$)|(?!\1).)*)\1""")


@functools.cache
def load_htcondor_functions() -> None:
    """The bindings lack HTCondor's own functions, such as split, until their parser has read an ad in the long form.

    This is not done on import, because newer bindings then read the host's configuration, and warn if it has none.
    """
    classad2.parseOne("Any = 1", classad2.ParserType.Old)


def do_without_configuration() -> None:
    """The bindings would end this process when they first read a configuration that has a syntax error."""
    os.putenv("CONDOR_CONFIG", "ONLY_ENV")  # Tools get os.environ, which this leaves alone.


def parse_ad(text: str) -> classad2.ClassAd:
    """As with HTCondor's own parser, the ad ends before the first line that cannot be parsed."""
    load_htcondor_functions()
    attributes = []
    for line in text.split("\n"):
        if found := _ATTRIBUTE.fullmatch(line):
            name, expression = found[1].rstrip(" \t"), found[2].removesuffix("\r")
            attributes.append((name, _QUOTED.sub(_escaped, expression) if "\\" in line else expression))
        elif line.strip()[:1] not in ("", "#", "'"):  # No attribute that we read has a name in quotes.
            break
    if (ad := _bracketed(attributes)) is not None:
        return ad
    ad = classad2.ClassAd()
    for attribute in attributes:
        if (single := _bracketed([attribute])) is None:
            break
        ad.update(single)
    return ad


def parse_ads(text: str) -> list[classad2.ClassAd]:
    """Ads that are separated by empty lines."""
    return [parse_ad(part) for part in text.split("\n\n") if part.strip()]


def is_expression(text: str) -> bool:
    """For the bracketed syntax. ExprTree alone would stop in silence at a word that it does not expect."""
    return _bracketed([("expression", text)]) is not None


def value(ad: classad2.ClassAd, name: str) -> Any:
    """An attribute as a plain value or None, in an ad that was decoded as Latin-1. Lists are evaluated too."""

    def plain(found: Any) -> Any:
        if isinstance(found, classad2.ExprTree):
            return plain(found.eval(ad))
        if isinstance(found, str):
            return found.encode("latin-1").decode(errors="replace")
        if isinstance(found, list):
            return [*map(plain, found)]
        return None if isinstance(found, classad2.Value) else found

    try:
        return plain(ad.get(name))
    except Exception:  # A user's expression can yield what the bindings cannot convert.
        return None


def evaluate(expression: classad2.ExprTree, own: classad2.ClassAd, target: classad2.ClassAd) -> Any:
    """An expression's value in a match. One that the bindings cannot convert is an error."""
    try:
        return expression.eval(own, target)
    except Exception:
        return classad2.Value.Error


def readable(text: str) -> str:
    """An expression that the bindings have printed, from an ad that was decoded as Latin-1, as its author wrote it."""

    def decoded(found: re.Match[str]) -> str:
        printed = bytes(int(code, 8) for code in found[0].split("\\")[1:]).decode(errors="replace")
        return printed.encode("latin-1", "replace").decode(errors="replace")

    return re.sub(r"\\\\|((?:\\[23][0-7][0-7])+)", lambda found: decoded(found) if found[1] else found[0], text)


def _escaped(quoted: re.Match[str]) -> str:
    quote, content = quoted.groups()
    return quote + re.sub(rf"\\(?!{quote})", r"\\\\", content) + quote


def _bracketed(attributes: list[tuple[str, str]]) -> classad2.ClassAd | None:
    try:
        ad = classad2.ClassAd("[" + ";".join(f"'{name}' = {expression}\n" for name, expression in attributes) + "]")
    except Exception:  # The class differs between versions of the bindings.
        return None
    return ad if len(ad) == len({name.lower() for name, _ in attributes}) else None
