"""A job or a cluster, as a person names it on a command line."""

from __future__ import annotations

import re
from typing import NamedTuple

from condor_hooks.common.errors import Error

FORMS = "12.0, 12, SCHEDD#12.0 or a GlobalJobId"


class JobId(NamedTuple):
    """All parts but the cluster may be empty."""

    schedd: str
    cluster: str
    proc: str
    date: str

    @classmethod
    def parse(cls, text: str) -> JobId:
        found = re.fullmatch(r"(?:([^#]+)#)?([0-9]{1,10})(?:\.([0-9]{1,10})(?:#([0-9]{1,18}))?|\.)?", text.strip())
        if found is None or not text.isprintable():
            raise Error(f"{text!r} is no job: expected {FORMS}")
        schedd, *numbers = found.groups("")
        return cls(schedd, *(number and str(int(number)) for number in numbers))  # A job's log says 012.000.

    def __str__(self) -> str:
        return f"{self.cluster}.{self.proc}" if self.proc else self.cluster
