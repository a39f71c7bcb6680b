"""Where the agent runs, and the files that it has brought along."""

import os
import pkgutil
from typing import List, NamedTuple, Optional, Sequence, Type

from condor_hooks.agent.isolation.confinement import Confinement
from condor_hooks.common.files import write_atomically
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import AgentSettings


class NodeContext(NamedTuple):
    directory: str  # The rendezvous directory, on the shared filesystem.
    node: NodeId
    scratch: str  # The agent's own folder on the node.
    settings: AgentSettings
    container_runtime: Optional[str]
    mechanism: Type[Confinement]
    private: List[str]  # The account's paths, which no job may see.
    trusted: Sequence[str] = ()  # What the agent's environment comes from, and so no job may change.

    @property
    def bin(self) -> str:
        return os.path.join(self.scratch, "bin")

    def shared(self, name: str) -> str:
        return os.path.join(self.directory, name)


def bundled(name: str) -> bytes:
    """A file of this package, which on a node is inside a zip."""
    return pkgutil.get_data("condor_hooks.agent", name) or b""


def install_program(name: str, folder: str, installed_name: str) -> str:
    """Copy a script out of this package, and return its path."""
    path = os.path.join(folder, installed_name)
    write_atomically(path, [bundled(name)], 0o755)
    return path
