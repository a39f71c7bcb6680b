"""Builds a job's root from its view. This runs in the job's mount and pid namespaces, before anything of the job's."""

import contextlib
import errno
import os
from typing import Optional

from condor_hooks.agent.isolation.confinement import Room
from condor_hooks.agent.isolation.mount_table import mount_table
from condor_hooks.agent.isolation.view import Mount, View
from condor_hooks.agent.processes import call_libc

_READ_ONLY, _NO_SUID, _NO_DEV, _NO_EXEC, _REMOUNT = 1, 2, 4, 8, 1 << 5
_BIND, _RECURSIVE, _UNBINDABLE, _PRIVATE, _SLAVE = 1 << 12, 1 << 14, 1 << 17, 1 << 18, 1 << 19
_SHARED, _DETACH = 1 << 20, 2
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41, "ppc64le": 203}  # Not every libc has a function for it.
_LOCKED = {"nodev": _NO_DEV, "noexec": _NO_EXEC}  # The kernel refuses a remount that would drop one of these.
_THE_JOBS_OWN = ("/dev/mqueue", "/dev/pts", "/dev/shm", "/proc")
_UNREACHABLE = (errno.EACCES, errno.EINVAL, errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def enter(room: Room) -> None:
    """chroot would keep the job from making user namespaces of its own, as Apptainer does."""
    root = room.folder
    view = room.view
    _mount("", "/", _RECURSIVE | _SHARED)  # This makes every mount bindable, which the root of a container is not.
    _mount("", "/", _RECURSIVE | _SLAVE)
    _mount("root", root, _NO_SUID, "tmpfs", "mode=755")
    _mount("", root, _UNBINDABLE)  # It may lie in a folder that is bound into it.
    _add_devices(root + "/dev", room.shared_memory_mb)  # First, since the scratch space may lie in /dev/shm.
    for target, mount in sorted(view.mounts.items()):
        if mount.source:
            _bind(mount, root + target)
        else:
            _cover(root + target)
    for path, link in view.links.items():
        os.makedirs(root + os.path.dirname(path), exist_ok=True)
        os.symlink(link, root + path)
    os.mkdir(root + "/proc")
    _mount("proc", root + "/proc", _NO_SUID | _NO_DEV | _NO_EXEC, "proc")
    os.chdir(root)
    call_libc("syscall", _PIVOT_ROOT[os.uname().machine], b".", b".")
    call_libc("umount2", b".", _DETACH)
    os.chdir("/")
    _mount("", "/", _PRIVATE)  # This makes the root bindable again.
    _make_read_only(view)


def _add_devices(folder: str, shared_memory_mb: int) -> None:
    _bind(Mount("/dev"), folder)
    _mount("shm", folder + "/shm", _NO_SUID | _NO_DEV, "tmpfs", "mode=1777,size=%dm" % max(shared_memory_mb, 1))
    _mount("devpts", folder + "/pts", _NO_SUID | _NO_EXEC, "devpts", "newinstance,ptmxmode=666,mode=620")
    if os.path.isdir(folder + "/mqueue"):
        _mount("mqueue", folder + "/mqueue", _NO_SUID | _NO_DEV | _NO_EXEC, "mqueue")


def _bind(mount: Mount, place: str) -> None:
    if os.path.isdir(mount.source + "/."):  # The dot makes an automounter mount it.
        os.makedirs(place, exist_ok=True)
    elif not os.path.exists(place):
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.close(os.open(place, os.O_CREAT, 0o444))
    try:
        _mount(mount.source, place, _BIND | _RECURSIVE)
    except OSError as error:
        if mount.writable or error.errno not in _UNREACHABLE:  # Else it has just been removed, or is another user's.
            raise
        return
    if not mount.propagates:
        _mount("", place, _RECURSIVE | _PRIVATE)


def _cover(place: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.path.isdir(place):
            _mount("empty", place, _NO_SUID, "tmpfs", "mode=111")
        else:
            _mount(os.devnull, place, _BIND)


def _make_read_only(view: View) -> None:
    """A recursive bind brings other mounts along, and a remount changes only one."""
    for path, (_, options) in mount_table().items():
        point = view.mount_point(path)
        if path in _THE_JOBS_OWN or "ro" in options or (point is not None and view.mounts[point].writable):
            continue
        try:
            locked = sum(_LOCKED.get(option, 0) for option in options)
            _mount("", path, _REMOUNT | _BIND | _READ_ONLY | _NO_SUID | locked)
        except OSError as error:
            if error.errno not in _UNREACHABLE:  # The job cannot reach such a mount either.
                raise


def _mount(source: str, target: str, flags: int, kind: Optional[str] = None, options: Optional[str] = None) -> None:
    try:
        words = [None if word is None else os.fsencode(word) for word in (source, target, kind, options)]
        call_libc("mount", *words[:3], flags, words[3])
    except OSError as error:
        raise OSError(error.errno, "mounting %s: %s" % (source or target, os.strerror(error.errno or 0))) from None
