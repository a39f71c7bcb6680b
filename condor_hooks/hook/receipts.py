"""The queue's verdicts, as the hook and the plugin pass them to each other in the hook's folder."""

import os
from typing import NamedTuple

from condor_hooks.common import codec
from condor_hooks.common.files import write_atomically
from condor_hooks.protocol.messages import TransferResult

INPUTS, OUTPUTS = "inputs", "outputs"


class Receipts(NamedTuple):
    verdicts: dict[str, TransferResult]  # by the name in the sandbox


def read(folder: str, kind: str) -> dict[str, TransferResult]:
    try:
        with open(os.path.join(folder, kind), "rb") as source:
            return codec.unseal(Receipts, source.read()).verdicts
    except FileNotFoundError:
        return {}


def write(folder: str, kind: str, verdicts: dict[str, TransferResult]) -> None:
    write_atomically(os.path.join(folder, kind), [codec.seal(Receipts(verdicts))])
