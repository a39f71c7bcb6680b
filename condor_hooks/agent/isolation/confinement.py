"""The contract of a way to confine jobs, and what stands in for one on a node that has none."""

import abc
import subprocess
from typing import Any, Dict, List, NamedTuple, Sequence

from condor_hooks.agent.isolation.view import View
from condor_hooks.protocol.messages import UNCONFINED


class Command(NamedTuple):
    argv: List[str]
    environment: Dict[str, str]
    folder: str  # The working directory.
    descriptors: Sequence[int] = ()  # Those besides its streams that it inherits, under the same numbers.


class Room(NamedTuple):
    """What one job is to be confined to."""

    view: View
    folder: str  # An empty folder for the confinement's own use, which the view lacks.
    shared_memory_mb: int
    container_runtime: str = ""
    mounts_of: int = 0  # A process in whose mount namespace the view's sources lie, if not in ours.


class Confinement(abc.ABC):
    """One job's. Making one sets it up. Where the node is at fault, that and `start` raise NodeError."""

    NAME: str  # The slot advertises it.

    def __init__(self, room: Room) -> None:
        self.room = room

    @abc.abstractmethod
    def start(self, command: Command, streams: Sequence[Any]) -> int:
        """Start a command in a session of its own, with these three streams as Popen takes them.

        Returns the pid of a child of the caller, who must adopt orphans. Its signals and its wait status are the
        command's. Raises OSError or ValueError, as Popen does, if the command cannot be executed.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """End what runs inside, as far as this knows of it. The caller then kills all its descendants."""


class Unconfined(Confinement):
    """Only the jobs of owners whom the administrator has named get here. It ignores the view."""

    NAME = UNCONFINED

    def start(self, command: Command, streams: Sequence[Any]) -> int:
        return spawn(command, streams)

    def close(self) -> None:
        pass


def spawn(command: Command, streams: Sequence[Any], **options: Any) -> int:
    """The caller waits for the process."""
    options.update(zip(("stdin", "stdout", "stderr"), streams), pass_fds=command.descriptors)
    process = subprocess.Popen(
        command.argv, env=command.environment, cwd=command.folder, start_new_session=True, **options
    )
    process.returncode = 0  # Otherwise Popen would reap it behind the caller's back.
    return process.pid
