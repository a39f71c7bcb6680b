"""The files that a job has open by xrootd. Their functions raise OSError with the words that the client shows."""

import abc
import errno
import os
import tempfile
from typing import Optional

from condor_hooks.agent.jobs.queue_client import QueueClient
from condor_hooks.agent.jobs.staging_area import Wait
from condor_hooks.agent.xrootd import wire
from condor_hooks.common.errors import Damaged
from condor_hooks.common.files import remove_tree
from condor_hooks.protocol.messages import FOR_CREATION, FOR_READ, FOR_STATUS, FOR_WRITE, TransferResult

_FETCHES = 2  # A copy that the shared filesystem has lost is fetched once more.
_MAX_GAPS = 64 << 20  # They cost the job no disk, but would fill the shared filesystem.


def succeeded(result: TransferResult) -> TransferResult:
    if result.error:
        raise OSError(result.errno or errno.EIO, result.error)
    return result


def status_of(result: TransferResult) -> bytes:
    return wire.status(result.size, result.is_folder, result.changed or 0)


class OpenFile(abc.ABC):
    url: str
    descriptor: int
    adler32: Optional[str] = None

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    @abc.abstractmethod
    def status(self) -> bytes: ...

    @abc.abstractmethod
    def discard(self) -> None: ...


class CachedFile(OpenFile):
    """A copy in the input cache, which the job reads where it lies."""

    def __init__(self, queue: QueueClient, url: str, wait: Wait) -> None:
        self._queue, self.url = queue, url
        for _ in range(_FETCHES):
            self._fetched = succeeded(queue.fetch(url, FOR_READ, wait))
            try:
                self.descriptor, self.adler32 = queue.staging.open(self._fetched, wait), self._fetched.adler32
                return
            except BaseException as error:
                queue.release(self._fetched)
                if not isinstance(error, Damaged):
                    raise
        raise OSError(errno.EIO, "the copy on the shared filesystem did not reach the node whole")

    def status(self) -> bytes:
        return status_of(self._fetched)

    def discard(self) -> None:
        os.close(self.descriptor)
        self._queue.release(self._fetched)


class NewFile(OpenFile):
    """It grows in the job's scratch space, and goes to the storage when the client closes it."""

    def __init__(
        self, queue: QueueClient, url: str, folder: str, may_replace: bool, announced: int, wait: Wait
    ) -> None:
        """A client may have `announced` the file's size."""
        if not may_replace and not queue.examine(url, FOR_STATUS, wait).error:
            raise OSError(errno.EEXIST, "%s exists" % url)
        self._queue, self.url = queue, url
        self.descriptor, self._path = tempfile.mkstemp(dir=folder)
        os.fchmod(self.descriptor, 0o644)
        self._purpose, self._announced, self._written = FOR_WRITE if may_replace else FOR_CREATION, announced, 0
        self._failure: Optional[OSError] = None

    def write(self, data: bytes, offset: int) -> None:
        try:
            while data:
                count = os.pwrite(self.descriptor, data, offset)
                data, offset, self._written = data[count:], offset + count, self._written + count
        except OSError as error:
            self._failure = error
            raise

    def store(self, wait: Wait) -> None:
        if self._failure is not None:
            raise self._failure
        # A client that fails in mid-copy closes the file too.
        if not self._announced <= self.size <= self._written + _MAX_GAPS:
            raise OSError(errno.EINVAL, "a part of the file was never written")
        succeeded(self._queue.store([("file", os.fsencode(self._path), self.url)], self._purpose, wait))

    def status(self) -> bytes:
        return wire.status(self.size, False, int(os.fstat(self.descriptor).st_mtime))

    def discard(self) -> None:
        os.close(self.descriptor)
        remove_tree(self._path)
