"""The agent on a compute node. It keeps to the standard library of Python 3.6."""

from condor_hooks.rendezvous.messages import HOLD, RETRY


class Failure(Exception):
    """The attempt cannot go on. Its text is the reason that the user or administrator sees."""

    kind: str


class JobFault(Failure):
    kind = HOLD


class NodeFault(Failure):
    kind = RETRY
