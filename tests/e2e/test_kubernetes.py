"""Pods as nodes, under a real API server, scheduler and controller manager at the security level `restricted`."""

import copy
import json
import re
import time
from pathlib import Path

import pytest
from levers import extra_file, trace_command
from pods import GATES, SITE, TEMPLATE, WITH_GATES, Gated, Pods

from condor_hooks.testbed import boot, cluster, gpus
from condor_hooks.testbed.host import wait_for

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
# What a job tries in order to get the token. It prints each way that works.
THIEF = r"""
for file in /condor-hooks/secret/token /condor-hooks/rendezvous/*/token /condor-hooks/scratch/*/tokens/allocation \
    /proc/[0-9]*/root/condor-hooks/secret/token /proc/[0-9]*/cwd/../tokens/allocation; do
    cat $file && echo reads $file; ln $file link && echo links $file; mv $file moved && echo moves $file
done
for pid in $(pgrep -f 'condor_start|condor_shared_port|agent.pyz|starter_wrapper'); do
    (: </proc/$pid/mem) && echo traces $(cat /proc/$pid/comm)
done
for file in /condor-hooks/scratch/*/{condor_config,setup,readiness,bin/starter} /condor-hooks/rendezvous/reports/new; do
    [ -d ${file%/*} ] || continue
    (: >>$file) && echo writes $file; python3 -c 'import os, sys; os.truncate(sys.argv[1], 9)' $file && echo cuts $file
done
rm /condor-hooks/scratch/*/only_user && echo frees the pod
ls -d /var/run/secrets /run/secrets
"""


@pytest.fixture(scope="module")
def installed(pool):
    """As an administrator would: the file is copied, and the cluster starts at the bridge's first request."""
    pods, knobs = Pods(pool), (boot.FILES / "kubernetes.conf").read_text()
    cluster.install(pool.rig)
    with extra_file(pool.bridge, "/etc/condor/config.d/96-kubernetes.conf", knobs, 0o644):
        pool.configure()
        wait_for("the cluster", pods.kube.path("/etc/kubernetes/ready").exists)
        pods.add_claim("gates", GATES)
        yield pods
    pool.configure()
    pods.kube.kill("KILL", pods.kube.pids("^(etcd|kube-|python3 /opt/testbed/kubelet)"))


@pytest.fixture
def pods(installed):
    installed.command("resume", "K8S")
    yield installed
    installed.clear()


@pytest.mark.both_series
def test_jobs_bring_one_pod_whose_slot_has_its_limits_and_nothing_is_left_afterwards(pods):
    pods.configure(POD_DISK="3GB", NODE_MEMORY=3000, NODE_CPUS=3, HEARTBEAT_INTERVAL="2s")
    began, jobs = time.time(), [Gated(pods, "accounting_group = pods") for _ in range(2)]
    (name,) = {job.running() for job in jobs}
    (pod,), (secret,), (slot,) = pods.get("pods"), pods.get("secrets"), wait_for("the slot", pods.slots)
    limits = {"cpu": "3", "memory": "3000Mi", "ephemeral-storage": "3Gi"}
    assert pod["spec"]["containers"][0]["resources"] == {"limits": limits, "requests": limits}
    sizes = [slot[key] for key in ("TotalSlotCpus", "TotalSlotMemory", "DetectedCpus", "DetectedMemory", "TotalDisk")]
    assert sizes == [3, 3000, 3, 3000, 3 << 20]
    assert (slot["CondorHooksBatchId"], slot["CondorHooksNode"]) == (name, "kube")
    assert [owner["uid"] for owner in secret["metadata"]["ownerReferences"]] == [pod["metadata"]["uid"]]
    assert not [volume for volume in pod["spec"]["volumes"] if "projected" in volume]
    wait_for("its cores in the status", lambda: pods.status()["cores"]["claimed"] == 2)
    for job in jobs:
        job.finish()
        wait_for("its end in the ledger", lambda job=job: "exited 0" in pods.command("logs", job.job.id))
    pods.configure(IDLE_TIMEOUT="1s")
    wait_for("nothing", lambda: not (pods.status()["allocations"] or pods.get("pods,secrets") or pods.slots()))
    assert pods.submissions(began) == 1 and pods.status()["core_hours"] > 0


