"""The queue's verdicts, as the hook and the plugin pass them to each other in the hook's folder."""

import os
from typing import NamedTuple

from condor_hooks.rendezvous import codec
from condor_hooks.rendezvous.files import publish
from condor_hooks.rendezvous.messages import Verdict

INPUTS, OUTPUTS = "inputs", "outputs"


class Receipts(NamedTuple):
    verdicts: dict[str, Verdict]  # by the name in the sandbox


def read(folder: str, kind: str) -> dict[str, Verdict]:
    try:
        with open(os.path.join(folder, kind), "rb") as source:
            return codec.unseal(Receipts, source.read()).verdicts
    except FileNotFoundError:
        return {}


def write(folder: str, kind: str, verdicts: dict[str, Verdict]) -> None:
    publish(os.path.join(folder, kind), [codec.seal(Receipts(verdicts))])
