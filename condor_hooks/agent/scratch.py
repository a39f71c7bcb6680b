"""The agent's own folder on the node, below the site's SCRATCH."""

import contextlib
import fcntl
import glob
import os
import re
import tempfile
from typing import Iterator, Match

from condor_hooks.agent.errors import NodeError
from condor_hooks.common.files import remove_tree

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_MADE = ".condor-hooks-made"  # It lies in each folder on the way that an agent has made, and so any agent may remove.
_TRIES = 5


@contextlib.contextmanager
def scratch_folder(template: str, host: str) -> Iterator[str]:
    """Also removes the folders of agents on this host that were killed. Raises NodeError."""
    parent = os.path.realpath(expand(template) or os.environ.get("TMPDIR") or "/tmp")
    prefix = "condor-hooks.%s." % host
    pattern = "*".join(map(glob.escape, _VARIABLE.split(template)[::4]))  # Those of other allocations match too.
    for folder in {parent, *(glob.glob(pattern) if template.startswith("/") else ())}:
        _remove_dead(folder, prefix)
    try:
        scratch = _make(parent, prefix)
    except OSError as error:
        _remove_made(parent)
        raise NodeError(
            "cannot make a scratch folder in %s: %s. Set SCRATCH to a folder in which the account can write"
            % (parent, error.strerror)
        ) from None
    try:
        with contextlib.suppress(OSError):  # On a filesystem without locks, no later agent removes the folder.
            descriptor, path = tempfile.mkstemp(dir=scratch)
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # It is held for as long as this process lives.
            os.rename(path, os.path.join(scratch, "lock"))
        yield scratch
    finally:
        remove_tree(scratch)
        _remove_made(parent)


def expand(template: str) -> str:
    """Replace $NAME, ${NAME} and ${NAME:-default}."""

    def value(found: Match[str]) -> str:
        name, default = found.group(1) or found.group(2), found.group(3)
        if not os.environ.get(name) and default is None and (found.group(0), name) != (template, "TMPDIR"):
            raise NodeError("SCRATCH = %s names the variable %s, which is not set on this node" % (template, name))
        return os.environ.get(name) or _VARIABLE.sub(value, default or "")

    path = _VARIABLE.sub(value, template)
    if path and not os.path.isabs(path):
        raise NodeError("SCRATCH = %s gives %s on this node, which is no absolute path" % (template, path))
    return path


def _make(parent: str, prefix: str) -> str:
    for _ in range(_TRIES):
        with contextlib.suppress(FileNotFoundError):  # An agent that leaves has just removed a folder on the way.
            _make_parents(parent)
            return tempfile.mkdtemp(prefix=prefix, dir=parent)
    return tempfile.mkdtemp(prefix=prefix, dir=parent)


def _make_parents(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_parents(os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
            open(os.path.join(folder, _MADE), "wb").close()


def _remove_made(folder: str) -> None:
    with contextlib.suppress(OSError):
        while not os.path.exists(folder) or (os.lstat(folder).st_uid == os.getuid() and os.listdir(folder) == [_MADE]):
            if os.path.exists(folder):
                os.unlink(os.path.join(folder, _MADE))
                try:
                    os.rmdir(folder)
                except OSError:  # Another agent has just come, and will remove it.
                    open(os.path.join(folder, _MADE), "wb").close()
                    return
            folder = os.path.dirname(folder)


def _remove_dead(parent: str, prefix: str) -> None:
    for folder in glob.glob(glob.escape(os.path.join(parent, prefix)) + "*"):
        with contextlib.suppress(OSError), open(os.path.join(folder, "lock"), "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.lstat(folder).st_uid == os.getuid():
                remove_tree(folder)
                _remove_made(parent)
