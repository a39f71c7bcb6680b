"""The batch systems, by the names that the BATCH_SYSTEM knob takes."""

from condor_hooks.backends.batch import BatchSystem
from condor_hooks.backends.cobalt import Cobalt
from condor_hooks.backends.local import Local
from condor_hooks.backends.pbs import Pbs
from condor_hooks.backends.slurm import Slurm

BATCH_SYSTEMS: dict[str, BatchSystem] = {"slurm": Slurm(), "pbs": Pbs(), "cobalt": Cobalt(), "local": Local()}
