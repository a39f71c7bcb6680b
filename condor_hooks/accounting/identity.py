"""Evaluates the administrator's expressions, such as the one for the VO, on the attributes of an attempt's job."""

from __future__ import annotations

import functools
import json
from typing import Any

import classad2

from condor_hooks.accounting.settings import PLACE
from condor_hooks.bridge.ledger import Entry
from condor_hooks.common.text import printable
from condor_hooks.condor.ads import load_htcondor_functions


def attributes(entry: Entry) -> dict[str, str]:
    return dict(json.loads(entry.identity))


def subject(entry: Entry) -> str:
    """That of the job's proxy, or else of its token."""
    known = attributes(entry)
    return next(filter(None, map(known.get, ("x509userproxysubject", "AuthTokenSubject", "orig_AuthTokenSubject"))), "")


def evaluate(expression: str, entry: Entry) -> Any:
    return _evaluate(expression, entry.identity, (entry.site, entry.node_type))


def vo(expression: str, entry: Entry) -> str:
    """The VO's name, which is empty if the expression yields no string."""
    value = evaluate(expression, entry)
    return printable(value, 255).strip() if isinstance(value, str) else ""


@functools.lru_cache(maxsize=10000)
def _evaluate(expression: str, identity: str, place: tuple[str, str]) -> Any:
    load_htcondor_functions()
    ad = classad2.ClassAd({**json.loads(identity), **dict(zip(PLACE, place))})
    ad["Answer"] = classad2.ExprTree(expression)
    try:
        return ad.eval("Answer")
    except UnicodeDecodeError:  # The expression has cut a character in two.
        return None
