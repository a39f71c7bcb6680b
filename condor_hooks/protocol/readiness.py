"""The pipe down which a startd is told whether to take jobs, since a reconfiguration takes seconds."""

import contextlib
import os
import re
from typing import Mapping, Optional


def plain(text: str) -> str:
    """Text that means nothing to HTCondor's configuration language or to ClassAds."""
    return re.sub(r"[^A-Za-z0-9 _.,:;/()+'`@=-]", "?", text)


def quoted(text: str) -> str:
    return '"%s"' % plain(text)


def tell(pipe: int, problem: str, attributes: Optional[Mapping[str, str]] = None) -> None:
    """The pipe must be open for both reading and writing, without blocking."""
    values = {**(attributes or {}), "CondorHooksReady": not problem, "CondorHooksProblem": quoted(problem)}
    ad = "".join("%s = %s\n" % pair for pair in values.items()) + "- update:true\n"
    with contextlib.suppress(BlockingIOError):
        os.read(pipe, 1 << 16)  # What no startd has taken is out of date.
    os.write(pipe, ad.encode())