@pytest.mark.both_series
def test_a_pod_without_user_namespaces_keeps_its_token_and_serves_one_user(pods):
    pods.configure()
    first = Gated(pods, before=f"({THIEF}) >stolen 2>/dev/null")
    own = first.running()
    wait_for("the slot's user", lambda: [slot for slot in pods.slots() if slot.get("CondorHooksOnlyUser")])
    (slot,) = pods.slots()
    assert (slot["CondorHooksConfinement"], slot["CondorHooksOnlyUser"]) == ("landlock", "alice@testbed.test")
    second, others = Gated(pods), Gated(pods, user="bob")
    assert (second.running() == own, others.running() == own) == (True, False)
    for job in (first, second, others):
        job.finish()
    assert first.job.read("stolen") == ""


def test_a_second_user_who_matches_before_the_slot_knows_is_sent_back_unharmed(pods):
    """The slot's own START is taken away, so the race always happens."""
    pods.configure(MAX_ALLOCATIONS=1, PROLOGUE="export _condor_START=true")
    first = Gated(pods)
    first.running()
    others = Gated(pods, user="bob")
    wait_for("the refusal", lambda: "another user" in others.job.log or others.starts)
    assert not others.starts and others.job.queued()[0]["JobStatus"] != 5
    first.finish()


def test_a_pod_with_user_namespaces_confines_the_jobs_of_two_users(pods):
    template = copy.deepcopy(WITH_GATES)
    template["spec"] |= {"hostUsers": False, "securityContext": {"seccompProfile": {"type": "Unconfined"}}}
    template["spec"]["containers"][0]["securityContext"] = {"procMount": "Unmasked"}
    pods.configure(template)
    refused = pods.bridge.attempt("condor-hooks", "check", "K8S")
    assert refused.returncode and re.search("FAIL +K8S pod .*violates PodSecurity", refused.stderr)
    level = "pod-security.kubernetes.io/enforce={}"
    pods.kubectl("label", "--overwrite", "namespace", "condor-hooks", level.format("privileged"))
    try:
        first = Gated(pods, before=f"({THIEF}) >stolen 2>/dev/null")
        own = first.running()
    finally:
        pods.kubectl("label", "--overwrite", "namespace", "condor-hooks", level.format("restricted"))
    others = Gated(pods, user="bob")
    assert others.running() == own and pods.slots()[0]["CondorHooksConfinement"] == "namespaces"
    for job in (first, others):
        job.finish()
    assert first.job.read("stolen") == ""


def test_a_job_reruns_when_its_pod_is_deleted_evicted_or_killed_for_memory(pods):
    pods.configure(NODE_MEMORY=700, ENFORCE_MEMORY="false")
    hog = f"rm {GATES}/hog; python3 -c 'import time; x = b\"x\" * (800 << 20); time.sleep(600)'"
    job = Gated(pods, "job_lease_duration = 20", before=f"(until [ -e {GATES}/hog ]; do sleep 0.2; done; {hog}) &")
    pods.kubectl("delete", "pod", "--wait=false", job.running())
    name = job.running(2)
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    pods.kubectl("create", "--raw", f"/api/v1/namespaces/condor-hooks/pods/{name}/eviction", "-f", "-", stdin=eviction)
    job.running(3)
    pods.kube.write(f"{GATES}/hog", "1", 0o666)
    last = job.running(4)
    wait_for("no slot of a dead pod", lambda: [slot["CondorHooksBatchId"] for slot in pods.slots()] == [last])
    job.finish(starts=4)
    assert len({*job.starts}) == 4 and "reports OOMKilled" in pods.command("decisions", "K8S")


