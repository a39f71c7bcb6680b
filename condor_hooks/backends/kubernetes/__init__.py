"""The back end whose allocations are pods. Only `api` and the modules that import it need the Kubernetes client."""

from __future__ import annotations

from dataclasses import dataclass

NAME = "kubernetes"
CONTAINER = "node"


@dataclass(frozen=True)
class Cluster:
    kubeconfig: str  # empty for the account of the pod in which the bridge runs
    namespace: str  # empty for that of the credential
    timeout: float
    max_report_size: int
