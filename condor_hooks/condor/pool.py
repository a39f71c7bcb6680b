"""A pool's collector and schedds, through HTCondor's own tools.

The bindings would share one configuration among all sites' pools, and could not be given up on when they hang.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import classad2

from condor_hooks.common.errors import Error

_TIMEOUT = 30
# Reading needs no identity unless the other side insists.
_ANONYMOUS = {f"SEC_CLIENT_{need}": "OPTIONAL" for need in ("AUTHENTICATION", "ENCRYPTION", "INTEGRITY")}


def tool(*argv: str, knobs: Mapping[str, str] | None = None, stdin: str = "") -> str:
    """Run one of HTCondor's tools. Its output may hold any bytes, and the bindings are given it as Latin-1."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_INHERIT")}
    environment.update((f"_condor_{name}", value) for name, value in (knobs or {}).items())
    given = stdin.encode("utf-8", "surrogateescape")
    try:
        done = subprocess.run(argv, env=environment, input=given, capture_output=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise Error(f"{argv[0]} got no answer in {_TIMEOUT} s") from None
    except OSError as error:
        raise Error(f"cannot run {argv[0]}: {error.strerror}") from None
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").partition("Extra Info")[0]
        raise Error(f"{argv[0]} failed: {' '.join(said.split())[:300]}")
    return done.stdout.decode("latin-1")


def parse_ads(text: str) -> list[classad2.ClassAd]:
    """Those that can be parsed. The bindings may be of another version than the daemon that wrote one."""
    ads = []
    for one in filter(str.strip, text.split("\n\n")):
        with contextlib.suppress(Exception):  # the class differs between versions
            ads.append(classad2.parseOne(one, classad2.ParserType.Old))
    return ads


def value(ad: classad2.ClassAd, name: str) -> Any:
    """An attribute of an ad from `parse_ads`, as a plain value or None. A list's elements are evaluated too."""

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
    except Exception:  # a user's expression can yield what the bindings cannot convert
        return None


@dataclass(frozen=True)
class Pool:
    collector: str  # empty for this host's own
    token_directory: str = ""

    def advertising_knobs(self) -> dict[str, str]:
        """For a tool that writes to this pool. This host's own tokens are not for another."""
        if not self.collector:
            return {}
        folder = self.token_directory or "/nonexistent"
        return {"COLLECTOR_HOST": self.collector, "SEC_TOKEN_SYSTEM_DIRECTORY": folder, "SEC_TOKEN_DIRECTORY": folder}

    def schedds(self) -> list[str]:
        return self._read("condor_status", "-schedd", "-af", "Name").split()

    def slot(self, constraint: str) -> str:
        """The text of one slot's ad, or nothing."""
        return self._read("condor_status", "-long", "-limit", "1", "-constraint", constraint).strip()

    def slots(self, constraint: str) -> list[classad2.ClassAd]:
        return parse_ads(self._read("condor_status", "-long", "-constraint", constraint))

    def autoclusters(self, schedd: str, constraint: str, attributes: Collection[str]) -> list[classad2.ClassAd]:
        """One ad, with a JobCount, for all jobs that agree in these attributes and in those that they refer to.

        The schedd's standing autoclusters will not do: they know only the attributes that today's slots look at.
        """
        # The schedd applies the constraint to the jobs, and again to the ads that it has made of them.
        either = f"GlobalJobId is undefined || ({constraint})"
        query = ["-allusers", "-name", schedd, "-group-by", "-long", "-attributes", ",".join(sorted(attributes))]
        return parse_ads(self._read("condor_q", *query, "-constraint", either))

    def _read(self, *argv: str) -> str:
        knobs = {**_ANONYMOUS, **({"SEC_TOKEN_DIRECTORY": self.token_directory} if self.token_directory else {})}
        if self.collector:
            knobs["COLLECTOR_HOST"] = self.collector
        return tool(*argv, knobs=knobs)
