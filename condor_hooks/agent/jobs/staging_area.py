"""A node's side of the staging area: files on their way between its scratch space and the transfer queue.

Paths are bytes here. A checksum is taken of the very bytes that are copied.
"""

import contextlib
import errno
import itertools
import os
from typing import Callable, Iterator, List, Sequence, Tuple

from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.rendezvous import LATE_HEARTBEATS
from condor_hooks.common import disk
from condor_hooks.common.errors import Damaged
from condor_hooks.common.files import remove_tree
from condor_hooks.common.retry import retry
from condor_hooks.common.text import bytes_of, text_of
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import OutputFile, TransferRequest, TransferResult

Wait = Callable[[float], object]  # It lets some seconds pass. A copy calls it for every chunk, and ends if it raises.
_LATE = (errno.ENOENT, errno.ENODATA, errno.ESTALE)


class StagingArea:
    def __init__(self, context: NodeContext, attempt: str) -> None:
        self._directory, self._attempt = os.fsencode(context.directory), attempt
        self._timeout = LATE_HEARTBEATS * context.settings.heartbeat_interval
        self._numbers = itertools.count()

    def next_number(self) -> str:
        return str(next(self._numbers))

    def put(self, number: str, files: Sequence[Tuple[str, bytes, str]], algorithm: str, wait: Wait) -> TransferRequest:
        """Copy outputs from the node. Each file or empty folder is given as its name, its path and its URL."""
        staged: List[OutputFile] = []
        try:
            for name, path, url in files:
                target = os.path.join(self._folder(number), bytes_of(name))
                if os.path.isdir(path):
                    os.makedirs(target, exist_ok=True)
                    staged.append(OutputFile(name, url, 0, ""))
                    continue
                os.makedirs(os.path.dirname(target), exist_ok=True)
                status = os.stat(path)
                checksum = _copy_file(path, target, status.st_size, algorithm, wait)
                os.chmod(target, status.st_mode & 0o777)
                staged.append(OutputFile(name, url, status.st_size, checksum))
        except BaseException:
            self.remove(number)
            raise
        return TransferRequest("", algorithm, staged)

    def remove(self, number: str) -> None:
        remove_tree(os.fsdecode(self._folder(number)))

    def get(self, fetched: TransferResult, target: bytes, wait: Wait) -> None:
        """Copy an input to the node. Raises Damaged if the shared filesystem never shows it whole."""
        source = os.path.join(self._directory, bytes_of(fetched.source))
        try:
            retry(lambda: _copy_in(fetched, source, target, wait), (Damaged,), self._timeout, wait)
        except Damaged:
            remove_tree(os.fsdecode(source))  # The queue then fetches it anew for whoever wants it next.
            raise

    def open(self, fetched: TransferResult, wait: Wait) -> int:
        """A descriptor for reading an input where it lies. Raises Damaged as `get` does, but compares only the size."""
        source = os.path.join(self._directory, bytes_of(fetched.source))
        try:
            return retry(lambda: _open(source, fetched.size), (Damaged,), self._timeout, wait)
        except Damaged:
            remove_tree(os.fsdecode(source))
            raise

    def _folder(self, number: str) -> bytes:
        return os.path.join(self._directory, bytes_of(layout.staged("%s.%s" % (self._attempt, number))))


def _open(source: bytes, size: int) -> int:
    try:
        descriptor = os.open(source, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        if error.errno in _LATE:
            raise Damaged(error.strerror) from None
        raise
    if os.fstat(descriptor).st_size != size:
        os.close(descriptor)
        raise Damaged("it has the wrong size")
    return descriptor


def _copy_in(fetched: TransferResult, source: bytes, target: bytes, wait: Wait) -> None:
    checksums = []
    try:
        for name, size, mode, _ in list(disk.walk(disk.Disk(), text_of(source))):
            original, copy = (os.path.join(root, bytes_of(name)) if name else root for root in (source, target))
            if size == disk.FOLDER:
                os.makedirs(copy, exist_ok=True)
                continue
            with contextlib.suppress(FileNotFoundError):
                os.unlink(copy)
            checksums.append(_copy_file(original, copy, size, fetched.algorithm, wait))
            os.chmod(copy, mode)
    except OSError as error:
        if error.errno in _LATE:
            raise Damaged(error.strerror) from None
        raise
    if disk.fingerprint(sorted(checksums)) != fetched.checksum:
        raise Damaged("it fails its checksum")


def _copy_file(source: bytes, target: bytes, size: int, algorithm: str, wait: Wait) -> str:
    with open(source, "rb", buffering=0) as reader, open(target, "wb") as writer:

        def copied(offset: int) -> Iterator[bytes]:
            for chunk in disk.exactly(reader.read, min(disk.PIECE, size - offset)):
                wait(0)
                writer.write(chunk)
                yield chunk

        return disk.fingerprint(disk.digest(algorithm, copied(offset)) for offset in range(0, max(size, 1), disk.PIECE))
