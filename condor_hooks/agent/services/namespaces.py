"""Gives a process that is about to become a job a /cvmfs of its own, with no privilege but a user namespace.

Only such a process may do this. Its mounts show the whole machine below a folder that the job's runner removes.
"""

import fcntl
import os
from typing import Any

from condor_hooks.agent.processes import call_libc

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
    call_libc("setns", fcntl.ioctl(mounts, _GET_OWNER), _NEW_USER)
    call_libc("setns", mounts, _NEW_MOUNTS)
    call_libc("unshare", _NEW_MOUNTS)
    if not os.path.exists("/proc/self"):  # The node's own /proc lies beneath that of cvmfsexec.
        _mount("", "/", _RECURSIVE | _SLAVE)
        call_libc("umount2", b"/proc", _DETACH)
    _new_user(uid, gid, 0)


def _new_user(uid: int, gid: int, more: int) -> None:
    maps = (
        ("setgroups", "deny"),
        ("uid_map", "%d %d 1" % (uid, os.getuid())),
        ("gid_map", "%d %d 1" % (gid, os.getgid())),
    )
    call_libc("unshare", _NEW_USER | more)
    for name, text in maps:
        with open("/proc/self/" + name, "w") as target:
            target.write(text)


def _new_root(root: str) -> None:
    """chroot would keep the job from making user namespaces of its own, as Apptainer does."""
    _mount("root", root, 0, b"tmpfs", b"mode=755")
    _mount("", root, _UNBINDABLE)
    for entry in os.scandir("/"):
        copy = root + entry.path
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), copy)
        elif entry.is_dir():
            os.mkdir(copy)
            _mount(entry.path, copy, _BIND | _RECURSIVE)
    os.mkdir(root + MOUNT_POINT)
    os.chdir(root)
    call_libc("pivot_root", b".", b".")
    call_libc("umount2", b".", _DETACH)
    _mount("", "/", _PRIVATE)  # This makes the root bindable again.


def _mount(source: str, target: str, flags: int, kind: Any = None, options: Any = None) -> None:
    call_libc("mount", os.fsencode(source), os.fsencode(target), kind, flags, options)
