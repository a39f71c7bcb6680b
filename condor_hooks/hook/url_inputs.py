"""Waits until the queue has put a job's inputs on the shared filesystem, and makes their stand-ins."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import credentials, launcher, manifest, transfer_results
from condor_hooks.hook.calls import SENDING
from condor_hooks.hook.client import Client, Requeue
from condor_hooks.hook.phase import Phase
from condor_hooks.hook.sandbox import Sandbox
from condor_hooks.protocol.messages import RESERVED, TransferRequest, TransferResult
from condor_hooks.protocol.url_rules import SSH_SCHEMES, is_queued


def fetch(folder: str, socket: str, urls: Sequence[str], names: Sequence[str]) -> dict[str, TransferResult]:
    """The result for each name."""
    phase = Phase(folder, Sandbox(os.getcwd()))
    phase.enter(SENDING)

    def check() -> None:
        if launcher.has_lost_parent():
            raise Error("the starter has ended")
        phase.show_if_lasting()

    for name in names:
        if name in RESERVED or "/" in name or name in (".", ".."):
            raise Error(f"an input cannot be named {name} on a split slot")
    wanted = {str(number): TransferRequest(url, "", []) for number, url in enumerate(urls)}
    job = Ad.read(os.path.join(folder, ".job.ad"))
    identity, is_grid = manifest.identity(job), not all(is_queued(url, SSH_SCHEMES) for url in urls)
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
    return inputs


def _make_stand_in(name: bytes, result: TransferResult) -> None:
    if result.is_folder:
        os.makedirs(name, exist_ok=True)
    elif result.rerun or not result.error:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name)
        with open(name, "wb") as file:
            os.fchmod(file.fileno(), result.mode & 0o777)
