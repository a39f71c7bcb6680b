"""Gives a process that is about to become a job a /cvmfs of its own, with no privilege but a user namespace.

Only such a process may do this. Its view has the whole machine below a folder that the shepherd removes.
"""

import fcntl
import os
from typing import Any

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE = 1, 1 << 5, 1 << 12, 1 << 14
_UNBINDABLE, _PRIVATE, _SLAVE = 1 << 17, 1 << 18, 1 << 19
_DETACH = 2
_GET_OWNER = 0xB701 | (0x20000000 if os.uname().machine.startswith("ppc") else 0)  # NS_GET_USERNS
MOUNT_POINT = "/cvmfs"


def bind(tree: str, spare: str) -> None:
    """`spare` is an empty folder, for a new root where the node has no /cvmfs to mount on."""
    _new_user(os.getuid(), os.getgid(), _NEW_MOUNTS)
    _mount("", "/", _RECURSIVE | _SLAVE)
    if not os.path.isdir(MOUNT_POINT):
        _new_root(spare)
    _mount(tree, MOUNT_POINT, _BIND | _RECURSIVE)
    locked = os.statvfs(MOUNT_POINT).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _mount("", MOUNT_POINT, _REMOUNT | _BIND | _READ_ONLY | locked)


def join(pid: int) -> None:
    """Take the mounts of a process under cvmfsexec, but not its process numbers."""
    uid, gid = os.getuid(), os.getgid()
    mounts = os.open("/proc/%d/ns/mnt" % pid, os.O_RDONLY)
    _call("setns", fcntl.ioctl(mounts, _GET_OWNER), _NEW_USER)
    _call("setns", mounts, _NEW_MOUNTS)
    _call("unshare", _NEW_MOUNTS)
    if not os.path.exists("/proc/self"):  # the node's own lies beneath
        _mount("", "/", _RECURSIVE | _SLAVE)
        _call("umount2", b"/proc", _DETACH)
    _new_user(uid, gid, 0)


def _new_user(uid: int, gid: int, more: int) -> None:
    maps = (
        ("setgroups", "deny"),
        ("uid_map", "%d %d 1" % (uid, os.getuid())),
        ("gid_map", "%d %d 1" % (gid, os.getgid())),
    )
    _call("unshare", _NEW_USER | more)
    for name, text in maps:
        with open("/proc/self/" + name, "w") as target:
            target.write(text)


def _new_root(root: str) -> None:
    """chroot would keep the job from making user namespaces of its own, as Apptainer does."""
    _mount("root", root, 0, b"tmpfs", b"mode=755")
    _mount("", root, _UNBINDABLE)
    for entry in os.scandir("/"):
        twin = root + entry.path
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), twin)
        elif entry.is_dir():
            os.mkdir(twin)
            _mount(entry.path, twin, _BIND | _RECURSIVE)
    os.mkdir(root + MOUNT_POINT)
    os.chdir(root)
    _call("pivot_root", b".", b".")
    _call("umount2", b".", _DETACH)
    _mount("", "/", _PRIVATE)  # bindable again


def _mount(source: str, target: str, flags: int, kind: Any = None, options: Any = None) -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind, flags, options)


def _call(name: str, *arguments: Any) -> None:
    import ctypes  # which some sites build Python without

    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, "%s: %s" % (name, os.strerror(number)))
