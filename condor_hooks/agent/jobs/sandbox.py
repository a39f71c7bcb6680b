"""One attempt's scratch directory on the node: filling it, and choosing what goes back."""

import base64
import contextlib
import itertools
import logging
import os
import stat
import time
from typing import Callable, Dict, Iterator, List, Optional, Set, Tuple

from condor_hooks.agent.errors import JobError, NodeError, blame
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.common.text import native, text_of
from condor_hooks.protocol import archive
from condor_hooks.protocol.archive import Member
from condor_hooks.protocol.capabilities import HINT_PREFIX
from condor_hooks.protocol.messages import RESERVED, SCRATCH, Blob, Job, Tail

_HUGE = 1 << 60  # A sparse file can be larger than a message can say.


class Sandbox:
    """`home` is the attempt's own folder, and the job sees only `scratch` in it."""

    def __init__(self, home: str) -> None:
        self.home = home
        self.scratch = os.path.join(home, "scratch")
        self._catalog: Dict[str, Tuple[int, int]] = {}

    def path(self, name: str) -> str:
        return os.path.join(self.scratch, native(name))

    def expand(self, text: str) -> str:
        return native(text).replace(SCRATCH, self.scratch)

    def unpack(self, read: Callable[[int], bytes], blob: Blob) -> Job:
        remove_tree(self.home)
        os.mkdir(self.home, 0o700)
        os.mkdir(self.scratch, 0o700)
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

    def refresh_credentials(self, read: Callable[[int], bytes], blob: Blob) -> None:
        staging = os.path.join(self.home, "credentials")
        remove_tree(staging)
        os.mkdir(staging, 0o700)
        archive.extract(read, blob, staging, max_files=blob.size)
        for parent, _, names in os.walk(staging):
            for name in (os.path.relpath(os.path.join(parent, name), staging) for name in names):
                os.replace(os.path.join(staging, name), os.path.join(self.scratch, name))

    def disk_kb(self) -> int:
        total = 0
        with contextlib.suppress(RecursionError):
            for parent, _, names in os.walk(self.scratch):
                for name in names:
                    with contextlib.suppress(OSError):
                        total += os.lstat(os.path.join(parent, name)).st_size
        return min(total + 1023, _HUGE) // 1024

    def size(self, name: str) -> int:
        try:
            return min(os.stat(self.path(name)).st_size, _HUGE) if name else 0
        except OSError:
            return 0

    def tail(self, name: str, start: int, limit: int) -> Optional[Tail]:
        """The end of what has been written to a stream's file beyond `start`."""
        size = self.size(name)
        offset = max(start, size - limit)
        if offset >= size:
            return None
        try:
            # The job may have put a pipe in its place.
            with open(os.open(self.path(name), os.O_RDONLY | os.O_NONBLOCK), "rb") as source:
                data = os.pread(source.fileno(), size - offset, offset)
        except OSError:
            return None
        return Tail(offset + len(data) - start, base64.b64encode(data).decode())

    def output(self, job: Job) -> Tuple[List[Member], List[str]]:
        """What HTCondor will want to transfer, and the names that it must find missing."""
        try:
            wanted = self._wanted(job)
            removed = [text_of(os.fsencode(name)) for name in wanted if not self._exists(name)]
            members = list(itertools.islice(self._members(wanted), job.policy.max_files + 1))
        except (OSError, Refused) as error:
            raise blame(error)("Cannot read the job's output: %s" % error) from None
        if len(members) > job.policy.max_files:
            raise JobError("The output has more than the site's limit of %d files" % job.policy.max_files)
        return members, removed

    def _exists(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.scratch, name))

    def _wanted(self, job: Job) -> List[str]:
        streams = {native(name) for name in (job.stdout, job.stderr) if name}
        private = {*RESERVED, *map(native, job.credentials)}
        names = {os.path.normpath(native(name)) for name in job.outputs or ()}
        if job.outputs is None:
            names = {name for name in {*os.listdir(self.scratch), *self._catalog} if self._changed(name)}
        elif "." in names:
            names |= {*os.listdir(self.scratch), *self._catalog}
        return sorted({name for name in names - {"."} if name.split("/")[0] not in private} | streams)

    def _changed(self, name: str) -> bool:
        """HTCondor's rule where no outputs are named: new and changed files, but no folders."""
        try:
            status = os.stat(os.path.join(self.scratch, name))
        except OSError:
            return name in self._catalog
        return stat.S_ISREG(status.st_mode) and self._catalog.get(name) != _fingerprint(status)

    def _members(self, wanted: List[str]) -> Iterator[Member]:
        seen: Set[str] = set()
        for name in filter(self._exists, wanted):
            archive.check_name(name)
            parts = name.split("/")
            parents = [Member("/".join(parts[:depth]), 0o755, 0, None) for depth in range(1, len(parts))]
            for member in itertools.chain(parents, archive.walk(self.scratch, name)):
                if member.name not in seen:
                    seen.add(member.name)
                    if isinstance(member.source, str) and not os.access(member.source, os.R_OK):
                        raise Refused("%a is not readable" % member.name)
                    yield member


def _fingerprint(status: os.stat_result) -> Tuple[int, int]:
    return status.st_mtime_ns, status.st_size
