"""A Kubernetes site's knobs, its pods' manifests, and what a pod's status means."""

import pytest
from samples import KNOBS, SITE

from condor_hooks.backends import BatchState
from condor_hooks.backends.kubernetes import manifests, pods
from condor_hooks.common.errors import Error
from condor_hooks.config import loading

NOW = 1_800_000_000  # 2027-01-15T08:00:00Z
LEAST = {"BATCH_SYSTEM": "Kubernetes", "POD_IMAGE": "node:1", "SIGNING_KEY": "/key", "LOGIN_HOSTS": "", "DIRECTORY": ""}


def node_type(**knobs):
    config = {**KNOBS, **{SITE + name: value for name, value in {**LEAST, **knobs}.items()}}
    return loading.load(config).hpc_sites["MN"].types["DEFAULT"]


def manifest(template=None, **knobs):
    metadata = {"name": "pod", "labels": {"ours": "1"}}
    return manifests.pod(metadata, "0123abcd", node_type(**knobs).request(3600), template or {})


@pytest.mark.parametrize(
    ("knob", "value", "expected"),
    [
        ("POD_IMAGE", "", "an image with HTCondor"),
        ("POD_IMAGE", "node 1", "an image's name"),
        ("NODES", "2", "an allocation is one pod"),
        ("CONNECTED", "false", "true for Kubernetes"),
        ("LUMBERJACK", "true", "false for Kubernetes"),
        ("LOGIN_HOSTS", "login1", "no login host"),
        ("PARTITION", "main", "POD_SELECTOR"),
        ("STORAGE", "scp://host/data", "reach their storage themselves"),
        ("NAMESPACE", "My_Pods", "small letters"),
        ("POD_SELECTOR", "fast", "'fast' is not one"),
        ("POD_SELECTOR", "disk=fast, disk=slow", "disk has two values"),
        ("POD_TOLERATIONS", "gpu:Never", "'gpu:Never' is not one"),
    ],
)
def test_a_wrong_knob_is_named_with_what_was_expected(knob, value, expected):
    with pytest.raises(Error, match=f"{SITE}{knob} .*{expected}"):
        node_type(**{knob: value})


def test_an_image_without_kubernetes_is_refused():
    with pytest.raises(Error, match=r"BATCH_SYSTEM .*since POD_IMAGE is set"):
        node_type(BATCH_SYSTEM="slurm", LOGIN_HOSTS="login1", DIRECTORY="/gpfs")


@pytest.mark.parametrize("selector", ["a.org/b=c,d=e", "a.org/b = c d = e", 'a.org/b: "c"\nd: e'])
def test_the_knobs_place_the_pod(selector):
    spec = manifest(POD_SELECTOR=selector, POD_TOLERATIONS="gpu:noschedule, for=grid", NODE_ARCH="aarch64")["spec"]
    assert spec["nodeSelector"] == {"kubernetes.io/arch": "arm64", "a.org/b": "c", "d": "e"}
    assert spec["tolerations"] == [
        {"key": "gpu", "operator": "Exists", "effect": "NoSchedule"},
        {"key": "for", "operator": "Equal", "value": "grid"},
    ]


@pytest.mark.parametrize("wrap", [dict, lambda pod: {"kind": "PodTemplate", "template": pod}])
def test_a_template_changes_the_defaults_but_neither_the_knobs_nor_what_a_node_rests_on(wrap):
    own = {"name": "x", "image": "other", "command": ["sleep"], "args": ["1"], "resources": {"limits": {"cpu": "1"}}}
    spec = {
        "containers": [{**own, "volumeMounts": [{"name": "big", "mountPath": "/tmp/"}]}, {"name": "sidecar"}],
        "volumes": [{"name": "scratch", "ephemeral": {}}, {"name": "big", "emptyDir": {}}],
        "securityContext": {"runAsUser": 1000},
        "restartPolicy": "Always",
        "automountServiceAccountToken": True,
    }
    pod = manifest(wrap({"metadata": {"name": "x", "namespace": "y", "labels": {"team": "z"}}, "spec": spec}))
    (node, sidecar), (plain,) = pod["spec"]["containers"], manifest()["spec"]["containers"]
    assert (pod["metadata"]["name"], pod["metadata"]["labels"]) == ("pod", {"team": "z", "ours": "1"})
    assert "namespace" not in pod["metadata"] and sidecar == {"name": "sidecar"}
    assert {**node, "volumeMounts": []} == {**plain, "volumeMounts": []}
    assert (pod["spec"]["restartPolicy"], pod["spec"]["automountServiceAccountToken"]) == ("Never", False)
    assert (pod["spec"]["securityContext"]["runAsUser"], pod["spec"]["securityContext"]["runAsNonRoot"]) == (1000, True)
    volumes, mounts = ([part["name"] for part in parts] for parts in (pod["spec"]["volumes"], node["volumeMounts"]))
    assert sorted(volumes) == sorted({*mounts}) and "tmp" not in mounts and spec["volumes"][0] in pod["spec"]["volumes"]


@pytest.mark.parametrize("template", ["text", ["a"], {"volumes": []}, {"spec": {"volumes": {"a": 1}}}, {"spec": 1}])
def test_a_template_of_another_shape_is_refused(template):
    with pytest.raises(Error, match="expected a Pod or a PodTemplate"):
        manifest(template)


def pod(state=None, deleted=None, **status):
    containers = [{"name": "sidecar", "state": {"running": {}}}, {"name": "node", "state": state or {}}]
    metadata = {"name": "pod", **({"deletionTimestamp": deleted} if deleted else {})}
    return {"metadata": metadata, "status": {"containerStatuses": containers, **status}}


RUNNING, STARTED = {"running": {}}, {"startedAt": "2027-01-15T07:00:00Z"}
PREEMPTED = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}


@pytest.mark.parametrize(
    ("shown", "state", "word", "ran", "cancelled"),
    [
        ({"metadata": {"name": "pod"}}, BatchState.PENDING, "Pending", None, False),
        (pod(RUNNING), BatchState.RUNNING, "Running", None, False),
        (pod(RUNNING, "2027-01-15T07:59:00Z"), BatchState.RUNNING, "Terminating", None, True),
        (pod(RUNNING, "2027-01-15T07:50:00Z"), BatchState.ENDED, pods.STUCK, True, True),
        (pod({"terminated": {**STARTED, "reason": "OOMKilled"}}), BatchState.ENDED, "OOMKilled", True, False),
        (pod({"terminated": STARTED}, phase="Failed", reason="Evicted"), BatchState.ENDED, "Evicted", True, True),
        (pod({"terminated": STARTED}, conditions=[PREEMPTED]), BatchState.ENDED, PREEMPTED["reason"], True, True),
        (pod(phase="Failed", reason="OutOfcpu"), BatchState.ENDED, "OutOfcpu", False, False),
    ],
)
def test_a_pods_state_is_that_of_its_node_container(shown, state, word, ran, cancelled):
    listed = pods.listed(shown, NOW)
    assert (listed.state, listed.word, listed.ran, listed.cancelled) == (state, word, ran, cancelled)


@pytest.mark.parametrize(("containers_ready", "answers"), [("True", False), ("False", True)])
def test_a_pod_on_a_silent_host_is_not_expected_to_answer_but_one_with_an_unready_sidecar_is(containers_ready, answers):
    conditions = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": containers_ready}]
    assert pods.can_answer(pod(RUNNING, conditions=conditions)) == answers
