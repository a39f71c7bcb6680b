"""The agent on a compute node. It keeps to the standard library of Python 3.6."""

import errno
from typing import Type

from condor_hooks.rendezvous.messages import HOLD, RETRY


class Failure(Exception):
    """The attempt cannot go on. Its text is the reason that the user or administrator sees."""

    kind: str


class JobFault(Failure):
    kind = HOLD


class NodeFault(Failure):
    kind = RETRY


def blame(error: Exception) -> Type[Failure]:
    of_the_node = (errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE)
    return NodeFault if getattr(error, "errno", None) in (*of_the_node, errno.EROFS, errno.ESTALE) else JobFault
