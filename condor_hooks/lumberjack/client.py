"""Calls the access point: by SSH from a bridge, or as a child process on that host itself."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from condor_hooks.common import codec
from condor_hooks.common.disk import exactly
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.text import excerpt, printable
from condor_hooks.lumberjack import calls
from condor_hooks.lumberjack.calls import Batch, Reply, Request
from condor_hooks.protocol.messages import Blob
from condor_hooks.ssh.link import Link

_SERVE = ("lumberjack", "serve")
_MAX_LINE = 256 << 20


class Declined(Error):
    """The access point has answered, but could not do it."""


class AccessPoint:
    def __init__(self, origin: str, link: Link | None = None) -> None:
        self._origin, self._link = origin, link
        self.schedd, self.site_names = "", list[str]()  # once it has answered

    def batches(self, receipts: Iterable[str] = ()) -> list[Batch]:
        """The receipts are those that have been recorded."""
        return self._call(Request(calls.STATUS, self._origin, receipts=[*receipts])).batches or []

    def export(self, name: str, site_name: str, jobs: list[str]) -> Batch:
        return _only(self._call(Request(calls.EXPORT, self._origin, name, site_name, jobs)))

    def pack(self, name: str, part: int, store: Callable[[int, Iterator[bytes]], None]) -> tuple[Batch, Blob | None]:
        """`store` is given the part's size and bytes. Without a blob they are void, and it can be packed anew."""
        with self._session(Request(calls.PACK, self._origin, name, part=part), ()) as (answer, output):
            size = answer().size or 0
            store(size, exactly(output.read, size))
            reply = answer()
        return _only(reply), reply.blob

    def receive(self, name: str, part: int, bundles: list[str], data: Iterable[bytes]) -> tuple[Batch, list[str]]:
        """Also returns those that were damaged."""
        reply = self._call(Request(calls.RECEIVE, self._origin, name, part=part, bundles=bundles), data)
        return _only(reply), reply.damaged or []

    def recall(self, name: str, spared: Iterable[int] = ()) -> Batch:
        return _only(self._call(Request(calls.RECALL, self._origin, name, spared=[*spared])))

    def forget(self, name: str) -> None:
        self._call(Request(calls.FORGET, self._origin, name))

    def _call(self, request: Request, data: Iterable[bytes] = ()) -> Reply:
        with self._session(request, data) as (answer, _):
            return answer()

    @contextlib.contextmanager
    def _session(self, request: Request, data: Iterable[bytes]) -> Iterator[tuple[Callable[[], Reply], IO[bytes]]]:
        """Yields what reads the next answer, and the stream that has it."""
        with contextlib.ExitStack() as stack:
            argv = [sys.executable, "-m", "condor_hooks", *_SERVE]
            if self._link is not None:
                argv = [*stack.enter_context(self._link.command()), self._link.name, "condor-hooks", *_SERVE]
            errors = stack.enter_context(tempfile.TemporaryFile())
            pipe = subprocess.PIPE
            process = stack.enter_context(subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=errors))
            stack.callback(process.kill)
            assert process.stdin is not None and process.stdout is not None
            output = process.stdout
            with contextlib.suppress(BrokenPipeError), process.stdin:  # The answer then says why.
                process.stdin.write(codec.dumps(request) + b"\n")
                process.stdin.writelines(data)
            yield (lambda: self._answer(output, errors)), output

    def _answer(self, output: IO[bytes], errors: IO[bytes]) -> Reply:
        for line in iter(lambda: output.readline(_MAX_LINE), b""):
            if calls.MARK in line:
                try:
                    reply = codec.loads(Reply, line.partition(calls.MARK)[2], unknown=[])
                except Refused as error:
                    raise Error(f"the access point's answer cannot be read: {error}") from None
                if reply.error:
                    raise Declined(f"the access point says: {printable(reply.error, 1000)}")
                if reply.schedd:
                    self.schedd, self.site_names = reply.schedd, reply.site_names or []
                return reply
        errors.seek(0)
        said = excerpt(errors.read().decode(errors="replace"), 300)
        raise Error(f"`condor-hooks lumberjack serve` gave no answer on the access point{said and ': '}{said}")


def _only(reply: Reply) -> Batch:
    (batch,) = reply.batches or []
    return batch
