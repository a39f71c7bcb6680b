"""What the parts of the transfer worker share, and how one turn of a transfer ends without a result."""

from __future__ import annotations

import contextlib
import errno
import posixpath
import time
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import NamedTuple

from condor_hooks.common.errors import Error
from condor_hooks.data.copy import Commit, Copy, CopyItem, Pace, SessionPair, commit_files
from condor_hooks.data.grid.sessions import GridSessions
from condor_hooks.data.input_cache import InputCache
from condor_hooks.data.owners import OwnerRecords
from condor_hooks.data.records import PartialFiles
from condor_hooks.data.sessions import EndpointPool
from condor_hooks.data.storage.base import Storage
from condor_hooks.data.transfer_queue import Transfer, TransferQueue
from condor_hooks.protocol.messages import TransferResult
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Shell


class TransferContext(NamedTuple):
    """That of one site's worker and sweeper."""

    root: str  # the rendezvous directory, which holds the staging area
    shell: Shell
    queue: TransferQueue
    cache: InputCache
    partials: MutableMapping[str, PartialFiles]  # by transfer
    hpc: EndpointPool
    endpoints: Mapping[str, EndpointPool]  # by storage host, of those that speak SSH
    grid: GridSessions
    owners: OwnerRecords
    inputs_in_use: Callable[[], Collection[str]]  # the `source` of each input that an attempt still needs
    quota: Callable[[], int]  # the most that the shared filesystem could hold, or 0 if that is not known

    @property
    def pools(self) -> list[EndpointPool]:
        return [self.hpc, *self.endpoints.values()]

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name)


class Postponed(Error):
    """The transfer waits. If it has made no progress for as long as it may, this is its error."""

    def __init__(self, text: str, number: int = errno.EIO, is_urgent: bool = False, rerun: bool = False) -> None:
        """What `is_urgent` will not mend by itself if it does not soon."""
        super().__init__(text)
        self.result, self.is_urgent = TransferResult(text, rerun, errno=number), is_urgent


class SupercomputerAway(Error):
    """No job is held for that, however long it lasts."""


class SourceDamaged(Error):
    """The shared filesystem does not show an output as the node has written it."""


@contextlib.contextmanager
def hpc_session(context: TransferContext) -> Iterator[Storage]:
    with contextlib.ExitStack() as taken:
        try:
            session = taken.enter_context(context.hpc.take())
        except LinkDown as error:
            raise SupercomputerAway(str(error)) from None
        yield session


def failure(text: str, error: OSError) -> TransferResult:
    return TransferResult(f"{text}: {error.strerror}", errno=error.errno)


def pace(queue: TransferQueue, transfer: Transfer) -> Pace:
    """It counts a transfer's bytes, keeps them to their share of the bandwidth, and ends it if it is not wanted."""

    def paced(chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            check_wanted(transfer)
            if delay := queue.moved(transfer, len(chunk)):
                time.sleep(delay)
            yield chunk

    return paced


def check_wanted(transfer: Transfer) -> None:
    if not transfer.wanted:
        raise Postponed("it is no longer wanted")


def advance(
    queue: TransferQueue, transfer: Transfer, copy: Copy, pair: SessionPair, commit: Commit = commit_files
) -> list[CopyItem]:
    """Go on with a copy. Returns the items that have failed."""

    def before_each_step(_: int) -> SessionPair:
        queue.reached(transfer, copy.sent)
        check_wanted(transfer)
        return pair

    copy.pace = pace(queue, transfer)
    copy.advance(before_each_step, 1, commit)
    if copy.leftovers():
        pair.target.remove(copy.leftovers())
    return [item for item in copy.items if item.error]
