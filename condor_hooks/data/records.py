"""What the transfer queue stores. The codec reads these annotations at run time."""

from collections.abc import MutableMapping
from typing import NamedTuple, Optional, Protocol, TypeVar

from condor_hooks.protocol.messages import TransferResult

T = TypeVar("T")


class Tables(Protocol):
    def __call__(self, kind: str, record: type[T]) -> MutableMapping[str, T]:
        """A site's stored records of one kind. A change that cannot be stored raises StoreError."""


class TransferTotals(NamedTuple):
    """The counters of the transfers in one direction that have ended."""

    done: int = 0
    failed: int = 0
    shared: int = 0  # of those done, the inputs that were there already
    waited: float = 0.0
    active: float = 0.0


class KeptFolder(NamedTuple):
    """A folder in the staging area that stays although no attempt owns it."""

    folder: str
    until: float  # by the bridge's wall clock
    verdict: Optional[TransferResult] = None  # the result of fetching an input, once it is whole
    size: Optional[int] = None  # that an input has, or will have


class PartialFiles(NamedTuple):
    """The temporary files that a transfer may have left on a storage host."""

    endpoint: str
    paths: list[str]
    token: Optional[str] = None  # from which those on a grid server have their names
