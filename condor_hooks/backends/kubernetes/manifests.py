"""The pod and the Secret of an allocation. Nothing here does I/O."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from typing import Any

from condor_hooks.backends import AllocationRequest
from condor_hooks.backends.kubernetes import CONTAINER
from condor_hooks.common.errors import Error
from condor_hooks.protocol import layout

Object = dict[str, Any]
BRIDGE_LABEL, ALLOCATION_LABEL = "condor-hooks/bridge", "condor-hooks/allocation"
ARCHITECTURES = {"X86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64le"}
_NOBODY = 65534  # Nearly every image has this account, and sshd needs one for condor_ssh_to_job.
_PULL_TIME = 1800  # A pod's deadline counts from before its image is pulled. The agent leaves in time by itself.
_SECRET_VOLUME = "condor-hooks-secret"
# A template can replace each of these by a volume of the same name.
_VOLUMES = {
    "scratch": (layout.POD_SCRATCH, {}),
    "rendezvous": (layout.POD_RENDEZVOUS, {"medium": "Memory"}),  # A full disk must not silence the node.
    "tmp": ("/tmp", {}),
    "var-tmp": ("/var/tmp", {}),
    "shm": ("/dev/shm", {"medium": "Memory"}),
}
_POD_DEFAULTS = {
    "enableServiceLinks": False,
    "terminationGracePeriodSeconds": 60,
    "securityContext": {
        **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _NOBODY),
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}
_CONTAINER_DEFAULTS = {
    "securityContext": {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
}


def pod(metadata: Object, allocation: str, request: AllocationRequest, template: object) -> Object:
    """The template goes before our defaults, and the knobs go before the template. Its first container is ours."""
    try:
        return _pod(metadata, allocation, request, _unwrapped(template))
    except (TypeError, AttributeError, LookupError, ValueError):
        raise Error("expected a Pod or a PodTemplate, whose containers, volumes and mounts are lists") from None


def secret(metadata: Object, owner: Object, files: Mapping[str, bytes]) -> Object:
    """The cluster's garbage collector removes it with the pod that is its owner, whatever becomes of the bridge."""
    reference = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": owner["metadata"]["uid"]}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {**metadata, "ownerReferences": [reference]},
        "immutable": True,
        "data": {name: base64.b64encode(content).decode() for name, content in files.items()},
    }


def _unwrapped(template: Any) -> Object:
    inner = template.get("template", template)
    if inner.keys() - {"apiVersion", "kind", "metadata", "spec"}:
        raise ValueError(inner)
    return dict(inner)


def _pod(metadata: Object, allocation: str, request: AllocationRequest, template: Object) -> Object:
    assert request.pod is not None
    spec = _merged(_POD_DEFAULTS, template.get("spec") or {})
    given, *others = spec.pop("containers", None) or [{}]
    mounted = {mount["mountPath"].rstrip("/") for mount in given.get("volumeMounts") or ()}
    own = {name: volume for name, volume in _VOLUMES.items() if volume[0] not in mounted}
    replaced = {volume["name"] for volume in spec.get("volumes") or ()}
    volumes: list[Object] = [{"name": name, "emptyDir": own[name][1]} for name in own if name not in replaced]
    volumes.append({"name": _SECRET_VOLUME, "secret": {"secretName": metadata["name"], "defaultMode": 0o440}})
    mounts: list[Object] = [{"name": name, "mountPath": path} for name, (path, _) in own.items()]
    mounts.append({"name": _SECRET_VOLUME, "mountPath": layout.POD_SECRET, "readOnly": True})
    container = _merged(_merged(_CONTAINER_DEFAULTS, given), {**_container(request), "volumeMounts": mounts})
    container["command"] = ["/bin/sh", f"{layout.POD_SECRET}/{layout.START_SCRIPT}"]
    container["args"] = [layout.POD_RENDEZVOUS, allocation, request.python]
    ours = {
        "containers": [container, *others],
        "volumes": volumes,
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "activeDeadlineSeconds": math.ceil(request.seconds) + _PULL_TIME,
        "nodeSelector": {"kubernetes.io/arch": ARCHITECTURES[request.pod.arch], **dict(request.pod.selector)},
        "tolerations": [_toleration(*toleration) for toleration in request.pod.tolerations],
    }
    described = {key: (template.get("metadata") or {}).get(key) or {} for key in ("labels", "annotations")}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": _merged(described, metadata), "spec": _merged(spec, ours)}


def _container(request: AllocationRequest) -> Object:
    assert request.pod is not None
    size = {"cpu": str(request.cpus), "memory": f"{request.memory_mb}Mi"}
    size |= {request.pod.gpu_resource: str(request.gpus)} if request.gpus else {}
    size |= {"ephemeral-storage": f"{request.pod.disk_mb}Mi"} if request.pod.disk_mb else {}
    variables: list[Object] = [{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]
    if not request.gpus:  # An image that is built on NVIDIA's would otherwise get all the GPUs of its host.
        variables.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    resources = {"requests": size, "limits": size}
    return {"name": CONTAINER, "image": request.pod.image, "resources": resources, "env": variables}


def _toleration(key: str, value: str, effect: str) -> Object:
    test = {"operator": "Equal", "value": value} if value else {"operator": "Exists"}
    return {"key": key, **test, **({"effect": effect} if effect else {})}


def _merged(lower: Mapping[str, Any], higher: Mapping[str, Any]) -> Object:
    """Maps are merged and lists are joined."""
    merged = {**lower}
    for key, value in higher.items():
        if isinstance(value, (dict, list)) and (below := merged.get(key)) is not None:
            value = _merged(below, value) if isinstance(value, dict) else below + value
        merged[key] = value
    return merged
