"""Which knobs a Kubernetes site needs, and which it must not have."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from condor_hooks.backends import kubernetes
from condor_hooks.condor import knobs
from condor_hooks.config.settings import NO_HOST, Site
from condor_hooks.data.settings import TransferSettings
from condor_hooks.provision.settings import NodeType
from condor_hooks.services.settings import ServiceSettings

_NO_SHARED_FILES = "it has no login host and no shared folder"
# Knobs that would have no effect, with the reason.
_INAPPLICABLE = {
    **dict.fromkeys(("LOGIN_HOSTS", "DIRECTORY", "MOUNTED_DIRECTORY", "QUOTA_COMMAND"), _NO_SHARED_FILES),
    **dict.fromkeys(knobs.names(TransferSettings, ""), "its jobs reach their storage themselves"),
    **dict.fromkeys(knobs.names(ServiceSettings, ""), "its jobs have a network, and POD_TEMPLATE gives them volumes"),
    **dict.fromkeys(("PARTITION", "SUBMIT_OPTIONS"), "POD_SELECTOR and POD_TEMPLATE place a pod"),
    **dict.fromkeys(("SETUP", "LAUNCHER", "STARTD_IMAGE"), "the startd runs in POD_IMAGE, after any PROLOGUE"),
    "SCRATCH": "a volume named scratch in POD_TEMPLATE takes its place",
}


def completed(prefix: str, config: Mapping[str, str], problems: list[str]) -> Mapping[str, str]:
    """The configuration with the defaults that Kubernetes implies, if this is such a site."""
    if config.get(prefix + "BATCH_SYSTEM", "").strip("\"' ").lower() != kubernetes.NAME:
        return config
    pattern = re.compile(rf"{prefix}(?:TYPE_\w+?_)?({'|'.join(_INAPPLICABLE)})")
    for name, value in config.items():
        if value and (found := pattern.fullmatch(name)) and (found[1], value.lower()) != ("LOGIN_HOSTS", NO_HOST):
            problems.append(f"{name} = {value!r}: expected no value for Kubernetes, since {_INAPPLICABLE[found[1]]}")
    implied = {"LOGIN_HOSTS": NO_HOST, "DIRECTORY": "/nonexistent", "CONNECTED": "true"}
    return {**config, **{prefix + name: value for name, value in implied.items() if not config.get(prefix + name)}}


def contradictions(site: Site, node_type: NodeType) -> Iterator[tuple[str, str]]:
    """Each wrong knob, with what was expected."""
    if not site.has_pods:
        if node_type.pod_image:
            yield "BATCH_SYSTEM", "kubernetes, since POD_IMAGE is set"
        return
    if not node_type.pod_image:
        yield "POD_IMAGE", "an image with HTCondor and python3"
    if node_type.nodes > 1:
        yield "NODES", "1 for Kubernetes, where an allocation is one pod"
    if node_type.lumberjack:
        yield "LUMBERJACK", f"false for Kubernetes, since {_NO_SHARED_FILES}"
    elif not node_type.connected:
        yield "CONNECTED", "true for Kubernetes, whose pods run a startd of their own"
