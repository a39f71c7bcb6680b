"""A node's side of the staging area: files on their way between its scratch space and the transfer queue.

Paths are bytes here. A checksum is taken of the very bytes that are copied.
"""

import contextlib
import errno
import itertools
import os
import time
from typing import Callable, Iterator, List, Sequence, Tuple

from condor_hooks.common import disk
from condor_hooks.common.errors import Damaged
from condor_hooks.common.files import remove_tree
from condor_hooks.common.text import bytes_of, text_of
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import OutputFile, TransferRequest, TransferResult


class Depot:
    """Each copy is given a `check`, which is called for every chunk and ends the copy by raising."""

    def __init__(self, directory: str, attempt: str, patience: float) -> None:
        """`patience` is for an input that the shared filesystem shows late, or in part."""
        self._directory, self._attempt, self._patience = os.fsencode(directory), attempt, patience
        self._numbers = itertools.count()

    def number(self) -> str:
        return str(next(self._numbers))

    def put(
        self, number: str, files: Sequence[Tuple[str, bytes, str]], algorithm: str, check: Callable[[], object]
    ) -> TransferRequest:
        """Each file or empty folder comes as its name, its path and its URL."""
        parcels: List[OutputFile] = []
        try:
            for name, path, url in files:
                target = os.path.join(self._folder(number), bytes_of(name))
                if os.path.isdir(path):
                    os.makedirs(target, exist_ok=True)
                    parcels.append(OutputFile(name, url, 0, ""))
                    continue
                os.makedirs(os.path.dirname(target), exist_ok=True)
                status = os.stat(path)
                checksum = _carry(path, target, status.st_size, algorithm, check)
                os.chmod(target, status.st_mode & 0o777)
                url += name.rpartition("/")[2] if url.endswith("/") else ""
                parcels.append(OutputFile(name, url, status.st_size, checksum))
        except BaseException:
            self.remove(number)
            raise
        return TransferRequest("", algorithm, parcels)

    def remove(self, number: str) -> None:
        remove_tree(os.fsdecode(self._folder(number)))

    def get(self, fetched: TransferResult, target: bytes, wait: Callable[[float], object]) -> None:
        """`wait` is the check, and is also given seconds to pass. Raises Damaged if the input never shows whole."""
        deadline, delay = time.monotonic() + self._patience, 0.1
        while True:
            try:
                return self._copy_in(fetched, target, lambda: wait(0))
            except Damaged:
                if time.monotonic() > deadline:
                    # The queue then fetches it anew for whoever wants it next.
                    remove_tree(os.fsdecode(os.path.join(self._directory, bytes_of(fetched.source))))
                    raise
            wait(delay)
            delay = min(2 * delay, self._patience / 3)

    def _copy_in(self, fetched: TransferResult, target: bytes, check: Callable[[], object]) -> None:
        source, checksums = os.path.join(self._directory, bytes_of(fetched.source)), []
        with _reading():
            entries = list(disk.walk(disk.Disk(), text_of(source)))
        for name, size, mode, _ in entries:
            here, there = (os.path.join(root, bytes_of(name)) if name else root for root in (source, target))
            if size == disk.FOLDER:
                os.makedirs(there, exist_ok=True)
                continue
            with contextlib.suppress(FileNotFoundError):
                os.unlink(there)
            with _reading():
                checksums.append(_carry(here, there, size, fetched.algorithm, check))
            os.chmod(there, mode)
        if disk.fingerprint(sorted(checksums)) != fetched.checksum:
            raise Damaged("it fails its checksum")

    def _folder(self, number: str) -> bytes:
        return os.path.join(self._directory, bytes_of(layout.staged("%s.%s" % (self._attempt, number))))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODATA, errno.ESTALE):
            raise
        raise Damaged(error.strerror) from None


def _carry(source: bytes, target: bytes, size: int, algorithm: str, check: Callable[[], object]) -> str:
    with open(source, "rb", buffering=0) as reader, open(target, "wb") as writer:

        def copied(offset: int) -> Iterator[bytes]:
            for chunk in disk.exactly(reader.read, min(disk.PIECE, size - offset)):
                check()
                writer.write(chunk)
                yield chunk

        return disk.fingerprint(disk.digest(algorithm, copied(offset)) for offset in range(0, max(size, 1), disk.PIECE))
