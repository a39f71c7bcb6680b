"""The ads by which a GlideinWMS frontend or a Decision Engine sees a node type as an entry of a factory."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator

from condor_hooks import __version__
from condor_hooks.condor.tools import tool
from condor_hooks.config.settings import Site
from condor_hooks.monitoring.ads import Ad, Expression
from condor_hooks.provision import requests
from condor_hooks.provision.settings import REQUEST, NodeType
from condor_hooks.status.records import SiteStatus


def ads(site: Site, status: SiteStatus) -> Iterator[Ad]:
    for node_type in (node_type for node_type in site.types.values() if node_type.policy == REQUEST):
        shared = {
            "FactoryName": node_type.site_name,
            "GlideinName": site.id,
            "GlideinWMSVersion": f"condor-hooks {__version__}",
            "SupportedSignTypes": "sha1",
            "PubKeyType": "RSA",
            "PubKeyID": hashlib.sha256(_public_key().encode()).hexdigest()[:32],
            "PubKeyValue": Expression('"{}"'.format(_public_key().replace("\n", r"\n"))),
            "Site": site.id,
            "Bridge": status.bridge,
        }
        name = requests.entry_name(site.id, node_type.id, node_type.site_name)
        yield {**shared, **_of_type(requests.FACTORY_GLOBAL), "Name": name.partition("@")[2]}
        yield {**_entry(site, node_type, status), **shared, **_of_type(requests.FACTORY), "Name": name}


def _of_type(kind: str) -> Ad:
    return {"MyType": kind, "GlideinMyType": kind}


def _entry(site: Site, node_type: NodeType, status: SiteStatus) -> Ad:
    own = [allocation for allocation in status.allocations if allocation.node_type == node_type.id]
    running = [allocation for allocation in own if allocation.started]
    # A frontend asks nothing of an entry in downtime, so that must end when the next allocation may be tried.
    is_hindered = any(kind.blocked for kind in status.node_types if kind.name == node_type.id) and not own
    is_spent = status.balance is not None and (status.balance.ended or status.balance.left <= 0)
    return {
        "EntryName": node_type.id,
        "GLIDEIN_Site": node_type.site_name,
        "GLIDEIN_CMSSite": node_type.site_name,
        "GLIDEIN_ResourceName": node_type.site_name,
        "GLIDEIN_CPUS": node_type.slot.cpus,
        "GLIDEIN_MaxMemMBs": node_type.slot.memory_mb,
        "GLIDEIN_NODES": node_type.nodes,
        "GLIDEIN_Resource_Slots": f"GPUs,{node_type.node_gpus},type=main" if node_type.node_gpus else None,
        "GLIDEIN_Max_Walltime": int(node_type.lifetime),
        "GLIDEIN_Retire_Time": int(node_type.lifetime - node_type.drain_period),
        "GLIDEIN_GridType": site.batch_system,
        "GLIDEIN_Gatekeeper": status.bridge,
        "GLIDEIN_TrustDomain": "grid",
        "GLIDEIN_SupportedAuthenticationMethod": "scitoken",
        "GLIDEIN_In_Downtime": str(status.order != "running" or is_hindered or is_spent),
        **{name: Expression(text) for name, text in node_type.slot_attrs},
        "GlideinConfigPerEntryMaxGlideins": min(node_type.max_allocations, site.limits.max_allocations),
        "GlideinMonitorTotalStatusIdle": len(own) - len(running),
        "GlideinMonitorTotalStatusRunning": len(running),
        "GlideinMonitorTotalStatusRunningCores": sum(allocation.cores for allocation in running),
        "GlideinMonitorTotalStatusHeld": 0,
        "CondorHooksRequesters": ",".join(site.requesters),
    }


@functools.cache
def _public_key() -> str:
    """A frontend asks only if it has a key for its credentials. The bridge needs none, so no private key is kept."""
    return tool("openssl", "rsa", "-pubout", stdin=tool("openssl", "genrsa", "2048"))
