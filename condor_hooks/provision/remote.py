"""What the provisioner does on the login host: batch commands, and the allocations' folders."""

from __future__ import annotations

import logging
import posixpath
import re
from collections.abc import Collection

from condor_hooks.backends import BatchId, BatchSystem, Listed, Request, script
from condor_hooks.common.errors import Error
from condor_hooks.protocol import layout
from condor_hooks.provision.settings import NodeType
from condor_hooks.ssh.link import Shell

log = logging.getLogger(__name__)
_MAX_REMOVALS = 10


class Remote:
    def __init__(self, shell: Shell, system: BatchSystem, directory: str, prefix: str) -> None:
        """`prefix` starts the names of this bridge's allocations."""
        self._shell, self._system, self._directory, self._prefix = shell, system, directory, prefix
        self._removals: dict[str, int] = {}

    def listing(self, clusters: Collection[str]) -> dict[str, Listed]:
        ours = re.compile(re.escape(self._prefix) + "([0-9a-f]{8})")
        listed = self._system.listing(self._ask, clusters)
        return {found.group(1): one for one in listed if (found := ours.fullmatch(one.name))}

    def batch_script(self, name: str, node_type: NodeType) -> bytes:
        agent = [node_type.python, "-I", self._path(name, layout.AGENT), self._path(name)]
        return script(self._system, self._request(name, node_type, node_type.lifetime), agent, node_type.launcher)

    def submit(self, name: str, node_type: NodeType, lifetime: float) -> BatchId:
        outputs = [self._ask(*argv) for argv in self._system.submit_commands(self._request(name, node_type, lifetime))]
        batch_id = self._system.submitted_id(outputs[-1])
        if batch_id is None:
            listed = self.listing(node_type.clusters or [""]).get(name)
            if listed is None:
                raise Error(f"the submission printed no id, but {outputs[-1][-300:]!r}")
            batch_id = listed.batch_id
        return batch_id

    def cancel(self, batch_id: BatchId) -> None:
        self._ask(*self._system.cancel_command(batch_id))

    def last_words(self, name: str) -> str:
        done = self._shell.run(["tail", "-c", "600", self._path(name, layout.LOG)])
        return "It wrote no log" if done.returncode else f"Its log ends: {' '.join(done.stdout.split())!r}"

    def folders(self) -> set[str]:
        return {*re.findall(r"^[0-9a-f]{8}$", self._ask("ls", "-1a", self._directory), re.MULTILINE)}

    def make_folder(self, name: str) -> None:
        self._ask("mkdir", "-p", "-m", "700", self._directory, self._path(name))

    def remove_folder(self, name: str) -> bool:
        """Returns whether there is no point in trying again. An agent that is leaving may still write there."""
        done = self._shell.run(["rm", "-rf", "--", self._path(name)])
        tries = self._removals[name] = self._removals.get(name, 0) + 1
        if done.returncode and tries < _MAX_REMOVALS:
            return False
        if done.returncode:
            log.warning("cannot remove %s: %r", self._path(name), done.stderr[-300:])
        del self._removals[name]
        return True

    def _request(self, name: str, node_type: NodeType, lifetime: float) -> Request:
        return Request(
            name=self._prefix + name,
            nodes=node_type.nodes,
            seconds=lifetime,
            folder=self._path(name),
            script=self._path(name, layout.BATCH_SCRIPT),
            log=self._path(name, layout.LOG),
            cpus=node_type.node_cpus,
            gpus=node_type.node_gpus,
            partition=node_type.partition,
            cluster=",".join(node_type.clusters),
            options=node_type.submit_options,
        )

    def _path(self, *names: str) -> str:
        return posixpath.join(self._directory, *names)

    def _ask(self, *argv: str, also: Collection[int] = ()) -> str:
        done = self._shell.run(argv)
        if done.returncode and done.returncode not in also:
            said = " ".join((done.stderr or done.stdout).split())[-300:]
            raise Error(f"{argv[0]} exited {done.returncode} on the login host: {said}")
        return done.stdout
