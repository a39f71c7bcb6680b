"""The checkpoints of one attempt that wait on the shared filesystem for the bridge."""

from typing import Callable, List

from condor_hooks.agent.context import NodeContext
from condor_hooks.common.files import remove_tree
from condor_hooks.protocol.messages import CHECKPOINT_PLACES, Blob, Checkpoint


class Checkpoints:
    """The job does not wait for the bridge, and may make checkpoints faster than the link can carry them.

    So the oldest stays until the bridge has it, and only the newest is replaced.
    """

    def __init__(self, context: NodeContext, attempt: str) -> None:
        self._paths = [context.shared(context.node.checkpoint(attempt, place)) for place in range(CHECKPOINT_PLACES)]
        self._serial = 0
        self.offered: List[Checkpoint] = []

    def add(self, write: Callable[[str], Blob]) -> None:
        """`write` puts the archive at the path that it is given."""
        place = min({*range(CHECKPOINT_PLACES)} - {checkpoint.place for checkpoint in self.offered})
        blob = write(self._paths[place])
        self._serial += 1
        self.offered = [*self.offered[:1], Checkpoint(self._serial, place, blob)]

    def drop_up_to(self, serial: int) -> None:
        for checkpoint in self.offered:
            if checkpoint.serial <= serial:
                remove_tree(self._paths[checkpoint.place])
        self.offered = [checkpoint for checkpoint in self.offered if checkpoint.serial > serial]
