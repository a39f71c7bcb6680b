"""What the startd's script does."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Mapping

from condor_hooks.agent.gpus import probe
from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.files import write_atomically
from condor_hooks.condor import config
from condor_hooks.condor.tools import tool
from condor_hooks.gpu import ads, settings
from condor_hooks.protocol.gpus import Survey

_MEMORY = "condor_hooks_gpus"  # in $(LOCK): the devices that the startd has, and what the trials showed
_LATE = "it has appeared since the startd began, and needs condor_restart -startd"


def resource(for_startd: bool) -> list[str]:
    """The startd's devices. It is starting, so they are idle, and nothing that an earlier one knew holds."""
    survey, _ = _survey(for_startd, afresh=True)
    return ads.lines(ads.resource(survey))


def attributes(for_startd: bool, offline: str) -> list[str]:
    """There is always output, because the startd keeps the last if there is none.

    `offline` is what the startd has been told to withhold.
    """
    survey, prefix = _survey(for_startd, afresh=False)
    unhealthy = ",".join(ads.unhealthy(survey))
    if for_startd and unhealthy != offline:
        try:
            _withhold(unhealthy)
        except Error as error:
            reason = ads.node(survey, prefix)[ads.PROBLEM].strip('"')[:500]
            survey = survey._replace(problem=f"{reason}; the startd cannot be told which GPUs are offline: {error}")
    return ads.lines(ads.node(survey, prefix))


def _survey(for_startd: bool, afresh: bool) -> tuple[Survey, str]:
    knobs: Mapping[str, str] = {}
    mistake = ""
    try:
        knobs = _knobs()
        chosen = settings.load(knobs)
    except Error as error:
        # A startd that starts with no GPUs needs a restart to get them, so the defaults stand in.
        chosen, mistake = settings.load({}), " ".join(str(error).split())
    path = os.path.join(knobs["LOCK"], _MEMORY) if knobs.get("LOCK") else ""
    previous = None if afresh else _recall(path)
    trials = previous.trials if mistake and previous else chosen.trials
    survey = probe.survey(trials, previous, chosen.timeout, f"{path}.lock" if path and for_startd else "")
    if previous is not None:
        had = {one.id for one in previous.devices if one.problem != _LATE}
        survey = survey._replace(
            devices=[one if one.id in had else one._replace(problem=_LATE) for one in survey.devices]
        )
    if path and for_startd and survey != previous:
        try:
            write_atomically(path, [codec.seal(survey)], 0o644)
        except OSError as error:
            mistake = mistake or f"cannot write {path}: {error.strerror}"
    return survey._replace(problem="; ".join(filter(None, (mistake, survey.problem)))), chosen.prefix


def _knobs() -> dict[str, str]:
    """A host without HTCondor can be probed too."""
    if shutil.which("condor_config_val"):
        return config.read()
    given = {name.upper(): value for name, value in os.environ.items()}
    return {name.removeprefix("_CONDOR_"): value for name, value in given.items() if name.startswith("_CONDOR_")}


def _recall(path: str) -> Survey | None:
    with contextlib.suppress(OSError, Refused), open(path, "rb") as source:
        return codec.unseal(Survey, source.read())
    return None


def _withhold(ids: str) -> None:
    """Only its configuration can make a startd pass over a device. What is set at run time ends with the startd."""
    tool("condor_config_val", "-startd", "-rset", f"{settings.OFFLINE} = {ids}")
    tool("condor_reconfig", "-daemon", "startd")
