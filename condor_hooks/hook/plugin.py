"""A split slot's file transfer plugin, which moves no byte itself. The starter sees only empty stand-ins.

For inputs it waits until the queue has put them on the shared filesystem. For outputs the hook has done
the waiting, since an upload holds a place in the schedd's own queue, and this passes the results on.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence
from functools import partial

from condor_hooks.common.text import bytes_of
from condor_hooks.hook import STAND_IN, transfer_results
from condor_hooks.protocol.messages import TransferResult
from condor_hooks.transfer import ads
from condor_hooks.transfer.ads import Request, Results


def _fetch(folder: str, socket: str, requests: Sequence[Request]) -> Results:
    from condor_hooks.hook import url_inputs  # It would double the time of an upload.

    inputs = url_inputs.fetch(folder, socket, [request.url for request in requests], [*map(_name, requests)])
    return ((request, _result_ad(request, inputs[_name(request)])) for request in requests)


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
