"""The agent on a compute node. It keeps to the standard library of Python 3.6."""

import errno
from typing import Optional, Type

from condor_hooks.protocol.messages import HOLD, RETRY


class Failure(Exception):
    """The attempt cannot go on. Its text is the reason that the user or administrator sees."""

    kind: str
    service: Optional[str] = None


class JobFault(Failure):
    kind = HOLD


class NodeFault(Failure):
    kind = RETRY


class ServiceFault(NodeFault):
    """The node can still run jobs that do without this service."""

    def __init__(self, service: str, reason: str) -> None:
        super().__init__(reason)
        self.service = service


def blame(error: Exception) -> Type[Failure]:
    of_the_node = (errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE)
    return NodeFault if getattr(error, "errno", None) in (*of_the_node, errno.EROFS, errno.ESTALE) else JobFault
