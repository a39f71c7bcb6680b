"""The startd's GPU script: it surveys the devices, prints their attributes, and takes unhealthy ones offline."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Mapping

from condor_hooks.agent.gpus import probe
from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.condor import config
from condor_hooks.condor.tools import tool
from condor_hooks.gpu import settings
from condor_hooks.protocol import cuda_runtimes, gpu_ads
from condor_hooks.protocol.gpus import Survey

_SURVEY_FILE = "condor_hooks_gpus"  # in $(LOCK): the devices that the startd has, and what the trials showed
_PROMISED = ".promised"  # beside it: the survey from which the startd took its devices' ads
_APPEARED_LATE = "it has appeared since the startd began, and needs condor_restart -startd"


def resource(for_startd: bool) -> list[str]:
    """The devices, for a startd that is starting. They are idle, so the trials run and no earlier survey counts."""
    survey, _ = _survey(for_startd, afresh=True)
    return gpu_ads.lines(gpu_ads.resource(survey))


def attributes(for_startd: bool, offline: str) -> list[str]:
    """The periodic attributes. There are always some, because without output the startd keeps the previous ones.

    `offline` lists the devices that the startd has offline now.
    """
    survey, prefix = _survey(for_startd, afresh=False)
    unhealthy = ",".join(gpu_ads.unhealthy(survey))
    if for_startd and unhealthy != offline:
        try:
            _set_offline(unhealthy)
        except Error as error:
            reason = gpu_ads.node(survey, prefix)[gpu_ads.PROBLEM].strip('"')[:500]
            survey = survey._replace(problem=f"{reason}; the startd cannot be told which GPUs are offline: {error}")
    return gpu_ads.lines(gpu_ads.node(survey, prefix))


def _survey(for_startd: bool, afresh: bool) -> tuple[Survey, str]:
    knobs: Mapping[str, str] = {}
    problem = ""
    try:
        knobs = _knobs()
        chosen = settings.load(knobs)
    except Error as error:
        # A startd that starts with no GPUs needs a restart to get them, so the defaults stand in.
        chosen, problem = settings.load({}), " ".join(str(error).split())
    path = os.path.join(knobs["LOCK"], _SURVEY_FILE) if knobs.get("LOCK") else ""
    previous = None if afresh else _stored_survey(path)
    trials = previous.trials if problem and previous else chosen.trials
    survey = probe.survey(trials, previous, chosen.timeout, f"{path}.lock" if path and for_startd else "")
    if previous is not None:
        known_ids = {device.id for device in previous.devices if device.problem != _APPEARED_LATE}
        survey = survey._replace(
            devices=[
                device if device.id in known_ids else device._replace(problem=_APPEARED_LATE)
                for device in survey.devices
            ]
        )
    if path and for_startd and survey != previous:
        try:
            for suffix in ("", _PROMISED) if afresh else ("",):
                codec.write(path + suffix, survey, 0o644)
        except OSError as error:
            problem = problem or f"cannot write {path}: {error.strerror}"
    if path and not afresh and (promised := _stored_survey(path + _PROMISED)):
        survey = _held_to(promised, survey)
    return survey._replace(problem="; ".join(filter(None, (problem, survey.problem)))), chosen.prefix


def _held_to(promised: Survey, survey: Survey) -> Survey:
    """A startd never renews a device's ad, so a device is unhealthy while that promises a runtime which it has lost."""
    before = {device.id: {*cuda_runtimes.supported(promised, device)} for device in promised.devices}
    devices = []
    for device in survey.devices:
        lost = before.get(device.id, set()) - {*cuda_runtimes.supported(survey, device)}
        problem = (
            f"it no longer runs CUDA {cuda_runtimes.text(max(lost))}, and needs condor_restart -startd" if lost else ""
        )
        devices.append(device._replace(problem=device.problem or problem))
    return survey._replace(devices=devices)


def _knobs() -> dict[str, str]:
    """A host without HTCondor can be probed too."""
    if shutil.which("condor_config_val"):
        return config.read()
    given = {name.upper(): value for name, value in os.environ.items()}
    return {name.removeprefix("_CONDOR_"): value for name, value in given.items() if name.startswith("_CONDOR_")}


def _stored_survey(path: str) -> Survey | None:
    with contextlib.suppress(OSError, Refused):
        return codec.read(Survey, path)
    return None


def _set_offline(ids: str) -> None:
    """Only a knob can take a device offline. It is set with -rset, so that it lasts until the startd restarts."""
    tool("condor_config_val", "-startd", "-rset", f"{settings.OFFLINE} = {ids}")
    tool("condor_reconfig", "-daemon", "startd")
