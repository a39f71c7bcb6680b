"""One attempt's scratch directory on the node: filling it, and choosing what goes back."""

import base64
import contextlib
import itertools
import logging
import os
import re
import stat
import time
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Set, Tuple

from condor_hooks.agent.errors import JobError, NodeError, blame
from condor_hooks.agent.isolation.view import WHOLE_NODE, is_within
from condor_hooks.agent.isolation.visibility import TEMPORARY
from condor_hooks.agent.limits.disk import LARGEST_SIZE
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.common.files import read_end, remove_tree, write_atomically
from condor_hooks.common.text import native, text_of
from condor_hooks.protocol import archive
from condor_hooks.protocol.archive import Member
from condor_hooks.protocol.capabilities import HINT_PREFIX
from condor_hooks.protocol.life_cycle import OUTPUT_TOO_LARGE
from condor_hooks.protocol.messages import RESERVED, RESULT, SCRATCH, Blob, Changes, Job, Tail


class Sandbox:
    """`home` is the attempt's own folder. The job sees only `scratch`, `work` and the `temporary` folders in it.

    This process can reach all that the account can. So once the job has begun, it follows a path of the job's only
    as the job's `view` allows.
    """

    def __init__(self, home: str) -> None:
        self.home = home
        self.scratch, self.work, self.confinement = (os.path.join(home, name) for name in ("scratch", "work", "root"))
        self.temporary = {target: os.path.join(home, target.strip("/").replace("/", "-")) for target in TEMPORARY}
        self.incoming = os.path.join(home, "incoming")  # Files that the job has asked for, until they are whole.
        self.hosts_file = os.path.join(home, "hosts")  # The job's /etc/hosts, if it has one of its own.
        # What counts as its disk. The confinement may have a copy of its image.
        self.filled = [self.scratch, self.work, self.incoming, self.confinement, *self.temporary.values()]
        self.view = WHOLE_NODE
        self.alias = ""  # A second name that the job's container has for `scratch`.
        self._catalog: Dict[str, Tuple[int, int]] = {}
        self._folders: Dict[str, Tuple[str, str]] = {}  # Each as it is resolved, and as `_own_folder` has it.
        self._pinned: Dict[str, str] = {}
        self._pins = contextlib.ExitStack()

    def path(self, name: str) -> str:
        return os.path.join(self.scratch, native(name))

    def expand(self, text: str) -> str:
        return native(text).replace(SCRATCH, self.scratch)

    def unpack(self, read: Callable[[int], bytes], blob: Blob) -> Job:
        remove_tree(self.home)
        for folder in (self.home, *self.filled):
            os.mkdir(folder, 0o700)
        for folder in self.temporary.values():
            os.chmod(folder, 0o1777)
        unknown: List[str] = []
        job = codec.unseal(Job, archive.extract(read, blob, self.scratch, max_files=blob.size), unknown)
        required = sorted({field for field in unknown if not field.rpartition(".")[2].startswith(HINT_PREFIX)})
        if required:
            raise NodeError("The node's agent is too old for this job: it does not know %s" % ", ".join(required))
        if unknown:
            logging.info("a job runs without the hints %s, which this agent does not know", ", ".join(unknown))
        for name in (".job.ad", ".machine.ad"):
            with open(self.path(name), "rb") as ad:
                text = ad.read().replace(SCRATCH.encode(), os.fsencode(self.scratch))
            write_atomically(self.path(name), [text], 0o644)
        return job

    def catalog(self) -> None:
        """Note the inputs. They are dated back, so that one shows as changed however soon the job rewrites it."""
        before = time.time() - 2
        for entry in os.scandir(self.scratch):
            os.utime(entry.path, (before, before))
            self._catalog[entry.name] = _fingerprint(os.stat(entry.path))

    def clear_for_restart(self) -> None:
        """Remove what a confinement and a starter have left. No process of the job may be left."""
        remove_tree(os.path.join(self.work, "starter"))
        remove_tree(self.confinement)
        os.mkdir(self.confinement, 0o700)

    def refresh_credentials(self, read: Callable[[int], bytes], blob: Blob) -> None:
        staging = os.path.join(self.home, "credentials")
        remove_tree(staging)
        os.mkdir(staging, 0o700)
        archive.extract(read, blob, staging, max_files=blob.size)
        for parent, _, names in os.walk(staging):
            for name in names:
                self.move_in(os.path.join(parent, name), self.scratch + os.path.join(parent, name)[len(staging) :])

    def move_in(self, source: str, target: str) -> None:
        """Move a file or a tree from `home` to where the running job has this path, and make the folders above it."""
        parent, name = os.path.split(target)
        self._make_folder(parent)
        with self.view.pinned(parent, to_write=True) as folder:
            os.rename(source, os.path.join(folder, name))

    def _make_folder(self, path: str) -> None:
        if path != self.scratch and not self.view.shows(path):
            parent, name = os.path.split(path)
            self._make_folder(parent)
            with self.view.pinned(parent, to_write=True) as folder, contextlib.suppress(FileExistsError):
                os.mkdir(os.path.join(folder, name))

    def read_end(self, path: str) -> str:
        with contextlib.suppress(OSError), self.view.pinned(path) as file:
            return read_end(file)
        return ""

    def size(self, name: str) -> int:
        with contextlib.suppress(OSError), self.view.pinned(self.path(name)) as file:
            return min(os.stat(file).st_size, LARGEST_SIZE) if name else 0
        return 0

    def tail(self, name: str, start: int, limit: int) -> Optional[Tail]:
        """The end of what has been written to a stream's file beyond `start`."""
        size = self.size(name)
        offset = max(start, size - limit)
        if offset >= size:
            return None
        try:
            # The job may have put a pipe in its place.
            with self.view.pinned(self.path(name)) as file, open(os.open(file, os.O_NONBLOCK), "rb") as source:
                data = os.pread(source.fileno(), size - offset, offset)
        except OSError:
            return None
        return Tail(offset + len(data) - start, base64.b64encode(data).decode())

    def open_stream(self, name: str, flags: int) -> int:
        """The job's programs may have put a link or a pipe in the file's place."""
        descriptor = os.open(self.path(name) if name else os.devnull, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        os.set_blocking(descriptor, True)
        return descriptor

    def name_core_file(self, name: str, crashed: bool) -> bool:
        """Give a core file the name under which HTCondor returns it, and say whether there is one.

        The kernel may have added a pid, which only the job knows. The job must have ended.
        """
        self._forget_paths()
        pattern, cores = r"core(\.[0-9]+)?\Z" if crashed else r"core\Z", []
        with contextlib.suppress(OSError, ValueError):
            for entry in os.scandir(self.scratch):
                if (re.match(pattern, entry.name) or entry.name == name) and entry.is_file(follow_symlinks=False):
                    cores += [(entry.stat().st_mtime_ns, entry.path)] if self._changed(entry.name) else []
            os.rename(max(cores)[1], self.path(name))
            return True
        return False

    def output(self, job: Job) -> Tuple[List[Member], Changes]:
        """What HTCondor will want to transfer, and what else it must find. No process of the job may be left."""
        self._forget_paths()
        links: List[str] = []
        try:
            wanted = self._wanted(job)
            removed = [text_of(os.fsencode(name)) for name in wanted if not self._exists(name)]
            members = list(itertools.islice(self._members(wanted, job, links), job.policy.max_files + 1))
        except (OSError, Refused) as error:
            raise blame(error)("Cannot read the job's output: %s" % error) from None
        if len(members) + len(links) > job.policy.max_files:
            reason = "The output has more than the site's limit of %d files" % job.policy.max_files
            raise JobError(reason, OUTPUT_TOO_LARGE)
        return members, Changes(removed, folder_links=sorted({text_of(os.fsencode(name)) for name in links}) or None)

    def _forget_paths(self) -> None:
        """A job that has gone on from a checkpoint may have changed its links since."""
        self._pins.close()
        self._folders, self._pinned = {}, {}

    def locate(self, path: str) -> str:
        """Where the node has what the job had under this path. The job must have ended."""
        parent, name = os.path.split(path)
        if parent not in self._folders:
            folder = self.view.resolve(parent)
            self._folders[parent] = folder, self._own_folder(folder)
        folder, own = self._folders[parent]
        if own and name not in ("", ".", "..") and not os.path.islink(own + name):
            return own + name
        resolved = self.view.resolve(name, folder)
        source = self.view.source(resolved)
        if not is_within(source, self.home) and resolved not in self._pinned:  # Other jobs may be able to change it.
            self._pinned[resolved] = self._pins.enter_context(self.view.pinned(resolved))
        return self._pinned.get(resolved, source)

    def _own_folder(self, resolved: str) -> str:
        """Its source and a slash, if it is in `home` and the view adds nothing to it. Its files need no resolving."""
        if not any(os.path.dirname(path) == resolved for path in (*self.view.mounts, *self.view.links)):
            with contextlib.suppress(FileNotFoundError):
                source = self.view.source(resolved)
                return source + "/" if is_within(source, self.home) else ""
        return ""

    def _status(self, name: str) -> Optional[os.stat_result]:
        try:
            return os.stat(self.locate(os.path.join(self.scratch, name)))
        except OSError:
            return None

    def _exists(self, name: str) -> bool:
        return self._status(name) is not None

    def _wanted(self, job: Job) -> List[str]:
        streams = {native(name) for name in (job.stdout, job.stderr) if name}
        private = {*RESERVED, *map(native, job.credentials)}
        names = {os.path.normpath(native(name)) for name in job.outputs or ()}
        if job.outputs is None:
            names = {name for name in {*os.listdir(self.scratch), *self._catalog} if self._changed(name)}
        elif "." in names:
            names |= {*os.listdir(self.scratch), *self._catalog}
        if any(name.split("/")[0] == RESULT for name in names):
            raise JobError("An output is named %s, which a split slot needs for itself" % RESULT)
        return sorted({name for name in names - {"."} if name.split("/")[0] not in private} | streams)

    def _changed(self, name: str) -> bool:
        """HTCondor's rule where no outputs are named: new and changed files, but no folders."""
        status = self._status(name)
        if status is None:
            return name in self._catalog
        return stat.S_ISREG(status.st_mode) and self._catalog.get(name) != _fingerprint(status)

    def _members(self, wanted: List[str], job: Job, links: List[str]) -> Iterator[Member]:
        """HTCondor follows a link to a folder only where a listed name goes on after it."""
        seen: Set[str] = set()
        entered = {os.path.normpath(native(name)) for name in job.outputs or () if name.endswith(("/", "/."))}
        for name in filter(self._exists, wanted):
            archive.check_name(name)
            parts = name.split("/")
            members = [Member("/".join(parts[:depth]), 0o755, 0, None) for depth in range(1, len(parts))]
            if name not in entered and self._is_folder_link(name):
                links.append(name)
                found: Iterable[Member] = ()
            else:
                found = archive.walk(self.scratch, name, self.locate, links)
            for member in itertools.chain(members, found):
                if member.name not in seen:
                    seen.add(member.name)
                    is_closed = isinstance(member.source, str) and not os.access(member.source, os.R_OK)
                    yield Member(member.name, 0, 0, b"") if is_closed else member
        links[:] = [name for name in links if name not in seen]

    def _is_folder_link(self, name: str) -> bool:
        path = os.path.join(self.scratch, name)
        parent, entry = os.path.split(path)
        return os.path.islink(os.path.join(self.locate(parent), entry)) and os.path.isdir(self.locate(path))


def _fingerprint(status: os.stat_result) -> Tuple[int, int]:
    return status.st_mtime_ns, status.st_size
