"""Turns a job's view into the bind mounts of a container runtime."""

import contextlib
import os
import stat
import tempfile
from typing import Dict, Iterator, List

from condor_hooks.agent.errors import JobError
from condor_hooks.agent.isolation.mount_table import mount_table
from condor_hooks.agent.isolation.view import Mount, View, is_within

_DEVICE_FOLDERS = ("accel", "dri", "infiniband", "nvidia-caps")
_SHARED_MEMORY = "/dev/shm"
_TERMINALS = ("console", "ptmx", "tty", "vcs")


class Binds:
    """Makes the covers and the mount points of a view, which a runtime cannot make inside another bind."""

    def __init__(self, view: View, folder: str) -> None:
        """No process of the job may run meanwhile. `root` becomes a folder with only mount points and links."""
        self.root = tempfile.mkdtemp(dir=folder)
        self.mounts: Dict[str, Mount] = {}
        self.entries: Dict[str, List[str]] = {}  # What has been made in each folder of the root and of the covers.
        self._covers = {"/": self.root}
        mounts = _with_inner_mounts(view)
        if any(is_within(target, _SHARED_MEMORY) for target in mounts):  # The scratch space may lie there.
            mounts.setdefault(_SHARED_MEMORY, Mount(tempfile.mkdtemp(dir=folder), writable=True))
        for target, mount in sorted(mounts.items()):
            if not mount.source:
                self._cover(target, folder)
            elif os.path.exists(mount.source):  # Else it has just been removed, or is another user's.
                self.make(target, os.path.isdir(mount.source))
                self.mounts[target] = mount
        for path, link in view.links.items():
            os.symlink(link, self._place(path))

    def options(self) -> List[str]:
        """Unlike --bind, --mount takes any character in a path, quoted as in CSV."""
        options = []
        for target, mount in sorted(self.mounts.items()):
            # The runtime takes a path that begins with /dev for a device.
            source = "/proc/self/root" + mount.source if is_within(mount.source, _SHARED_MEMORY) else mount.source
            paths = tuple(path.replace('"', '""') for path in (source, target))
            options.append('--mount=type=bind,"source=%s","destination=%s"' % paths + ",ro" * (not mount.writable))
        return options

    def make(self, target: str, is_folder: bool = True) -> None:
        place = self._place(target)
        if os.path.islink(place):
            raise JobError("Cannot confine the job, as it has put a link at %s" % target)
        if is_folder and not os.path.isdir(place):
            os.mkdir(place)
        elif not os.path.exists(place):
            os.close(os.open(place, os.O_CREAT | os.O_EXCL, 0o444))

    def _cover(self, target: str, folder: str) -> None:
        if View(self.mounts, {}).mount_point(target) is None or os.path.isdir(self._place(target)):
            self.make(target)
            self._covers[target], self.entries[target] = tempfile.mkdtemp(dir=folder), []
            self.mounts[target] = Mount(self._covers[target])
        elif os.path.exists(self._place(target)):
            descriptor, empty = tempfile.mkstemp(dir=folder)
            os.close(descriptor)
            self.mounts[target] = Mount(empty)

    def _place(self, path: str) -> str:
        """Where the node has what a mount at this path would cover. The folders above it are made."""
        parent, name = os.path.split(path)
        point = View(self.mounts, {}).mount_point(parent) or "/"
        if parent != point:
            self.make(parent)
        if point in self._covers and name not in self.entries.setdefault(parent, []):
            self.entries[parent].append(name)
        return os.path.join(self._covers.get(point) or self.mounts[point].source, os.path.relpath(path, point))


def _with_inner_mounts(view: View) -> Dict[str, Mount]:
    """A runtime's bind brings the mounts below it along, and makes only the uppermost read-only. So each gets its own.

    What an automounter would mount later cannot be made read-only at all, so its folder is covered.
    """
    mounts, table = dict(view.mounts), mount_table()
    for target, mount in view.mounts.items():
        for path in (path for path in table if mount.source and not mount.writable and is_within(path, mount.source)):
            inner = target + path[len(mount.source) :]
            if view.mount_point(inner) == target:
                mounts[inner] = Mount("" if table[path].filesystem == "autofs" and not mount.propagates else path)
    return mounts


def devices() -> Iterator[str]:
    """Those that the account can use, such as GPUs. All of /dev would bring its terminals and /dev/shm along."""
    for entry in os.scandir("/dev"):
        with contextlib.suppress(OSError):
            is_device = stat.S_ISCHR(entry.stat(follow_symlinks=False).st_mode) or entry.name in _DEVICE_FOLDERS
            if is_device and not entry.name.startswith(_TERMINALS) and os.access(entry.path, os.R_OK):
                yield entry.path
