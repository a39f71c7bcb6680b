"""A split slot's file transfer plugin, which moves no byte itself. The starter sees only empty stand-ins.

For inputs it waits until the queue has put them on the shared filesystem. For outputs the hook has done
the waiting, since an upload holds a place in the schedd's own queue, and this passes the verdicts on.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
import time
from collections.abc import Sequence

from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of
from condor_hooks.hook import receipts
from condor_hooks.hook.calls import SENDING
from condor_hooks.hook.client import Client, Requeue
from condor_hooks.hook.phase import Phase
from condor_hooks.hook.sandbox import STAND_IN, Sandbox
from condor_hooks.protocol.messages import RESERVED, TransferRequest, TransferResult
from condor_hooks.transfer import ads
from condor_hooks.transfer.ads import Request, Results


def _fetch(folder: str, socket: str, requests: Sequence[Request]) -> Results:
    starter, phase = os.getppid(), Phase(folder, Sandbox(os.getcwd()))
    phase.enter(SENDING)

    def check() -> None:
        if os.getppid() != starter:
            raise Error("the starter has ended")
        phase.show_if_lasting()

    names = [_name(request) for request in requests]
    for name in names:
        if name in RESERVED or "/" in name or name in (".", ".."):
            raise Error(f"an input cannot be named {name} on a split slot")
    stages = {str(number): TransferRequest(request.url, "", []) for number, request in enumerate(requests)}
    client, verdicts = Client(socket, os.urandom(12).hex(), check), dict[str, TransferResult]()
    try:
        while len(verdicts) < len(stages) and not any(verdict.error for verdict in verdicts.values()):
            verdicts = client.call("fetch", stages=stages, seconds=5).verdicts or {}
    except Requeue as reason:  # which only the hook can bring about
        verdicts = dict.fromkeys(stages, TransferResult(str(reason), rerun=True, mode=0o600))
    # The first failure that the starter is told of becomes the hold reason.
    otherwise = next((verdict for verdict in verdicts.values() if verdict.error), TransferResult())
    inputs = {name: verdicts.get(number, otherwise) for name, number in zip(names, stages)}
    try:
        for name, verdict in inputs.items():
            _stand_in(bytes_of(name), verdict)
        receipts.write(folder, receipts.INPUTS, {**receipts.read(folder, receipts.INPUTS), **inputs})
    except OSError as error:
        raise Error(f"cannot note the inputs on the bridge: {error}") from None
    return ((request, _result(request, inputs[name])) for request, name in zip(requests, names))


def _stand_in(name: bytes, verdict: TransferResult) -> None:
    if verdict.is_folder:
        os.makedirs(name, exist_ok=True)
    elif verdict.rerun or not verdict.error:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name)
        with open(name, "wb") as file:
            os.fchmod(file.fileno(), verdict.mode & 0o777)


def _report(folder: str, requests: Sequence[Request]) -> Results:
    outputs = receipts.read(folder, receipts.OUTPUTS)
    for request in requests:
        verdict = outputs.get(_name(request).removeprefix(f"{STAND_IN}/"))
        if verdict is None:
            there = os.path.lexists(bytes_of(request.local))
            cause = "the node has not staged it" if there else "No such file or directory"
            is_folder = os.path.isdir(bytes_of(request.local))  # HTCondor 23 lists those beside their files
            verdict = TransferResult("" if is_folder else f"cannot read {_name(request)}: {cause}")
        elif verdict.error and verdict.source:
            verdict = verdict._replace(error=f"{verdict.error}. The output is kept in {verdict.source}")
        yield request, _result(request, verdict)


def _name(request: Request) -> str:
    return os.path.relpath(request.local)


def _result(request: Request, verdict: TransferResult) -> dict[str, object]:
    now, error = time.time(), "" if verdict.rerun else verdict.error
    return ads.result(
        request,
        error,
        TransferStartTime=now - verdict.active,
        TransferEndTime=now,
        TransferFileBytes=verdict.size,
        TransferTotalBytes=verdict.size,
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("folder", "socket", "-infile", "-outfile"):
        parser.add_argument(name)
    parser.add_argument("-upload", action="store_true")
    given = parser.parse_args()
    work = (
        functools.partial(_report, given.folder)
        if given.upload
        else functools.partial(_fetch, given.folder, given.socket)
    )
    sys.exit(not ads.answer(given.infile, given.outfile, work))
