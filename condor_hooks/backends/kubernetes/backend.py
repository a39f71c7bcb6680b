"""An allocation is one pod, with a Secret of the same name that holds its agent, its settings and its token."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Collection, Mapping, Sequence
from importlib import resources

import yaml

from condor_hooks.backends import NO_LOG, AllocationRequest, BatchId, BatchState, Downtime, ListedJob, Partition
from condor_hooks.backends.kubernetes import Cluster, manifests, pods
from condor_hooks.backends.kubernetes.api import Api, Object, Rejected
from condor_hooks.backends.kubernetes.mailbox import PodMailbox
from condor_hooks.common import inputs
from condor_hooks.common.errors import Error
from condor_hooks.protocol import layout

PERMISSIONS = {
    "pods": ["create", "delete", "get", "list"],
    "pods/exec": ["create", "get"],  # Which of the two a WebSocket needs depends on the cluster's version.
    "pods/log": ["get"],
    "secrets": ["create", "get"],
}
_PROGRAMS = {
    layout.START_SCRIPT: (resources.files(__package__) / "start.sh").read_bytes(),
    layout.POD_RELAY: (resources.files("condor_hooks.agent") / "pod_relay.py").read_bytes(),
}


class KubernetesBackend:
    resizer = None

    def __init__(self, cluster: Cluster, scope: str) -> None:
        """`scope` sets these pods apart from all others in the namespace."""
        self._api, self._label = Api(cluster), hashlib.sha256(scope.encode()).hexdigest()[:8]
        self.mailbox = PodMailbox(self._api, cluster)
        self._listed: dict[str, ListedJob] = {}
        self._supplied: set[str] = set()  # allocations whose Secret is known to exist

    def prepare(self) -> None:
        """Each pod makes its own rendezvous directory."""

    def leftovers(self, known: Collection[str]) -> set[str]:
        return {name for name, pod in self.list((), {}).items() if pod.state is BatchState.ENDED} - {*known}

    def submit(self, name: str, request: AllocationRequest, files: Mapping[str, bytes]) -> BatchId:
        """The pod comes first, so that its Secret is never without an owner. Its kubelet waits for the Secret."""
        pod = self._api.create("pods", self._manifest(name, request))
        try:
            self._api.create("secrets", manifests.secret(self._metadata(name), pod, {**files, **_PROGRAMS}))
        except Rejected:
            self._api.delete(f"pods/{self._pod(name)}", at_once=True)
            raise
        self._supplied.add(name)
        return BatchId(self._pod(name))

    def lacking_permissions(self) -> Sequence[str]:
        needed = [(verb, resource) for resource, verbs in PERMISSIONS.items() for verb in verbs]
        return [f"{verb} {resource}" for verb, resource in needed if not self._api.may(verb, resource)]

    def rehearse(self, request: AllocationRequest) -> None:
        """Raise what `submit` would, from the permissions, the quotas or the security level, and create nothing."""
        pod = self._api.create("pods", self._manifest("rehearsal", request), dry_run=True)
        self._api.create("secrets", manifests.secret(self._metadata("rehearsal"), pod, _PROGRAMS), dry_run=True)

    def list(self, clusters: Collection[str], known: Mapping[str, BatchId]) -> dict[str, ListedJob]:
        try:
            found = self._pods(known)
        except Error as error:
            self.mailbox.problem = str(error)
            raise
        self.mailbox.follow(found)
        self._listed = {name: pods.listed(pod, time.time()) for name, pod in found.items()}
        return self._listed

    def partition(self, request: AllocationRequest) -> Partition | None:
        """A namespace's Role cannot show the cluster's hosts."""
        return None

    def downtimes(self, request: AllocationRequest) -> Sequence[Downtime] | None:
        return ()

    def purged(self, names: Sequence[str]) -> Collection[str]:
        """A pod lacks its Secret if the bridge or the API server has failed between the two."""
        self._supplied.update(name for name in {*names} - self._supplied if self._api.get(f"secrets/{self._pod(name)}"))
        return {*names} - self._supplied

    def describe(self, name: str) -> str:
        listed, written = self._listed.get(name), ""
        with contextlib.suppress(Error):  # Its container may never have started, or its host may be gone.
            written = " ".join(self._api.log(self._pod(name), 10).split())[-600:]
        said = [f"Kubernetes says: {listed.reason}"] if listed and listed.reason and not listed.cancelled else []
        return ". ".join([*said, *([f"Its log ends: {written!r}"] if written else [])]) or NO_LOG

    def withdraw(self, name: str) -> None:
        """A pod's files cannot change. One that starts before it is cancelled gets the order to drain instead."""

    def cancel(self, name: str, batch_id: BatchId) -> bool:
        self._api.delete(f"pods/{batch_id.id}")
        pod = self._api.get(f"pods/{batch_id.id}")
        return pod is None or pods.listed(pod, time.time()).state is BatchState.ENDED

    def remove(self, name: str) -> bool:
        """If its kubelet is gone, nothing but a forced deletion removes a pod."""
        self._api.delete(f"pods/{self._pod(name)}", at_once=True)
        self._supplied.discard(name)
        return True

    def _pods(self, known: Collection[str]) -> dict[str, Object]:
        """A pod's name counts, and not its labels, which somebody may have changed or copied."""
        prefix, selector = self._pod(""), f"{manifests.BRIDGE_LABEL}={self._label}"
        by_name = {pod["metadata"]["name"]: pod for pod in self._api.list("pods", selector)}
        found = {name.removeprefix(prefix): pod for name, pod in by_name.items() if name.startswith(prefix)}
        asked = {name: self._api.get(f"pods/{self._pod(name)}") for name in known if name not in found}
        return found | {name: pod for name, pod in asked.items() if pod is not None}

    def _pod(self, name: str) -> str:
        return f"condor-{self._label}-{name}"

    def _metadata(self, name: str) -> Object:
        labels = {"app.kubernetes.io/managed-by": "condor-hooks", manifests.BRIDGE_LABEL: self._label}
        return {"name": self._pod(name), "labels": {**labels, manifests.ALLOCATION_LABEL: name}}

    def _manifest(self, name: str, request: AllocationRequest) -> Object:
        path = request.pod.template if request.pod else ""
        try:
            template = yaml.safe_load(inputs.read_text(path)) if path else None
            return manifests.pod(self._metadata(name), name, request, template or {})
        except (OSError, yaml.YAMLError, Error) as error:
            raise Error(f"cannot use the POD_TEMPLATE {path}: {' '.join(str(error).split())}") from None
