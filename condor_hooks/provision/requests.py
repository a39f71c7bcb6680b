"""The requests of other systems, which are ads in a collector in the form that GlideinWMS gives them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import classad2

from condor_hooks.common.errors import Error
from condor_hooks.common.text import printable, quoted
from condor_hooks.condor.ads import value
from condor_hooks.condor.pool import Pool
from condor_hooks.provision.records import Request

CLIENT, FACTORY, FACTORY_GLOBAL = "glideclient", "glidefactory", "glidefactoryglobal"
HELD, DURATION = "CondorHooksAllocations", "CondorHooksDuration"  # what `condor-hooks request` adds to that form
MOST, LONGEST = 10000, 7 * 86400
_COUNTS = ("ReqIdleGlideins", "ReqMaxGlideins", HELD)
_READ = ("Name", "AuthenticatedIdentity", "LastHeardFrom", "ReqGlidein", "ReqRemoveExcess", DURATION, *_COUNTS)
_NAMED = 3  # Only this many ignored requests are named.


def entry_name(site: str, node_type: str, site_name: str) -> str:
    """To a frontend, these are the names of an entry, of a factory's instance and of the factory."""
    return f"{node_type}@{site}@{site_name}"


class RequestBoard:
    def __init__(
        self, pool: Pool, entries: Mapping[str, str], requesters: Collection[str], timeout: float, interval: float
    ) -> None:
        """`entries` has the node type of each entry's name."""
        self._pool, self._entries, self._requesters = pool, entries, requesters
        self._timeout, self._interval, self._last_read = timeout, interval, 0.0
        self.problems: list[str] = []  # of the last reading

    def current(self, known: Sequence[Request], now: float) -> list[Request]:
        """A request that is `known` lasts until it expires or is replaced, since a restarted collector has none."""
        requests = {(request.identity, request.name): request for request in known}
        if self._entries and not 0 <= now - self._last_read < self._interval:
            self._last_read, self.problems = now, []
            requests |= {(request.identity, request.name): request for request in self._read()}
        return [
            request
            for request in requests.values()
            if now < request.expires
            and request.identity in self._requesters
            and request.node_type in self._entries.values()
        ]

    def _read(self) -> list[Request]:
        ours = f"stringListMember(ReqGlidein, {quoted(','.join(self._entries))})"
        try:
            ads = self._pool.any_ads(f'GlideinMyType =?= "{CLIENT}" && {ours}', _READ)
        except Error as error:
            self.problems = [f"the collector cannot be read: {error}"]
            return []
        requests, problems = [], []
        for ad in ads:
            try:
                requests.append(self._request(ad))
            except ValueError as error:
                problems.append(printable(f"the request {value(ad, 'Name')!s:.100} is ignored, as {error!s:.200}"))
        self.problems = sorted(problems)[:_NAMED]
        return requests

    def _request(self, ad: classad2.ClassAd) -> Request:
        """The collector itself stamps the identity and the time."""
        identity, node_type = value(ad, "AuthenticatedIdentity"), self._entries.get(str(value(ad, "ReqGlidein")))
        if identity not in self._requesters or node_type is None:
            raise ValueError(f"REQUESTERS does not name {identity or 'a sender without an identity'}")
        waiting, most, held = (min(_whole(ad, name), MOST) for name in _COUNTS)
        expires = _whole(ad, "LastHeardFrom") + (min(_whole(ad, DURATION), LONGEST) or self._timeout)
        excess = str(value(ad, "ReqRemoveExcess")).upper()
        return Request(str(value(ad, "Name")), identity, node_type, expires, held, waiting, most, excess)


def _whole(ad: classad2.ClassAd, name: str) -> int:
    found = value(ad, name) if name in ad else 0
    if type(found) is not int or found < 0:
        raise ValueError(f"its {name} is no whole number")
    return found
