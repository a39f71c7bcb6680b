"""A split slot's file transfer plugin, which moves no byte itself. The starter sees only empty stand-ins.

For inputs it waits until the queue has put them on the shared filesystem. For outputs the hook has done
the waiting, since an upload holds a place in the schedd's own queue, and this passes the results on.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Sequence
from functools import partial

from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import credentials, manifest, transfer_results
from condor_hooks.hook.calls import SENDING
from condor_hooks.hook.client import Client, Requeue
from condor_hooks.hook.phase import Phase
from condor_hooks.hook.sandbox import STAND_IN, Sandbox
from condor_hooks.protocol.messages import RESERVED, TransferRequest, TransferResult
from condor_hooks.protocol.url_rules import SSH_SCHEMES, is_queued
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
    wanted = {str(number): TransferRequest(request.url, "", []) for number, request in enumerate(requests)}
    job = Ad.read(os.path.join(folder, ".job.ad"))
    identity, is_grid = manifest.identity(job), not all(is_queued(request.url, SSH_SCHEMES) for request in requests)
    client, results = Client(socket, os.urandom(12).hex(), check), dict[str, TransferResult]()
    try:
        while len(results) < len(wanted) and not any(result.error for result in results.values()):
            own = credentials.of_job(job, os.getcwd()) if is_grid else None
            results = client.call("fetch", stages=wanted, identity=identity, credentials=own, seconds=5).verdicts or {}
    except Requeue as reason:  # Only the hook can requeue the job, and it does so when it finds these results.
        results = dict.fromkeys(wanted, TransferResult(str(reason), rerun=True, mode=0o600))
    # The first failure that the starter is told of becomes the hold reason.
    first_failure = next((result for result in results.values() if result.error), TransferResult())
    inputs = {name: results.get(number, first_failure) for name, number in zip(names, wanted)}
    try:
        for name, result in inputs.items():
            _make_stand_in(bytes_of(name), result)
        transfer_results.add(folder, transfer_results.INPUTS, inputs)
    except OSError as error:
        raise Error(f"cannot note the inputs on the bridge: {error}") from None
    return ((request, _result_ad(request, inputs[name])) for request, name in zip(requests, names))


def _make_stand_in(name: bytes, result: TransferResult) -> None:
    if result.is_folder:
        os.makedirs(name, exist_ok=True)
    elif result.rerun or not result.error:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name)
        with open(name, "wb") as file:
            os.fchmod(file.fileno(), result.mode & 0o777)


def _report(folder: str, requests: Sequence[Request]) -> Results:
    outputs = transfer_results.read(folder, transfer_results.OUTPUTS)
    for request in requests:
        result = outputs.get(_name(request).removeprefix(f"{STAND_IN}/")) or outputs.get(_name(request))
        if result is None:
            there = os.path.lexists(bytes_of(request.local))
            cause = "the node has not staged it" if there else "No such file or directory"
            is_folder = os.path.isdir(bytes_of(request.local))  # HTCondor 23 lists those beside their files
            result = TransferResult("" if is_folder else f"cannot read {_name(request)}: {cause}")
        elif result.error and result.source:
            result = result._replace(error=f"{result.error}. The output is kept in {result.source}")
        yield request, _result_ad(request, result)


def _name(request: Request) -> str:
    return os.path.relpath(request.local)


def _result_ad(request: Request, result: TransferResult) -> dict[str, object]:
    now, error = time.time(), "" if result.rerun else result.error
    return ads.result(
        request,
        error,
        TransferStartTime=now - result.active,
        TransferEndTime=now,
        TransferFileBytes=result.size,
        TransferTotalBytes=result.size,
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("folder", "socket", "-infile", "-outfile"):
        parser.add_argument(name)
    parser.add_argument("-upload", action="store_true")
    given = parser.parse_args()
    work = partial(_report, given.folder) if given.upload else partial(_fetch, given.folder, given.socket)
    sys.exit(not ads.answer(given.infile, given.outfile, work))
