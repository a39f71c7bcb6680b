"""The Distribution project's registry on the host `conditions`. Like Docker Hub, it wants a token even to pull."""

import contextlib
import json
import time

import apps
import jwt

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.services import ORIGIN_ROOT

HOST = "conditions.testbed.test:5000"
FOLDER = "/srv/registry"
REPOSITORIES = [f"{project}/{name}" for project in ("grid", "other") for name in ("app", "sif")]
CONFIGURATION = {
    "version": "0.1",
    "http": {"addr": ":5000"},
    "storage": {"filesystem": {"rootdirectory": f"{FOLDER}/data"}},
    "auth": {
        "token": {
            "realm": "http://conditions/token",
            "service": "registry",
            "issuer": "testbed",
            "rootcertbundle": f"{FOLDER}/cert",
        }
    },
}
PUSH = """import json, pathlib, sys, requests
url, tag, token, entries = json.load(sys.stdin)
session = requests.Session()
session.headers["Authorization"] = f"Bearer {token}"
for digest, media_type in entries:
    data = pathlib.Path(sys.argv[1], digest).read_bytes()
    if media_type.endswith("+json") and "config" not in media_type and "container" not in media_type:
        version = tag if digest == entries[-1][0] else digest
        done = session.put(f"{url}/manifests/{version}", data, headers={"Content-Type": media_type})
    else:
        done = session.put(session.post(f"{url}/blobs/uploads/").headers["Location"], data, params={"digest": digest})
    assert done.ok, done.text
"""


class Registry:
    def __init__(self, pool):
        self._pool, self._host = pool, pool.rig["conditions"]
        self.bin = apps.install("apptainer")
        self.knobs = f"CONDOR_HOOKS_APPTAINER = {self.bin}/apptainer\n"
        self.knobs += f"CONDOR_HOOKS_SITE_DEMO_REGISTRIES = http://{HOST}/grid\n"

    def start(self):
        host = self._host
        if not self._pool.bridge.path(self.bin).exists():
            apps.lend(self._pool.bridge, "apptainer")
        host.write(f"{FOLDER}/config.yml", json.dumps(CONFIGURATION))
        host.shell(f"cd {FOLDER}; openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=testbed -keyout key -out cert")
        certificate = "".join(host.path(f"{FOLDER}/cert").read_text().splitlines()[1:-1])
        access = [{"type": "repository", "name": name, "actions": ["pull", "push"]} for name in REPOSITORIES]
        now = int(time.time())
        claims = {"iss": "testbed", "aud": "registry", "nbf": now - 60, "exp": now + 86400, "access": access}
        self._token = jwt.encode(claims, host.path(f"{FOLDER}/key").read_text(), "RS256", {"x5c": [certificate]})
        host.write(f"{ORIGIN_ROOT}/token", json.dumps({"token": self._token}))
        host.shell(f"OTEL_TRACES_EXPORTER=none docker-registry serve {FOLDER}/config.yml &>{FOLDER}/log </dev/null &")
        wait_for("the registry", lambda: "listening on" in self.log())

    def stop(self):
        self._host.kill("KILL", self._host.pids("^docker-registry serve"))
        self._host.run("rm", "-r", FOLDER)

    def log(self):
        path = self._host.path(f"{FOLDER}/log")
        return path.read_text() if path.exists() else ""

    def push(self, name, store):
        """The last entry of the store gets the tag. Returns a submit command for it."""
        repository, _, tag = name.partition(":")
        for digest, (_, data) in store.items():
            self._host.path(f"{FOLDER}/{digest}").write_bytes(data)
        entries = [(digest, media_type) for digest, (media_type, _) in store.items()]
        task = json.dumps([f"http://{HOST}/v2/{repository}", tag or "latest", self._token, entries])
        self._host.run("python3", "-c", PUSH, FOLDER, stdin=task)
        return f"container_image = docker://{HOST}/{name}"

    def push_sif(self, name, path):
        """With Apptainer's own client, from a file on the access point."""
        bridge = self._pool.bridge
        bridge.path("/tmp/pushed.sif").write_bytes(self._pool.ap.path(path).read_bytes())
        bridge.run(f"{self.bin}/apptainer", "push", "-U", "--no-https", "/tmp/pushed.sif", f"oras://{HOST}/{name}")
        return f"container_image = oras://{HOST}/{name}"


@contextlib.contextmanager
def running(pool):
    registry = Registry(pool)
    registry.start()
    try:
        yield registry
    finally:
        registry.stop()
