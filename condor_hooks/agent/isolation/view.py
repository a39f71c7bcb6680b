"""The files that one job sees, and how the agent follows a path of the job's without going beyond them."""

import contextlib
import errno
import os
from typing import Dict, Iterator, NamedTuple, Optional

O_PATH = 0o10000000  # A Python that was built on an old system lacks the name.
_MAX_LINKS = 40  # As in the kernel.
_MAX_STEPS = 500  # Each costs more than the last, and a job's links could keep its runner busy for minutes.


class Mount(NamedTuple):
    source: str  # A path on the node that has no link in it. If it is empty, the mount covers what lies there.
    writable: bool = False
    propagates: bool = False  # What the node mounts below it later appears too, and cannot be made read-only.


class Bind(NamedTuple):
    source: str
    target: str
    options: str

    @staticmethod
    def parse(text: str) -> "Bind":
        """From SOURCE[:TARGET[:ro]]."""
        source, target, options = [*text.split(":"), "", ""][:3]
        return Bind(source, target or source, options)


class View(NamedTuple):
    """Both maps are keyed by the job's own paths. A confinement adds /dev and /proc."""

    mounts: Dict[str, Mount]
    links: Dict[str, str]  # Those that lie in no mount.

    def mount_point(self, path: str) -> Optional[str]:
        """That of the mount in which a path without links lies."""
        while path not in self.mounts and path != "/":
            path = os.path.dirname(path)
        return path if path in self.mounts else None

    def source(self, path: str) -> str:
        """Where the node has what the job finds under a path without links. Raises FileNotFoundError."""
        point = self.mount_point(path)
        if point is None or not self.mounts[point].source:
            raise _error(errno.ENOENT, path)
        return os.path.normpath(os.path.join(self.mounts[point].source, path[len(point) :].lstrip("/")))

    def resolve(self, path: str, start: str = "/") -> str:
        """Like realpath, for the job. `start` is a folder that has been resolved already."""
        done, waiting, followed = "/" if os.path.isabs(path) else start, path.split("/")[::-1], 0
        for _ in range(_MAX_STEPS):
            if not waiting:
                return done
            step = os.path.normpath(os.path.join(done, waiting.pop()))
            link = self.links.get(step)
            with contextlib.suppress(OSError):  # It is no link.
                link = link or os.readlink(self.source(step))
            if link is None:
                done = step
                continue
            followed += 1
            if followed > _MAX_LINKS:
                raise _error(errno.ELOOP, path)
            waiting += link.split("/")[::-1]
            done = "/" if os.path.isabs(link) else done
        raise _error(errno.ENAMETOOLONG, path)

    def shows(self, path: str) -> bool:
        try:
            return os.path.exists(self.source(self.resolve(path)))
        except OSError:
            return False

    @contextlib.contextmanager
    def pinned(self, path: str, to_write: bool = False) -> Iterator[str]:
        """A name for the job's file or folder that stays true, whatever links a running job swaps into its path."""
        resolved = self.resolve(path)
        source = self.source(resolved)
        if to_write and not self.mounts[self.mount_point(resolved) or ""].writable:
            raise _error(errno.EROFS, path)
        descriptor = os.open("/", O_PATH)
        try:
            for name in filter(None, source.split("/")):
                # With O_PATH this opens a link itself, and any use of that fails.
                try:
                    inner = os.open(name, O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
                except OSError as error:
                    raise _error(error.errno or errno.EIO, path) from None
                os.close(descriptor)
                descriptor = inner
            yield "/proc/self/fd/%d" % descriptor
        finally:
            os.close(descriptor)


WHOLE_NODE = View({"/": Mount("/", writable=True)}, {})


def is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
