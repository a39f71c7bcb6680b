"""The back ends, by the names that the BATCH_SYSTEM knob takes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from condor_hooks.backends import Backend
from condor_hooks.backends.batch import BatchBackend, BatchSystem
from condor_hooks.backends.cobalt import Cobalt
from condor_hooks.backends.local import Local
from condor_hooks.backends.pbs import Pbs
from condor_hooks.backends.slurm import Slurm

if TYPE_CHECKING:
    from condor_hooks.data.rendezvous import Rendezvous
    from condor_hooks.ssh.link import Shell

BATCH_SYSTEMS: dict[str, BatchSystem] = {"slurm": Slurm(), "pbs": Pbs(), "cobalt": Cobalt(), "local": Local()}
BACKENDS: dict[str, Callable[[Shell, Rendezvous, str], Backend]] = {
    name: functools.partial(BatchBackend, system) for name, system in BATCH_SYSTEMS.items()
}
