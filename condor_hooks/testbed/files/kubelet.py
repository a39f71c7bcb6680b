"""Stands in for a kubelet and its container runtime, which would need the machine's cgroups.

usage: kubelet.py TOKEN

It runs the first container of each pod that is bound to it, with the pod's own command, volumes, account and seccomp
profile. It has one image, which is this host's own system. It samples memory, where a kernel would enforce it.
"""

import base64
import contextlib
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
from http import HTTPStatus
from pathlib import Path
from typing import Any, Optional
from urllib.parse import parse_qs, urlsplit

import requests
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

Object = dict[str, Any]
NODE, IMAGE = "kube", "registry.example.org/grid/condor-node:13"
CERTIFICATE, KEY = "/etc/kubernetes/cert", "/etc/kubernetes/key"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
ADDRESS = subprocess.check_output(["hostname", "-i"], text=True).strip()
session = requests.Session()
containers: dict[str, "Container"] = {}


def call(method: str, path: str, body: Optional[Object] = None) -> Object:
    kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {sys.argv[1]}", "Content-Type": kind}
    url = f"https://kube:6443/api/v1/{path}"
    answer = session.request(method, url, json=body, headers=headers, verify=CERTIFICATE, timeout=60)
    answer.raise_for_status()
    return dict(answer.json())


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Container:
    def __init__(self, pod: Object) -> None:
        self.name, self.spec, self.own = pod["metadata"]["name"], pod["spec"], pod["spec"]["containers"][0]
        self.space = f"namespaces/{pod['metadata']['namespace']}"
        self.folder = Path("/var/lib/kubelet", self.name)
        self.process: Optional[subprocess.Popen[bytes]] = None
        self.started, self.reason, self.kill_at = "", "", float("inf")
        self.published: Object = {}

    def follow(self, pod: Object) -> None:
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if self.process is None and not is_deleted:
            self.start()
        if self.is_running():
            if is_deleted and self.kill_at == float("inf"):
                self.kill_at = time.monotonic() + pod["metadata"]["deletionGracePeriodSeconds"]
                self.signal(signal.SIGTERM)
            if self.memory_kb() > kilobytes(self.own["resources"]["limits"]["memory"]):
                self.reason, self.kill_at = "OOMKilled", 0  # As with cgroups v2, all of its processes go.
            if time.monotonic() > self.kill_at:
                self.signal(signal.SIGKILL)
        self.publish()
        if is_deleted and not self.is_running():
            call("DELETE", f"{self.space}/pods/{self.name}?gracePeriodSeconds=0")

    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self) -> None:
        try:
            mounts = [word for mount in self.own["volumeMounts"] for word in self.mount(mount)]
        except requests.HTTPError:  # A Secret is missing.
            return
        if self.own["image"] != IMAGE:
            self.reason = "ImagePullBackOff"
            return
        (self.folder / "hosts").write_text(f"{Path('/etc/hosts').read_text()}{ADDRESS} {self.name}\n")
        argv = ["bwrap", "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts", "--hostname", self.name]
        argv += [word for path in ("/usr", "/etc", "/opt", "/sys") for word in ("--ro-bind", path, path)]
        argv += [word for name in ("bin", "sbin", "lib", "lib64") for word in ("--symlink", f"usr/{name}", f"/{name}")]
        argv += ["--ro-bind", f"{self.folder}/hosts", "/etc/hosts", "--proc", "/proc", "--dev", "/dev", "--dir", "/var"]
        argv += [*mounts, "--remount-ro", "/", "--cap-add", "ALL", "--chdir", "/"]
        if self.own["securityContext"].get("procMount") == "Unmasked":
            argv += ["sh", "-ec", 'mount -n -t proc proc /proc; exec "$@"', "-"]
        if self.spec["securityContext"]["seccompProfile"]["type"] == "RuntimeDefault":
            argv = ["python3", "/opt/testbed/forbid_user_namespaces.py", *argv]
        with open(self.folder / "log", "wb") as log:
            command = self.as_user([*self.own["command"], *self.own["args"]])
            self.process = subprocess.Popen([*argv, *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.started = now()

    def mount(self, mount: Object) -> list[str]:
        (volume,) = (volume for volume in self.spec["volumes"] if volume["name"] == mount["name"])
        source, group = self.folder / "volumes" / mount["name"], self.spec["securityContext"]["fsGroup"]
        source.mkdir(parents=True, exist_ok=True)
        os.chown(source, 0, group)
        source.chmod(0o2777)
        if "persistentVolumeClaim" in volume:
            claim = call("GET", f"{self.space}/persistentvolumeclaims/{volume['persistentVolumeClaim']['claimName']}")
            source = Path(call("GET", f"persistentvolumes/{claim['spec']['volumeName']}")["spec"]["hostPath"]["path"])
        elif "secret" in volume:
            for name, data in call("GET", f"{self.space}/secrets/{volume['secret']['secretName']}")["data"].items():
                (source / name).write_bytes(base64.b64decode(data))
                (source / name).chmod(volume["secret"]["defaultMode"])
        kind, target = "--ro-bind" if mount.get("readOnly") else "--bind", mount["mountPath"]
        return ["--dir", os.path.dirname(target), kind, str(source), target]

    def as_user(self, command: list[str]) -> list[str]:
        security = self.spec["securityContext"]
        ids = f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}", f"--groups={security['fsGroup']}"
        variables = [f"{entry['name']}={entry.get('value', NODE)}" for entry in self.own["env"]]  # or else its node
        limits = "--no-new-privs", "--bounding-set=-all", "--inh-caps=-all", "--ambient-caps=-all"
        return ["setpriv", *ids, *limits, "env", "-i", f"PATH={PATH}", "HOME=/nonexistent", *variables, *command]

    def init(self) -> int:
        """Raises OSError or ValueError unless it runs."""
        pid = self.process.pid if self.process else 0
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError, ValueError):
            os.kill(self.init(), number)

    def memory_kb(self) -> int:
        total = 0
        with contextlib.suppress(OSError, ValueError):
            for path in Path(f"/proc/{self.init()}/root/proc").glob("[0-9]*/status"):
                with contextlib.suppress(OSError):
                    total += sum(map(int, re.findall(r"RssAnon:\s+(\d+)", path.read_text())))
        return total

    def publish(self) -> None:
        state: Object
        if self.process is None:
            message = f'Back-off pulling image "{self.own["image"]}"' if self.reason else None
            phase, state = "Pending", {"waiting": {"reason": self.reason or "ContainerCreating", "message": message}}
        elif (code := self.process.poll()) is None:
            phase, state = "Running", {"running": {"startedAt": self.started}}
        else:
            reason = self.reason or ("Error" if code else "Completed")
            state = {"terminated": {"exitCode": code, "reason": reason, "startedAt": self.started}}
            phase = "Failed" if code else "Succeeded"
        if state != self.published:
            named = {"name": self.own["name"], "image": self.own["image"], "imageID": "", "restartCount": 0}
            status = {"phase": phase, "containerStatuses": [{**named, "ready": phase == "Running", "state": state}]}
            call("PATCH", f"{self.space}/pods/{self.name}/status", {"status": status})
            self.published = state


