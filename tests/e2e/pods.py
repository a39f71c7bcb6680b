"""The testbed's site of pods, and what tests do to its cluster."""

import contextlib
import json
import secrets
import subprocess

from condor_hooks.testbed import cluster
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import HELD, TERMINATED

SITE = "T3_DEMO_K8S"
TEMPLATE = "/etc/condor/hpc/pod.yaml"
# Tests steer their jobs through a volume that all pods have.
GATES = "/srv/gates"
WITH_GATES = {
    "spec": {
        "containers": [{"volumeMounts": [{"name": "gates", "mountPath": GATES}]}],
        "volumes": [{"name": "gates", "persistentVolumeClaim": {"claimName": "gates"}}],
    }
}


class Pods:
    def __init__(self, pool):
        self.pool, self.bridge, self.kube = pool, pool.bridge, pool.rig["kube"]

    def kubectl(self, *arguments, stdin=""):
        return self.kube.run("kubectl", *arguments, stdin=stdin)

    def get(self, kind, *options):
        return json.loads(self.kubectl("get", kind, "-o", "json", *options))["items"]

    def names(self, kind="pods"):
        return [item["metadata"]["name"] for item in self.get(kind)]

    def create(self, kind, name, **fields):
        body = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("create", "-f", "-", stdin=json.dumps(body))

    def add_claim(self, name, path):
        size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        self.kube.run("install", "-d", "-m", "777", path)
        self.create("PersistentVolume", name, spec={**size, "capacity": {"storage": "1Gi"}, "hostPath": {"path": path}})
        requests = {"requests": {"storage": "1Gi"}}
        self.create("PersistentVolumeClaim", name, spec={**size, "volumeName": name, "resources": requests})

    def configure(self, template=WITH_GATES, **knobs):
        self.bridge.write(TEMPLATE, json.dumps(template))
        knobs = {"POD_TEMPLATE": TEMPLATE, "BINDS": GATES, "IDLE_TIMEOUT": "5m", **knobs}
        self.pool.configure("".join(f"CONDOR_HOOKS_SITE_K8S_{name} = {value}\n" for name, value in knobs.items()))

    def command(self, *arguments):
        return self.bridge.run("condor-hooks", *arguments)

    def status(self):
        return json.loads(self.command("status", "K8S", "--json"))[0]

    def says(self, text):
        """Wait until the status has this text."""
        wait_for(f"the status to say {text!r}", lambda: text in self.command("status", "K8S"))

    def slots(self):
        return self.pool.slots('PartitionableSlot && CondorHooksSite == "K8S"')

    def submissions(self, since):
        decisions = json.loads(self.command("decisions", "K8S", "--json"))
        return sum(decision["action"] == "submit" and decision["time"] > since for decision in decisions)

    def clear(self):
        """Nothing may be left of the site, in the cluster or in the pool."""
        self.pool.ap.attempt("condor_rm", "-all")
        self.command("drain", "K8S")
        wait_for("no pod and no Secret", lambda: not (self.status()["allocations"] or self.get("pods,secrets")))
        wait_for("no slot", lambda: not self.slots())
        wait_for("an empty queue", lambda: not self.pool.ap.run("condor_q", "-all", "-af", "ClusterId"))

    def without_api_server(self):
        return cluster.without_api_server(self.kube)

    @contextlib.contextmanager
    def without_room_for_creations(self):
        """The bridge's creations of pods get a priority level that serves one at a time, and that one never ends."""
        flow = {"apiVersion": "flowcontrol.apiserver.k8s.io/v1"}
        limited = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
        self.create("PriorityLevelConfiguration", "closed", **flow, spec={"type": "Limited", "limited": limited})
        bridge = {"kind": "ServiceAccount", "serviceAccount": {"name": "condor-hooks", "namespace": "condor-hooks"}}
        creation = {"verbs": ["create"], "apiGroups": [""], "resources": ["pods"], "namespaces": ["*"]}
        schema = {"priorityLevelConfiguration": {"name": "closed"}, "matchingPrecedence": 2}
        schema["rules"] = [{"subjects": [bridge], "resourceRules": [creation]}]
        self.create("FlowSchema", "closed", **flow, spec=schema)
        create = ["kubectl", "create", "--as=system:serviceaccount:condor-hooks:condor-hooks", "-f", "-"]
        create += ["--raw", "/api/v1/namespaces/condor-hooks/pods"]

        def executes(count):
            line = f'current_executing_requests{{flow_schema="closed",priority_level="closed"}} {count}'
            return line in self.kubectl("get", "--raw", "/metrics")

        try:
            wait_for("the level", lambda: self.kube.attempt(*create).returncode and executes(0))
            with subprocess.Popen(self.kube.argv(create), stdin=subprocess.PIPE):
                wait_for("the endless request", lambda: executes(1))
                yield
        finally:
            self.kubectl("delete", "flowschema", "closed")


class Gated:
    """A job that runs until the test lets it finish. Like many real jobs, it exits with 0 when it is told to stop."""

    def __init__(self, pods, commands="", before="", then="", user="alice"):
        self.kube, self.marks = pods.kube, f"{GATES}/{secrets.token_hex(4)}"
        script = f"trap 'exit 0' TERM\n{before}\nhostname >>{self.marks}.starts\n"
        script += f"until [ -e {self.marks}.gate ]; do sleep 0.2; done\n{then}\necho done on $(hostname)"
        self.job = pods.pool.submit(script, commands, site=SITE, user=user)

    @property
    def starts(self):
        path = self.kube.path(f"{self.marks}.starts")
        return path.read_text().split() if path.exists() else []

    def running(self, times=1):
        """Wait for a start, and return its pod."""
        wait_for(f"start {times} of job {self.job.id}", lambda: len(self.starts) >= times)
        return self.starts[times - 1]

    def finish(self, starts=1):
        self.kube.write(f"{self.marks}.gate", "")
        self.job.wait(reruns=True)
        assert self.job.read() == f"done on {self.starts[-1]}\n"
        assert (len(self.starts), self.job.count(TERMINATED), self.job.count(HELD)) == (starts, 1, 0)
