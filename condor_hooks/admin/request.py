"""Makes a request as any other system would: by an ad in the collector, under the caller's own identity."""

from __future__ import annotations

import getpass
import math
import secrets
import socket
import time
from collections.abc import Mapping

import classad2

from condor_hooks.common.errors import Error
from condor_hooks.common.text import quoted
from condor_hooks.condor.ads import value
from condor_hooks.condor.pool import Pool
from condor_hooks.condor.tools import tool
from condor_hooks.provision import requests

_PATIENCE = 10  # condor_advertise does not wait for the collector's verdict.
_KEPT = 3600  # An ad outlasts its request, so that a bridge that was away sees what has replaced an earlier one.


def make(pool: Pool, site: str, node_type: str, allocations: int, seconds: float) -> tuple[str, str]:
    """It replaces this user's last one from this host. Returns the entry's name and the caller's identity."""
    entry = _entry(pool, site, node_type)
    target, stamp = str(value(entry, "Name")), secrets.token_hex(8)
    name = quoted(f"{target}@{getpass.getuser()}@{socket.getfqdn()}")
    ad = {
        **dict.fromkeys(("MyType", "GlideinMyType"), quoted(requests.CLIENT)),
        "Name": name,
        "ReqGlidein": quoted(target),
        "ReqRemoveExcess": '"ALL"',
        requests.HELD: allocations,
        requests.DURATION: math.ceil(seconds),
        "ClassAdLifetime": math.ceil(seconds) + _KEPT,
        "CondorHooksStamp": quoted(stamp),
    }
    _send(pool, "UPDATE_MASTER_AD", ad)
    identity = _identity(pool, stamp)
    if identity not in str(value(entry, "CondorHooksRequesters")).split(","):
        _send(pool, "INVALIDATE_MASTER_ADS", {"MyType": '"Query"', "TargetType": '"DaemonMaster"', "Name": name})
        raise Error(f"the request is refused: the site's REQUESTERS does not name {identity}")
    return target, identity


def _entry(pool: Pool, site: str, node_type: str) -> classad2.ClassAd:
    named = f"GlideinName == {quoted(site)} || FactoryName == {quoted(site)}"
    constraint = f'GlideinMyType == "{requests.FACTORY}" && CondorHooksRequesters isnt undefined && ({named})'
    entries = pool.any_ads(constraint, ("Name", "EntryName", "CondorHooksRequesters"))
    if not entries:
        advice = "its bridge must run, with a node type whose POLICY is request, and --pool must name its collector"
        raise Error(f"the collector has no entry of the site {site!r}: {advice}")
    chosen = [entry for entry in entries if node_type.upper() in ("", value(entry, "EntryName"))]
    if len(chosen) != 1:
        choices = ", ".join(sorted(str(value(entry, "EntryName")) for entry in entries))
        raise Error(f"--node-type must name one of the node types of {site} that follow requests: {choices}")
    return chosen[0]


def _send(pool: Pool, command: str, ad: Mapping[str, object]) -> None:
    text = "".join(f"{name} = {content}\n" for name, content in ad.items())
    tool("condor_advertise", *(["-pool", pool.collector] if pool.collector else []), command, "-", stdin=text)


def _identity(pool: Pool, stamp: str) -> str:
    deadline = time.monotonic() + _PATIENCE
    while not (ads := pool.any_ads(f"CondorHooksStamp == {quoted(stamp)}", ["AuthenticatedIdentity"])):
        if time.monotonic() > deadline:
            raise Error("the collector has not taken the request: its ALLOW_ADVERTISE_MASTER must admit you")
        time.sleep(0.2)
    return str(value(ads[0], "AuthenticatedIdentity") or "a sender without an identity")
