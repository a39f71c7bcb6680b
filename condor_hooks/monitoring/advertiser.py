"""Keeps a bridge's ads in one pool's collectors."""

from __future__ import annotations

import math
import secrets
from collections.abc import Sequence

from condor_hooks.common.text import quoted
from condor_hooks.condor.pool import Pool
from condor_hooks.condor.tools import tool
from condor_hooks.config import access
from condor_hooks.config.settings import BOTH, JOINED, OWN, Bridge, Site
from condor_hooks.monitoring import ads
from condor_hooks.status.records import SiteStatus


def pools(bridge: Bridge, site: Site) -> set[Pool]:
    """Where a site's ads go. Without the knob COLLECTOR, its slots join the bridge's own pool."""
    own = {Pool("")} if bridge.own_collector else set()
    elsewhere = site.collector not in ("", bridge.own_collector)
    joined = {Pool(site.collector, site.token_directory)} if elsewhere else own
    return {OWN: own, JOINED: joined, BOTH: own | joined}.get(site.advertise, set())


def request_pool(bridge: Bridge, site: Site) -> Pool:
    """The pool from which the provisioner reads the site's requests, with the token for writing to it."""
    collector = access.request_pool(bridge, site).collector
    return Pool(collector, site.token_directory if collector else "")


def ads_for(pool: Pool, site: Site, status: SiteStatus) -> list[ads.Ad]:
    """Another pool gets whole ads only if it is the one pool that the administrator has chosen."""
    whole = not pool.collector or site.advertise == JOINED
    return [ad if whole else ads.public(ad) for ad in ads.site_ads(status)]


class Advertiser:
    def __init__(self, pool: Pool) -> None:
        self._knobs = pool.advertising_knobs()
        self._published: set[tuple[str, str]] | None = None  # None while the collector may have others too
        self._sites: set[tuple[str, str]] = set()
        self._types = {*ads.TYPES}

    def publish(self, current: Sequence[ads.Ad], interval: float) -> None:
        """Send these ads, which are renewed at this interval, and withdraw all others of their sites."""
        names = {(ad["MyType"], ad["Name"]) for ad in current}
        before, self._published = self._published, None
        self._sites |= {(ad["Bridge"], ad["Site"]) for ad in current}
        self._types |= {kind for kind, _ in names}
        stamp = {"Edition": secrets.token_hex(4), "ClassAdLifetime": math.ceil(3 * interval) + 60}
        if current:
            self._send("UPDATE_AD_GENERIC", [ads.text({**ad, **stamp}) for ad in current])
        if self._sites and (before is None or before - names):
            ours = " || ".join(f"Bridge == {quoted(bridge)} && Site == {quoted(site)}" for bridge, site in self._sites)
            stale = f'Requirements = ({ours}) && Edition =!= "{stamp["Edition"]}"\n'
            queries = [ads.text({"MyType": "Query", "TargetType": kind}) + stale for kind in sorted(self._types)]
            self._send("INVALIDATE_ADS_GENERIC", queries)
        self._published = names

    def _send(self, command: str, texts: Sequence[str]) -> None:
        tool("condor_advertise", "-multiple", command, "-", knobs=self._knobs, stdin="\n".join(texts))
