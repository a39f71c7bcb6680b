"""Decides what a job sees: read-only, whatever is open to every user of the node, less what is the account's own.

The view starts as the whole node. To hide a path, each folder above it is replaced by those of its entries that
everybody may read. So the closed neighbours of a home or a rendezvous directory vanish with it.
"""

import contextlib
import os
import stat
from typing import Dict, Iterable, List, Optional, Set

from condor_hooks.agent.isolation import account
from condor_hooks.agent.isolation.view import Bind, Mount, View, is_within

CVMFS = "/cvmfs"
TEMPORARY = ("/tmp", "/var/tmp")
_OF_THE_CONFINEMENT = ("/dev", "/proc")
_SHARED_WITH_DAEMONS = (*TEMPORARY, "/run", "/var/run", "/var/spool")
_NAME_SERVICES = (
    "/etc/resolv.conf",
    "/run/nscd",
    "/run/nslcd",
    "/run/systemd/userdb",
    "/var/lib/sss/mc",
    "/var/lib/sss/pipes/nss",
)
_DRIVERS = ("/run/nvidia", "/run/nvidia-persistenced", "/run/nvidia-fabricmanager")


class ViewBuilder:
    def __init__(self, private: Iterable[str], closed: Optional[List[str]] = None) -> None:
        """`closed` saves the search for the account's closed paths, if another process has made it."""
        self._public: Set[str] = {"/"}
        self._split: Set[str] = set()
        self._opened: Dict[str, Mount] = {}
        self._links: Dict[str, str] = {}
        kept = [path for path in map(os.path.realpath, (*_NAME_SERVICES, *_DRIVERS)) if os.path.exists(path)]
        named = {os.path.realpath(path) for path in (*_SHARED_WITH_DAEMONS, *private) if os.path.isabs(path)}
        named.update(path for path in account.sockets() if not any(is_within(path, service) for service in kept))
        self._private = sorted(
            path
            for path in named - {"/"}
            if os.path.exists(path) and not any(is_within(path, folder) for folder in _OF_THE_CONFINEMENT)
        )
        # A project's folder is often closed, and yet has the site's software beside the rendezvous directory.
        for folder in (folder for path in self._private if account.is_rendezvous(path) for folder in _above(path)):
            if folder not in self._split and not any(is_within(folder, private) for private in self._private):
                self._split_up(folder)
        for path in (*_OF_THE_CONFINEMENT, *self._private, *(account.closed_paths() if closed is None else closed)):
            self._split_above(path)
            self._public.discard(path)
        for path in kept:
            self.add_software(path)

    def view(self) -> View:
        public = {path: Mount(path, propagates=path == CVMFS) for path in self._public}
        mounts = {**public, **self._opened}
        return View(mounts, {path: link for path, link in self._links.items() if not _covered(path, mounts)})

    def add(self, source: str, target: str = "", writable: bool = False) -> None:
        """Show a file or a folder, but not the private ones inside it. What does not exist is left out."""
        source, target = os.path.realpath(source), self.view().resolve(target or source)
        if not os.path.exists(source):
            return
        self.add_mount(target, Mount(source, writable, propagates=writable))
        inside = [path for path in self._private if path != source and is_within(path, source)]
        for path in inside:
            if not any(other != path and is_within(path, other) for other in inside):
                place = os.path.join(target, os.path.relpath(path, source))
                self._pin_above(place)
                self._opened.setdefault(place, Mount(""))

    def add_mount(self, target: str, mount: Mount) -> None:
        if not os.path.exists(target):  # A mount point cannot be made in a read-only folder.
            self._split_above(target)
        self._public = {path for path in self._public if not is_within(path, target)}
        if not mount.writable:
            self._pin_above(target)
        self._opened[target] = mount

    def add_binds(self, binds: Iterable[str], at_targets: bool) -> None:
        """Each is SOURCE[:TARGET[:ro]]. A container runtime needs only the sources."""
        for source, target, options in sorted(map(Bind.parse, binds)):
            for place in {source, target if at_targets else source}:
                self.add(source, place, writable=options != "ro")

    def add_software(self, path: str) -> None:
        """Show read-only what the site has named, wherever it lies."""
        if path and not self.view().shows(path):
            self.add(path)
        self.protect(path)

    def protect(self, path: str) -> None:
        """Make a path read-only wherever a writable mount holds it, as the agent or other jobs rely on it."""
        source = os.path.realpath(path) if path else ""
        for target, mount in list(self._opened.items()):
            if mount.writable and source != mount.source and is_within(source, mount.source):
                place = os.path.join(target, os.path.relpath(source, mount.source))
                if View(self._opened, {}).mount_point(place) == target:
                    self.add(source, place)

    def add_program(self, path: str) -> None:
        """The same for a program, with the rest of its installation."""
        for folder in {os.path.dirname(path), os.path.dirname(os.path.realpath(path))} if os.path.isabs(path) else ():
            prefix = os.path.dirname(folder) if os.path.basename(folder) in ("bin", "sbin") else folder
            if any(is_within(private, os.path.realpath(prefix)) for private in self._private):
                parts = [path, *(os.path.join(prefix, name) for name in ("bin", "sbin", "lib", "libexec"))]
            else:
                parts = [prefix]
            for part in parts:
                self.add_software(part)

    def _pin_above(self, target: str) -> None:
        """Make a mount point of each writable folder above this one. No job can then rename it and forge the rest."""
        opened = View(self._opened, {})
        for folder in _above(target):
            point = opened.mount_point(folder)
            if point not in (None, folder) and self._opened[point or ""].writable:
                os.makedirs(opened.source(folder), exist_ok=True)
                self._opened[folder] = Mount(opened.source(folder), writable=True, propagates=True)

    def _split_above(self, path: str) -> None:
        for folder in _above(path):
            if folder in self._public:
                self._split_up(folder)

    def _split_up(self, folder: str) -> None:
        self._public.discard(folder)
        self._split.add(folder)
        names: List[str] = []
        with contextlib.suppress(OSError):
            names = os.listdir(folder)
        is_needed = account.is_the_systems(folder) or account.owns(folder)
        if len(names) > account.MAX_ENTRIES and not is_needed:  # Each entry would cost every job a mount.
            return
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):
                mode = os.lstat(path).st_mode
                if stat.S_ISLNK(mode):
                    self._links[path] = os.readlink(path)
                elif mode & account.OPEN_TO_ALL and (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
                    self._public.add(path)


def _above(path: str) -> List[str]:
    """The folders that lead to a path, from the root on."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) or "/" for depth in range(1, len(parts))]


def _covered(path: str, mounts: Dict[str, Mount]) -> bool:
    return View(mounts, {}).mount_point(path) is not None
