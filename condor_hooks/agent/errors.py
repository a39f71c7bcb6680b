"""Why an attempt cannot go on. The text of each error is the reason that the user or the administrator sees."""

import errno
from typing import Optional, Type

from condor_hooks.protocol.life_cycle import CANNOT_START, HoldCode
from condor_hooks.protocol.messages import HOLD, RETRY

_OF_THE_NODE = ("ENOMEM", "EAGAIN", "ENOSPC", "EDQUOT", "EIO", "EMFILE", "ENFILE", "EROFS", "ESTALE")


class AttemptError(Exception):
    kind: str  # The kind of the attempt's outcome.
    service: Optional[str] = None
    hold: Optional[HoldCode] = None


class JobError(AttemptError):
    kind = HOLD

    def __init__(self, reason: str, code: int = CANNOT_START, subcode: int = 0) -> None:
        super().__init__(reason)
        self.hold = HoldCode(code, subcode)


class NodeError(AttemptError):
    kind = RETRY


class ServiceError(NodeError):
    """The node can still run jobs that do without this service."""

    def __init__(self, service: str, reason: str) -> None:
        super().__init__(reason)
        self.service = service


def blame(error: Exception) -> Type[AttemptError]:
    return NodeError if errno.errorcode.get(getattr(error, "errno", 0)) in _OF_THE_NODE else JobError
