"""Asks a Kubernetes API server about each node type's pod. Nothing is created."""

from __future__ import annotations

from collections.abc import Generator

from condor_hooks.bridge.trial_allocations import TrialAllocations
from condor_hooks.check import FAILED, GOOD, Finding, node_software, sentences, sizes
from condor_hooks.common.errors import Error
from condor_hooks.config import access
from condor_hooks.config.settings import Bridge, Site, site_prefix
from condor_hooks.provision.settings import NodeType
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import LocalShell


def findings(bridge: Bridge, site: Site) -> Generator[Finding, None, dict[str, NodeType]]:
    """Returns the node types that can be asked for."""
    yield from node_software.syntax(site)
    backend, usable = access.pods(site, bridge.rendezvous(site, "")), {}
    try:
        lacking = backend.lacking_permissions()
    except Error as error:
        yield Finding(FAILED, "cluster", sentences(str(error), f"Correct {site_prefix(site.id)}KUBECONFIG"))
        return {}
    if lacking:
        text = f"the account may not {', '.join(lacking)}. Apply the shipped role.yaml in its namespace"
        yield Finding(FAILED, "cluster", f"{text}, or correct {site_prefix(site.id)}NAMESPACE")
        return {}
    yield Finding(GOOD, "cluster", "the API server answers, and the account has all permissions that it needs")
    TrialAllocations(bridge, site).settle(lambda root: access.pods(site, root), LocalShell())
    for name, node_type in site.types.items():
        yield from sizes.units(site, node_type)
        try:
            backend.rehearse(node_type.request(node_type.lifetime))
        except LinkDown as error:
            yield Finding(FAILED, "pod", f"a pod of the type {name} cannot be tried now: {error}")
        except Error as error:
            knobs = f"{site.knob_name(node_type, 'POD_TEMPLATE')}, the node's size or the namespace's quota"
            yield Finding(FAILED, "pod", f"no pod of the type {name} can be made: {error}. Correct {knobs}")
        else:
            yield Finding(GOOD, "pod", f"the API server would take a pod of the type {name}")
            usable[name] = node_type
    return usable
