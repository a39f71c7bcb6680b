"""When the tokens expire that a site's slots, ads and queries depend on."""

from __future__ import annotations

from collections.abc import Iterator

from condor_hooks.condor import idtokens
from condor_hooks.config import accounts
from condor_hooks.config.settings import JOINED, Bridge, Site
from condor_hooks.provision.records import Situation
from condor_hooks.status.statistics import Credential


def tokens(bridge: Bridge, site: Site, situation: Situation) -> Iterator[Credential]:
    uses_own_pool = not site.collector or site.advertise not in (JOINED, "none")
    folders = {
        "token:bridge": bridge.own_token_directory if uses_own_pool else "",
        "token:pool": site.token_directory,
        "token:query": site.query_token_directory,
    }
    for kind, folder in folders.items():
        with accounts.reading_as_root():
            found = [*idtokens.expiring(folder)] if folder else []
        yield from (Credential(kind, f"the token {token.path}", token.issued, token.expires) for token in found)
    for live in situation.held:
        # A token is made to outlast its allocation, which fails only if that has started later than it was let to.
        allocation = live.allocation
        if allocation.token_expires and allocation.started and allocation.token_expires < live.nodes.dies:
            name = f"the token of the allocation {live.name}"
            yield Credential("token:allocation", name, allocation.submitted, allocation.token_expires)
