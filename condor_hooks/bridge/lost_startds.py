"""Removes the slots of lost connected nodes from the collector.

A startd that is killed cannot do that itself. Its slots would stay for up to twice the collector's CLASSAD_LIFETIME,
and the negotiator would match jobs to them in every cycle, also those that have just been lost there.
"""

from __future__ import annotations

import logging
import queue
import tempfile
from collections.abc import Sequence

from condor_hooks.common.errors import Error
from condor_hooks.common.files import write_atomically
from condor_hooks.common.text import quoted
from condor_hooks.condor import startd_ads
from condor_hooks.config.settings import Site
from condor_hooks.protocol.layout import NodeId

log = logging.getLogger(__name__)
_IDENTITY, _TOKEN_LIFETIME = "bridge@condor-hooks", 600


def run(site: Site, lost: queue.SimpleQueue[NodeId]) -> None:
    while True:
        nodes = [lost.get()]
        nodes += [lost.get() for _ in range(lost.qsize())]
        try:
            _withdraw(site, nodes)
        except (Error, OSError) as error:
            log.warning("%s: the slots of %d lost nodes stay until they expire: %s", site.id, len(nodes), error)


def _withdraw(site: Site, nodes: Sequence[NodeId]) -> None:
    names = ", ".join(quoted(f"{node.allocation}.{node.host}") for node in nodes)
    constraint = f'member(strcat(CondorHooksAllocation, ".", CondorHooksNode), {{{names}}})'
    token = startd_ads.token(site.signing_key, site.trust_domain, _IDENTITY, _TOKEN_LIFETIME)
    with tempfile.TemporaryDirectory() as folder:
        write_atomically(f"{folder}/token", [token], 0o600)
        knobs = dict.fromkeys(("SEC_TOKEN_DIRECTORY", "SEC_TOKEN_SYSTEM_DIRECTORY"), folder)
        knobs |= {"SEC_CLIENT_AUTHENTICATION_METHODS": "IDTOKENS"}
        startd_ads.invalidate(constraint, {**knobs, **({"COLLECTOR_HOST": site.collector} if site.collector else {})})
