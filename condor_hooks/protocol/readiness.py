"""The pipe down which a startd is told whether to take jobs, since a reconfiguration takes seconds."""

import contextlib
import os
from typing import Mapping, Optional

from condor_hooks.common.text import quoted


def publish(pipe: int, problem: str, attributes: Optional[Mapping[str, str]] = None) -> None:
    """The pipe must be open for both reading and writing, without blocking."""
    values = {**(attributes or {}), "CondorHooksReady": not problem, "CondorHooksProblem": quoted(problem)}
    ad = "".join("%s = %s\n" % pair for pair in values.items()) + "- update:true\n"
    with contextlib.suppress(BlockingIOError):
        os.read(pipe, 1 << 16)  # What the startd has not read yet is out of date.
    os.write(pipe, ad.encode())
