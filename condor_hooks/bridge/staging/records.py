"""What the transfer queue stores. The codec reads these annotations at run time."""

from typing import NamedTuple, Optional

from condor_hooks.rendezvous.messages import Verdict


class Tally(NamedTuple):
    """Of the transfers in one direction that have ended."""

    done: int = 0
    failed: int = 0
    shared: int = 0  # of those done, the inputs that were there already
    waited: float = 0.0
    active: float = 0.0


class Kept(NamedTuple):
    """A folder in the staging area that stays although no attempt owns it."""

    folder: str
    until: float  # by the bridge's wall clock
    verdict: Optional[Verdict] = None  # of an input that is whole


class Partials(NamedTuple):
    """The temporary files that a transfer may have left on a storage host."""

    endpoint: str
    paths: list[str]
