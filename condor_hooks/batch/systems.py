"""The batch systems by the names that the BATCH_SYSTEM knob takes."""

from __future__ import annotations

from condor_hooks.batch import BatchSystem
from condor_hooks.batch.cobalt import Cobalt
from condor_hooks.batch.local import Local
from condor_hooks.batch.pbs import Pbs
from condor_hooks.batch.slurm import Slurm

SYSTEMS: dict[str, BatchSystem] = {"slurm": Slurm(), "pbs": Pbs(), "cobalt": Cobalt(), "local": Local()}