def test_a_job_without_request_disk_is_held_before_its_pod_would_be_evicted(pods):
    pods.configure(POD_DISK="200MB", NODE_CPUS=2)
    job = pods.pool.submit("head -c 120M /dev/zero >large; sleep 600", site=SITE)
    wait_for("the hold", lambda: "over its disk limit of 80 megabytes" in job.log)


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"POD_SELECTOR": "disk = fast"}, "Unschedulable: 0/1 nodes are available: 1 node(s) didn't match"),
        ({"POD_IMAGE": "registry.example.org/absent"}, 'ImagePullBackOff: Back-off pulling image "registry.example'),
    ],
    ids=["no host", "no image"],
)
def test_a_pod_that_cannot_start_waits_alone_with_the_clusters_reason(pods, knobs, reason):
    pods.configure(**knobs, QUEUE_WAIT_ALARM="5s")
    began, job = time.time(), Gated(pods)
    pods.says(reason)
    assert reason in pods.command("why", job.job.id)
    wait_for("the alarm", lambda: pods.status()["alarms"])
    assert pods.submissions(began) == len(pods.names()) == 1


@pytest.mark.parametrize("kind", ["pods", "secrets"])
def test_a_quota_is_named_and_leaves_nothing_and_the_job_runs_once_it_is_lifted(pods, kind):
    pods.configure()
    pods.create("ResourceQuota", "none", spec={"hard": {kind: "0"}})
    try:
        wait_for("the quota's count", lambda: pods.get("resourcequota")[0]["status"].get("used"))
        job = Gated(pods)
        pods.says(f"exceeded quota: none, requested: {kind}=1")
        pods.command("pause", "K8S")
        wait_for("nothing", lambda: not (pods.status()["allocations"] or pods.get("pods,secrets")))
    finally:
        pods.kubectl("delete", "resourcequota", "none")
    pods.command("resume", "K8S")
    job.running()
    job.finish()


def test_a_job_outlasts_an_absent_api_server_a_refused_credential_and_a_new_daemon(pods):
    pods.configure(HEARTBEAT_INTERVAL="2s", HEARTBEAT_TIMEOUT="20s")
    began, job = time.time(), Gated(pods)
    name = job.running()
    wait_for("its report", lambda: pods.status()["cores"]["claimed"])
    with pods.without_api_server():
        pods.says("does not answer")
        time.sleep(25)  # beyond the heartbeat timeout
    wait_for("the cluster again", lambda: not pods.status()["problem"])
    kubeconfig = pods.bridge.path(cluster.KUBECONFIG)
    good = kubeconfig.read_text()
    try:
        kubeconfig.write_text(good.replace('token: "', 'token: "expired'))
        pods.bridge.kill("KILL", pods.bridge.pids("condor_hooks daemon bridge"))
        pods.says("refuses the credential")
    finally:
        kubeconfig.write_text(good)
    job.finish()
    wait_for("its end in the ledger", lambda: "exited 0" in pods.command("logs", job.job.id))
    assert (pods.names(), pods.submissions(began)) == ([name], 1)


def test_a_pod_whose_secret_never_came_is_replaced(pods):
    pods.configure(POD_SELECTOR="disk=fast")
    Gated(pods)
    (name,) = wait_for("the Secret", lambda: pods.names("secrets"))
    pods.kubectl("delete", "secret", name)
    pods.configure(POD_SELECTOR="disk=fast")
    wait_for("another pod", lambda: (names := pods.names()) and name not in names and names == pods.names("secrets"))


def test_a_revoked_token_ends_its_pod(pods):
    pods.configure()
    job = Gated(pods)
    name = job.running()
    assert "Startds removed: 1" in pods.command("revoke", "K8S", name.rpartition("-")[2])
    assert job.running(2) != name
    job.finish(starts=2)
    wait_for("its end", lambda: name not in pods.names() + pods.names("secrets"))


