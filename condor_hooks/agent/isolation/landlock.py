"""For a pod without user namespaces: Landlock closes the files beyond the job's view, and other processes' memory.

It moves and hides nothing, and does not stop signals or chmod. So it keeps the node's token from a job, but not one
job from another, and a node that has only this serves one owner in its life.
"""

import contextlib
import os
import stat
import struct
from typing import Any, Sequence

from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.isolation.confinement import Command, Confinement, Room, spawn
from condor_hooks.agent.isolation.view import O_PATH
from condor_hooks.agent.isolation.visibility import TEMPORARY
from condor_hooks.agent.processes import call_libc
from condor_hooks.protocol.messages import LANDLOCK

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 38
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
# The rights of Linux 6.2. Without the last, a job could cut the startd's configuration short.
_ALL = 2 * _TRUNCATE - 1
_READ, _OF_FILES = _EXECUTE | _READ_FILE | _READ_DIR, _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE


class Landlock(Confinement):
    NAME = LANDLOCK
    HAS_MOUNTS = False

    def __init__(self, room: Room) -> None:
        super().__init__(room)
        if not all(mount.source for mount in room.view.mounts.values()):
            raise NodeError("Landlock cannot close the agent's folders inside one of the BINDS")
        try:
            self._rules = call_libc("syscall", _CREATE, struct.pack("Q", _ALL), 8, 0)
        except OSError as error:
            raise NodeError("The kernel lacks the Landlock of Linux 6.2 (%s)" % error) from None
        self._allow("/", _READ_DIR)
        for path in ("/dev", "/proc", *TEMPORARY):
            self._allow(path, _ALL)
        for mount in room.view.mounts.values():
            self._allow(mount.source, _ALL if mount.writable else _READ)

    def start(self, command: Command, streams: Sequence[Any]) -> int:
        program = self.room.view.source(self.room.view.resolve(command.argv[0]))
        return spawn(command, streams, executable=program, preexec_fn=self._restrict)

    def close(self) -> None:
        os.close(self._rules)

    def _allow(self, path: str, rights: int) -> None:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            opened = os.open(path, O_PATH)
            try:
                rights &= _ALL if stat.S_ISDIR(os.fstat(opened).st_mode) else _OF_FILES
                call_libc("syscall", _ADD_RULE, self._rules, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
            finally:
                os.close(opened)

    def _restrict(self) -> None:
        call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        call_libc("syscall", _RESTRICT, self._rules, 0)
