"""A slot's folder in STATE_DIR: what its startd needs, and the scripts that its starters run."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import shlex
import shutil
import sys
from importlib import resources
from pathlib import Path

from condor_hooks.common.daemon import PACKAGE
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.config.settings import Bridge
from condor_hooks.hook import hook_fifo
from condor_hooks.slots.records import Slot

_SCRIPTS = {
    name: (resources.files("condor_hooks.hook") / name).read_text() for name in ("hook.sh", "prepare.sh", "plugin.sh")
}
_FORKED = {"step.py": "steps", "plugin.py": "plugin"}


def copy_code(copy: Path) -> None:
    """Make a folder with a copy of the package for the hooks, unless it exists.

    A hook starts Python many times in a job's life. If it ran the installed package, it could find that missing
    or half replaced while pip works, and its job would be held.
    """
    if not copy.exists():
        partial = copy.with_name("partial")
        remove_tree(str(partial))
        shutil.copytree(PACKAGE, partial / PACKAGE.name, ignore=shutil.ignore_patterns("testbed", "share"))
        partial.rename(copy)


def create(bridge: Bridge, slot: Slot, logs: Path, account: pwd.struct_passwd) -> Path:
    """Make a slot's folder anew, and a folder in `logs` for its startd. Returns the first."""
    folder, condor = bridge.slots_dir / str(slot.node), (account.pw_uid, account.pw_gid)
    remove_tree(str(folder))
    _make(folder, 0o755, 0, 0)
    _make(logs / folder.name, 0o700, *condor)
    for name, mode in (("execute", 0o755), ("spool", 0o700), ("hooks", 0o711), ("evictions", 0o1733)):
        _make(folder / name, mode, *condor)
    os.mkfifo(folder / "readiness", 0o640)
    os.chown(folder / "readiness", 0, account.pw_gid)
    for uid in range(slot.first_uid, slot.first_uid + slot.description.cpus):
        own = hook_fifo.hook_folder(bridge.slots_dir, slot.node, uid)
        _make(own, 0o700, 0, 0)
        os.mkfifo(own / "bell")
        os.chmod(own / "bell", 0o620)
        os.chown(own / "bell", uid, account.pw_gid)
        _make(own, 0o710, uid, account.pw_gid)
    return folder


def write_scripts(folder: Path, code: Path, socket: Path, fork_socket: Path) -> None:
    for name, text in scripts(folder, code, socket, fork_socket).items():
        write_atomically(str(folder / name), [text.encode()], 0o755 if name in _SCRIPTS else 0o644)


def scripts(folder: Path, code: Path, socket: Path, fork_socket: Path) -> dict[str, str]:
    """The programs that start the Python in `code`, and then the scripts that starters run, by their names."""
    texts = {name: program(code, "launcher", "launch", module, str(fork_socket)) for name, module in _FORKED.items()}
    texts |= {f"{module}.py": program(code, module, "main") for module in ("session", "decline")}
    for name, script in _SCRIPTS.items():
        for mark, path in (("@node@", folder), ("@python@", sys.executable), ("@socket@", socket)):
            script = script.replace(mark, shlex.quote(str(path)))
        texts[name] = script
    return texts


def program(code: Path, module: str, function: str, *arguments: str) -> str:
    """One that calls a function of the hook. Python starts sooner without `site`, so it is told where packages are."""
    paths = [str(code), *(path for path in sys.path if "-packages" in path)]
    call = f"{function}({', '.join(map(repr, arguments))})"
    return f"import sys\n\nsys.path += {paths!r}\nfrom condor_hooks.hook.{module} import {function}\n\n{call}\n"


def count_starters(folder: Path) -> int:
    """A starter has a sandbox from before a job's input until after its output. One that was killed leaves it."""
    with contextlib.suppress(FileNotFoundError):
        names = (re.match(r"dir_(\d+)", name) for name in os.listdir(folder / "execute"))
        return sum(_lives(int(name[1])) for name in names if name)
    return 0


def read_pid_file(folder: Path) -> tuple[int, int]:
    """The pid of the slot's last startd, and its start in clock ticks since the boot."""
    pid, started = map(int, (folder / "pid").read_text().split())
    return pid, started


def startd_mark(folder: Path) -> str | None:
    """What tells the slot's startd from any earlier or later one, while it runs."""
    with contextlib.suppress(OSError, ValueError):
        pid, started = read_pid_file(folder)
        if _lives(pid):
            return f"{pid} {started} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return None


def _lives(pid: int) -> bool:
    """/proc may hide root's processes from HTCondor's user."""
    try:
        with contextlib.suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _make(folder: Path, mode: int, uid: int, gid: int) -> None:
    folder.mkdir(exist_ok=True)
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.fchown(descriptor, uid, gid)
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)
