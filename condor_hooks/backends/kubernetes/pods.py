"""What a pod's status means for its allocation. Nothing here does I/O."""

from __future__ import annotations

import datetime
from typing import Any

from condor_hooks.backends import BatchId, BatchState, ListedJob
from condor_hooks.backends.kubernetes import CONTAINER
from condor_hooks.common.text import printable

Object = dict[str, Any]
_GIVE_UP = 300  # A kubelet that has not ended a pod this long after its grace period is gone.
STUCK = "Terminating for too long"


def listed(pod: Object, now: float) -> ListedJob:
    metadata, status, state = pod["metadata"], pod.get("status", {}), _container_state(pod)
    deleted, ended, phase = metadata.get("deletionTimestamp"), state.get("terminated"), status.get("phase", "Pending")
    disruption = _condition(pod, "DisruptionTarget", "True")
    reason, has_run = "", bool("running" in state or (ended and ended.get("startedAt")))
    if ended or phase in ("Succeeded", "Failed"):  # A template's other containers may outlast ours.
        kind = BatchState.ENDED
        word = status.get("reason") or disruption.get("reason") or (ended or {}).get("reason") or phase
        reason = status.get("message") or disruption.get("message") or (ended or {}).get("message", "")
    elif deleted and now > _time(deleted) + _GIVE_UP:
        kind, word = BatchState.ENDED, STUCK
    elif has_run:
        kind, word = BatchState.RUNNING, "Terminating" if deleted else "Running"
    else:
        kind, word, reason = BatchState.PENDING, "Terminating" if deleted else "Pending", _obstacle(pod)
    return ListedJob(
        BatchId(metadata["name"]),
        metadata["name"],
        kind,
        printable(word),
        printable(reason[:500]),
        ending=bool(deleted),
        ran=has_run if kind is BatchState.ENDED else None,
        cancelled=bool(deleted or disruption or status.get("reason") == "Evicted"),
    )


def can_answer(pod: Object) -> bool:
    """Whether our container runs. The cluster takes only Ready from the pods of a host that has fallen silent."""
    is_silent = _condition(pod, "Ready", "False") and _condition(pod, "ContainersReady", "True")
    return "running" in _container_state(pod) and not is_silent


def _obstacle(pod: Object) -> str:
    initial = pod.get("status", {}).get("initContainerStatuses", ())
    states = [*(container.get("state", {}) for container in initial), _container_state(pod)]
    waits = [_condition(pod, "PodScheduled", "False"), *(state.get("waiting") for state in states)]
    found = next(filter(None, waits), {})
    return ": ".join(filter(None, (found.get("reason"), found.get("message"))))


def _container_state(pod: Object) -> Object:
    containers = pod.get("status", {}).get("containerStatuses", ())
    return next((container.get("state", {}) for container in containers if container["name"] == CONTAINER), {})


def _condition(pod: Object, kind: str, value: str) -> Object:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((entry for entry in conditions if (entry["type"], entry["status"]) == (kind, value)), {})


def _time(text: str) -> float:
    return datetime.datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z").timestamp()
