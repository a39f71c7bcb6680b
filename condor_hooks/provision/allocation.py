from typing import NamedTuple


class Allocation(NamedTuple):
    """The stored record of an allocation. The codec reads these annotations at run time."""

    size: int
    submitted: float  # by the wall clock
    batch_id: str = ""
    ended: str = ""  # why, once it has
