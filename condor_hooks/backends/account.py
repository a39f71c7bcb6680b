from __future__ import annotations

import re

from condor_hooks.backends import Ask
from condor_hooks.common.errors import Error


def account(ask: Ask) -> str:
    """The account's name, for systems that cannot be asked for "my" jobs."""
    output = ask("id")
    found = re.search(r"uid=\d+\(([^)\s]+)\) gid=", output)
    if found is None:
        raise Error(f"id printed no user name on the login host, but {output[-300:]!r}")
    return found.group(1)
