"""The filesystem of this host, which for the plugin is the job's sandbox."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence

from condor_hooks.common.disk import Disk, Piece, padded
from condor_hooks.common.text import bytes_of
from condor_hooks.data.storage.base import Storage


class LocalStorage(Disk, Storage):
    def read_pieces(self, pieces: Sequence[Piece]) -> Iterator[bytes]:
        return LocalPieces(pieces, super().read_pieces(pieces))


class LocalPieces(Iterator[bytes]):
    """The bytes of some pieces. A target that has a socket can have the kernel send them, which saves a copy."""

    def __init__(self, pieces: Sequence[Piece], chunks: Iterator[bytes]) -> None:
        self._pieces, self._chunks = pieces, chunks

    def __next__(self) -> bytes:
        return next(self._chunks)

    def send(self, connection: socket.socket) -> None:
        for path, offset, length in self._pieces:
            try:
                file = open(bytes_of(path), "rb", buffering=0)  # noqa: SIM115
            except OSError:
                sent = 0
            else:
                with file:
                    sent = connection.sendfile(file, offset, length) if length else 0
            for zeros in padded((), length - sent):
                connection.sendall(zeros)
