"""The on-disk protocol between the bridge and the nodes: see docs/protocol.md.

This package runs on compute nodes too, so it keeps to the standard library of Python 3.6.
"""


class Refused(Exception):
    """What was read is not what the protocol allows."""


class Damaged(Refused):
    """What was read is incomplete or fails its checksum. It may be whole when read again."""
