"""Each connected allocation's IDTOKEN: how it is issued, and how it is revoked."""

from __future__ import annotations

import contextlib
import re

from condor_hooks.common.errors import Error
from condor_hooks.condor import startd_ads
from condor_hooks.condor.tools import tool
from condor_hooks.config.settings import Site

REVOKED = "CONDOR_HOOKS_REVOKED"  # the collector's knob


def identity(allocation: str) -> str:
    """The collector stamps it on every ad that comes with the token."""
    return f"{allocation}@condor-hooks"


def issue(site: Site, allocation: str, seconds: float) -> bytes:
    """With no condor_master on the node, advertising a startd is all that it needs to allow."""
    return startd_ads.token(site.signing_key, site.trust_domain, identity(allocation), seconds)


def revoke(site: Site, allocation: str) -> int:
    """As an administrator of the pool, block the token and remove its startds. Returns how many went.

    The block stops new sessions and the updates on old ones. Draining ends the claims that a startd has.
    """
    knobs = {"COLLECTOR_HOST": site.collector} if site.collector else {}
    if site.token_directory:
        knobs.update(SEC_TOKEN_SYSTEM_DIRECTORY=site.token_directory, SEC_TOKEN_DIRECTORY=site.token_directory)
    who = identity(allocation)
    ours = f'AuthenticatedIdentity == "{who}"'
    listed = tool("condor_status", "-constraint", ours, "-af", "MyAddress", "Name", knobs=knobs)
    startds = dict(re.findall(r"^(<\S+>) (\w\S*)$", listed, re.MULTILINE))
    for name in startds.values():
        with contextlib.suppress(Error):  # one that has ended cannot answer
            tool("condor_drain", "-fast", "-reason", "its token is revoked", name, knobs=knobs)
    for collector in re.findall(r"[^,\s]+", tool("condor_config_val", "COLLECTOR_HOST", knobs=knobs)):
        _block(who, {**knobs, "COLLECTOR_HOST": collector})
    startd_ads.invalidate(ours, knobs)
    return len(startds)


def _block(who: str, knobs: dict[str, str]) -> None:
    def ask(knob: str) -> str:
        return tool("condor_config_val", "-collector", knob, knobs=knobs)

    listed = ask(REVOKED).split()
    if who not in listed:
        tool("condor_config_val", "-collector", "-set", f"{REVOKED} = {' '.join([*listed, who])}", knobs=knobs)
        tool("condor_reconfig", "-collector", knobs=knobs)
    if not all(who in ask(knob) for knob in ("SEC_TOKEN_REVOCATION_EXPR", "COLLECTOR_REQUIREMENTS")):
        raise Error(f"the collector's SEC_TOKEN_REVOCATION_EXPR or COLLECTOR_REQUIREMENTS does not use {REVOKED}")
