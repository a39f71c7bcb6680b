"""How a hook has its job held, with the codes on which users' policies depend.

A hook that fails gets the code 6 and no subcode. An eviction can have any codes, but only if the access point is new
enough to take them from .job.ad.out. Otherwise the slot's startd can hold the job, with the code 21 and any subcode.
"""

import os
from typing import NamedTuple, Optional

from condor_hooks.common import codec
from condor_hooks.common.errors import Error
from condor_hooks.common.text import printable, quoted
from condor_hooks.condor.jobad import Ad
from condor_hooks.protocol.life_cycle import (
    CANNOT_CHECKPOINT,
    CANNOT_OPEN_INPUT,
    CANNOT_OPEN_OUTPUT,
    CANNOT_START,
    CANNOT_START_CONTAINER,
    OUT_OF_RESOURCES,
    OUTPUT_TOO_LARGE,
    POST_SCRIPT_FAILED,
    PRE_SCRIPT_FAILED,
    HoldCode,
)

HOLD_REQUEST = "hold"  # The supervisor reads this file in the hook's folder.
_PUT_OFF = "ChirpCondorHooksHoldPutOff"
_CODES = {
    CANNOT_START,
    CANNOT_OPEN_OUTPUT,
    CANNOT_OPEN_INPUT,
    OUTPUT_TOO_LARGE,
    OUT_OF_RESOURCES,
    CANNOT_CHECKPOINT,
    PRE_SCRIPT_FAILED,
    POST_SCRIPT_FAILED,
    CANNOT_START_CONTAINER,
}
_FIXED_SUBCODES = {CANNOT_CHECKPOINT: -1}  # No message carries a negative number.


class StartdHold(NamedTuple):
    subcode: int
    reason: str


class Hold(Error):
    """Codes from a node may be forged, and some would have the job run again for ever."""

    def __init__(self, reason: str, codes: Optional[HoldCode] = None) -> None:
        super().__init__(printable(reason, 500))
        self.code, self.subcode = codes if codes and codes.code in _CODES and codes.subcode < 256 else HoldCode()

    def attributes(self, slot: str) -> str:
        """Lines for .job.ad.out, with which the schedd holds a job that is evicted."""
        subcode = _FIXED_SUBCODES.get(self.code, self.subcode)
        reason = quoted(f"Error from {slot}: {self}")
        return f"VacateReason = {reason}\nVacateReasonCode = {self.code}\nVacateReasonSubCode = {subcode}\n"

    def ask_startd(self, folder: str) -> None:
        """The startd's own code is fixed, so the subcode tells these holds apart."""
        subcode = self.subcode if self.code == OUT_OF_RESOURCES else self.code
        codec.write(os.path.join(folder, HOLD_REQUEST), StartdHold(subcode, str(self)))


def eviction_can_hold(job: Ad) -> bool:
    shadow = job.version("ShadowVersion")
    return shadow >= (24, 10, 2) or (24, 0, 10) <= shadow < (24, 1)


def put_off(job: Ad, chirp_config: str) -> bool:
    """Whether the job may be evicted in place of a hold. It is not twice in a row, lest it never be held."""
    from condor_hooks.hook import chirp

    start = job.number("NumShadowStarts") or 0
    return job.number(_PUT_OFF) != start - 1 and chirp.send(chirp_config, [chirp.assignment(_PUT_OFF, str(start))])
