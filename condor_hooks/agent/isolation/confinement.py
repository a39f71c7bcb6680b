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


class Container(NamedTuple):
    """One in which a job runs. Its paths are as the view has them."""

    image: str
    is_the_sites: bool  # The site has chosen the image, and not the job.
    binds: List[str]  # Each is SOURCE[:TARGET[:ro]].
    scratch: str
    target: str  # A second place for the scratch directory, which the job has chosen, or empty.
    work: str  # A folder for the runtime's own use.
    is_from_registry: bool = False  # The account owns the file, but anybody may have made it.

    @property
    def all_binds(self) -> List[str]:
        return [*self.binds, *(["%s:%s" % (self.scratch, self.target)] if self.target else [])]


class Confinement(abc.ABC):
    """One job's. Making one sets it up. Where the node is at fault, that and `start` raise NodeError."""

    NAME: str  # The slot advertises it.
    HAS_MOUNTS = True  # Files are where the view puts them, and others are absent. Only this keeps jobs apart.
    NESTS = True  # A container starts inside it. Otherwise each container is a confinement of its own.

    def __init__(self, room: Room) -> None:
        self.room = room

    @abc.abstractmethod
    def start(self, command: Command, streams: Sequence[Any]) -> int:
        """Start a command in a session of its own, with these three streams as Popen takes them.

        Returns the pid of a child of the caller, who must adopt orphans. Its signals and its wait status are the
        command's. Raises OSError or ValueError, as Popen does, if the command cannot be executed.
        """

    def image_options(self, container: Container) -> List[str]:
        """The end of the runtime's options, and the image."""
        return ["--workdir", container.work, *("--bind=" + bind for bind in container.all_binds), container.image]

    def start_in_image(self, command: Command, streams: Sequence[Any]) -> int:
        """Like `start`, for a command line with `image_options`."""
        return self.start(command, streams)

    @abc.abstractmethod
    def close(self) -> None:
        """End what runs inside, as far as this knows of it. The caller then kills all its descendants."""


class Unconfined(Confinement):
    """Only the jobs of owners whom the administrator has named get here. It ignores the view."""

    NAME = UNCONFINED
    HAS_MOUNTS = False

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