def kilobytes(quantity: str) -> int:
    return int(quantity[:-2]) << {"Ki": 0, "Mi": 10, "Gi": 20}[quantity[-2:]]


def answer_for_logs(connection: ServerConnection, request: Any) -> Any:
    url = urlsplit(request.path)
    container = containers.get(url.path.split("/")[3])
    if container is None or container.process is None:
        return connection.respond(HTTPStatus.BAD_REQUEST, "the container is waiting to start")
    if url.path.startswith("/containerLogs/"):
        lines = (container.folder / "log").read_text(errors="replace").splitlines(keepends=True)
        return connection.respond(HTTPStatus.OK, "".join(lines[-int(parse_qs(url.query).get("tailLines", "0")[0]) :]))
    return None if container.is_running() else connection.respond(HTTPStatus.NOT_FOUND, "container not found")


def execute(connection: ServerConnection) -> None:
    """The protocol v4.channel.k8s.io, with stdin and stdout."""
    url = urlsplit(connection.request.path)
    container = containers[url.path.split("/")[3]]
    enter = ["nsenter", f"--target={container.init()}", "--mount", "--pid", "--uts", "--ipc", "--root", "--wd"]
    argv = [*enter, *container.as_user(parse_qs(url.query)["command"])]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdin and process.stdout
        threading.Thread(target=forward, args=(process.stdout.fileno(), connection), daemon=True).start()
        with contextlib.suppress(ConnectionClosed, OSError):
            for message in connection:
                process.stdin.write(message[1:])


def forward(stdout: int, connection: ServerConnection) -> None:
    with contextlib.suppress(ConnectionClosed, OSError):
        connection.send(b"\1")
        while data := os.read(stdout, 32 << 10):
            connection.send(b"\1" + data)
    connection.close()


def register() -> None:
    arch = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    capacity = {"cpu": "16", "memory": "32Gi", "ephemeral-storage": "200Gi", "pods": "110", "nvidia.com/gpu": "2"}
    status = {
        "capacity": capacity,
        "addresses": [{"type": "InternalIP", "address": ADDRESS}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    labels = {"kubernetes.io/arch": arch, "kubernetes.io/hostname": NODE, "nvidia.com/gpu.present": "true"}
    call("POST", "nodes", {"metadata": {"name": NODE, "labels": labels}, "status": status})


def synchronise() -> None:
    pods = {pod["metadata"]["name"]: pod for pod in call("GET", f"pods?fieldSelector=spec.nodeName={NODE}")["items"]}
    for name in containers.keys() - pods.keys():
        containers[name].signal(signal.SIGKILL)
        if not containers[name].is_running():
            shutil.rmtree(containers.pop(name).folder, ignore_errors=True)
    for name, pod in pods.items():
        containers.setdefault(name, Container(pod)).follow(pod)


def main() -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(CERTIFICATE, KEY)
    options = {"subprotocols": ["v4.channel.k8s.io"], "process_request": answer_for_logs, "compression": None}
    threading.Thread(target=serve(execute, ADDRESS, 10250, ssl=tls, **options).serve_forever, daemon=True).start()
    register()
    while True:
        try:
            synchronise()
        except requests.RequestException as error:
            print(error, flush=True)
        time.sleep(0.5)


if __name__ == "__main__":
    main()
