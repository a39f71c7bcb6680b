"""The right to advertise a startd in a collector, and the removal of such ads."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping

from condor_hooks.condor.tools import tool


def token(signing_key: str, trust_domain: str, identity: str, seconds: float) -> bytes:
    folder, key = os.path.split(signing_key)
    argv = ["condor_token_create", "-key", key, "-identity", identity, "-authz", "ADVERTISE_STARTD"]
    knobs = {"SEC_PASSWORD_DIRECTORY": folder, "TRUST_DOMAIN": trust_domain}
    return tool(*argv, "-lifetime", str(math.ceil(seconds)), knobs=knobs).encode()


def invalidate(constraint: str, knobs: Mapping[str, str]) -> None:
    """Remove the ads of the matching slots and of their daemons."""
    for kind in ("Machine", "StartD"):
        query = f'MyType = "Query"\nTargetType = "{kind}"\nRequirements = {constraint}\n'
        tool("condor_advertise", "INVALIDATE_STARTD_ADS", "-", knobs=knobs, stdin=query)