def test_check_tries_the_permissions_the_template_and_a_real_pod_and_trace_follows_a_job(pods):
    pods.configure(PROLOGUE="export TOOL=loaded", SELF_TEST='test "$TOOL" = loaded')
    shown = pods.command("check", "--node", "K8S")
    for line in ("ok +K8S cores +kube: 4 cores", "memory +kube: 4096 MB", "serves one user", "has joined the pool"):
        assert re.search(line, shown), shown
    wait_for("nothing", lambda: not pods.get("pods,secrets"))
    trace = [word.replace("DEMO", "K8S") for word in trace_command(pods.pool)[1:]]
    assert re.search(r"(?s)an allocation is submitted.*begins with 1 core on kube.*exited 0", pods.command(*trace))
    pods.bridge.write(TEMPLATE, "spec:\n  volums: []\n")
    assert 'unknown field "spec.volums"' in pods.bridge.attempt("condor-hooks", "check", "K8S").stderr
    pods.kubectl("patch", "role", "condor-hooks", "--type=json", '-p=[{"op": "remove", "path": "/rules/1"}]')
    try:
        assert "may not create pods/exec" in pods.bridge.attempt("condor-hooks", "check", "K8S").stderr
    finally:
        pods.kubectl("apply", "-f", "/etc/kubernetes/role.yaml")


def test_an_image_without_htcondor_is_named_in_the_status(pods):
    pods.configure(CONDOR_DIR="/absent")
    Gated(pods)
    pods.says("condor_startd is not in /absent/sbin")


def test_the_worked_example_runs_a_gpu_job_with_cvmfs_on_a_tainted_host(pods):
    lines = re.findall(r"(?m)^CONDOR_HOOKS_SITE_CLOUD_(\w+) = (.*)", (EXAMPLES / "kubernetes.conf").read_text())
    pods.configure(**{**dict(lines), "SITE_NAME": SITE})
    pods.bridge.write(TEMPLATE, (EXAMPLES / "kubernetes-pod.yaml").read_text())
    pods.add_claim("cvmfs", "/srv/cvmfs")
    pods.kube.write("/srv/cvmfs/release", "found\n")
    gpus.install(pods.kube, gpus.state([gpus.T4]))
    pods.kubectl("taint", "node", "kube", "nvidia.com/gpu:NoSchedule")
    try:
        commands = "request_gpus = 1\nrequire_gpus = Capability == 7.5"
        job = pods.pool.submit("cat /cvmfs/release; echo $CUDA_VISIBLE_DEVICES", commands, site=SITE)
        job.wait()
        assert job.read() == f"found\n{gpus.T4.id}\n"
        assert pods.get("pods")[0]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    finally:
        pods.kubectl("taint", "node", "kube", "nvidia.com/gpu-")
        gpus.remove(pods.kube)


def test_a_server_that_answers_429_gets_no_pod_until_it_has_room_and_then_one(pods):
    pods.configure()
    with pods.without_room_for_creations():
        job = Gated(pods)
        pods.says("too many requests (429)")
        assert not pods.get("pods,secrets")
    assert [job.running()] == pods.names()
    job.finish()


def test_a_list_of_several_pages_is_read_whole(pods):
    metadata = ({"name": f"many-{number}", "labels": {"many": "yes"}} for number in range(450))
    items = [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": entry} for entry in metadata]
    pods.kubectl(
        "create", "--validate=false", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    )
    pods.bridge.write("/root/admin", pods.kube.path("/etc/kubernetes/admin").read_text(), 0o600)
    script = "from condor_hooks.backends.kubernetes import Cluster, api\n"
    script += "print(len(api.Api(Cluster('/root/admin', '', 60, 1)).list('configmaps', 'many')))"
    assert pods.bridge.run("python3", "-c", script) == "450\n"
