"""The Kubernetes cluster on the host `kube`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from condor_hooks.common.errors import Error
from condor_hooks.testbed import conda
from condor_hooks.testbed.boot import PACKAGE
from condor_hooks.testbed.host import Host
from condor_hooks.testbed.rig import Rig

KUBECONFIG = "/etc/condor/hpc/kubeconfig"
SCRIPT = "/opt/testbed/kubernetes.sh"


def install(rig: Rig) -> None:
    """Nothing of it runs until the first connection to its API server."""
    kube, programs = rig["kube"], conda.install("kubernetes", "kubernetes-server", "kubernetes-client", "etcd")
    if not rig["bridge"].path(KUBECONFIG).exists():
        kube.write("/etc/kubernetes/role.yaml", (PACKAGE / "share/k8s/role.yaml").read_text())
        kubeconfig = kube.run("bash", SCRIPT, "install", str(programs))
        rig["bridge"].shell('install -o condor -g condor -m 600 <(echo "$1") "$2"', kubeconfig, KUBECONFIG)


@contextlib.contextmanager
def without_api_server(kube: Host) -> Iterator[None]:
    kube.kill("KILL", kube.pids("^kube-apiserver"))
    try:
        yield
    finally:
        kube.run("bash", SCRIPT, "api-server")


def offer(rig: Rig, progress: Callable[[str], None]) -> None:
    """For `testbed up`."""
    try:
        install(rig)
    except Error as error:
        progress(f"There will be no Kubernetes, because {error}")
