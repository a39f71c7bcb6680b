"""The transfer queue's results, as the hook and the plugin pass them to each other in the hook's folder."""

import os
from typing import NamedTuple

from condor_hooks.common import codec
from condor_hooks.protocol.messages import TransferResult

INPUTS, OUTPUTS = "inputs", "outputs"


class _Stored(NamedTuple):
    verdicts: dict[str, TransferResult]  # The key is the file's name in the sandbox.


def read(folder: str, kind: str) -> dict[str, TransferResult]:
    try:
        return codec.read(_Stored, os.path.join(folder, kind)).verdicts
    except FileNotFoundError:
        return {}


def add(folder: str, kind: str, results: dict[str, TransferResult]) -> None:
    codec.write(os.path.join(folder, kind), _Stored({**read(folder, kind), **results}))
