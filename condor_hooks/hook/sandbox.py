"""The starter's sandbox on the bridge: what leaves it, and what is let back in."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import struct
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import STAND_IN
from condor_hooks.protocol import archive
from condor_hooks.protocol.archive import Archive, Member
from condor_hooks.protocol.messages import RESERVED, RESULT, SCRATCH, Blob, Changes, Job, TransferRequest

STREAMS = ("_condor_stdout", "_condor_stderr")


class Returned(NamedTuple):
    stages: dict[str, TransferRequest]  # What is to go to URLs.
    problem: str  # Why the starter will hold the job, if it will.


class Sandbox:
    def __init__(self, path: str) -> None:
        self.path = path

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    @property
    def chirp_config(self) -> str:
        """HTCondor 25 keeps it beside the sandbox, and 23 in it."""
        beside = self.file("../user/.chirp.config")
        return beside if os.path.exists(beside) else self.file(".chirp.config")

    @property
    def slot_ad(self) -> str:
        """The startd renews it whenever the slot changes."""
        return self.file("../htcondor/.update.ad" if os.path.isdir(self.file("../htcondor")) else ".update.ad")

    def open_to_starter(self, uid: int) -> None:
        """Let the starter read the result, or it reports every job as a success.

        It reads as HTCondor's user. Mode 0711 would do, but would open the sandbox to other jobs too.
        """
        owner, user, group, mask, others, nobody = 0x01, 0x02, 0x04, 0x10, 0x20, 0xFFFFFFFF
        entries = [(owner, 7, nobody), (user, 1, uid), (group, 0, nobody), (mask, 1, nobody), (others, 0, nobody)]
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
        try:
            os.setxattr(self.path, "system.posix_acl_access", acl)
        except OSError as error:
            raise Error(
                f"The bridge cannot set an ACL on {self.path}: {error.strerror}. "
                "Its administrator must put CONDOR_HOOKS_STATE_DIR on a filesystem with POSIX ACLs"
            ) from None

    def write_result(self, attributes: str) -> None:
        """Replace what the starter reads about the job, keeping the size and time that prepare.sh gave the file."""
        with open(os.open(self.file(RESULT), os.O_WRONLY | os.O_CREAT), "wb", buffering=0) as result:
            os.fchmod(result.fileno(), 0o644)
            result.write(attributes.encode().ljust(1023) + b"\n")  # Writing in place works on a full disk.
            result.truncate()
            os.utime(result.fileno(), (1, 1))

    def input_names(self, job: Job) -> set[str]:
        return {*os.listdir(self.path)} - {*RESERVED, *job.credentials}

    def common_archive(self, names: Iterable[str]) -> Archive:
        """It has no times and no owners, so the same files always give the same bytes."""
        members = [member for name in sorted(names) for member in archive.walk(self.path, name)]
        return Archive(codec.seal(Changes([])), members)

    def input_archive(self, job: Job, job_ad: Ad, machine_ad: Ad, without: Iterable[str] = ()) -> Archive:
        ads = {".job.ad": job_ad.replaced("Iwd", SCRATCH), ".machine.ad": machine_ad.data}
        members = [Member(name, 0o644, len(data), data) for name, data in ads.items()]
        members += self._credentials(job)
        for name in sorted(self.input_names(job) - {*without}):
            members += archive.walk(self.path, name)
        return Archive(codec.seal(job), members)

    def credentials_archive(self, job: Job) -> Archive:
        return Archive(codec.seal(Changes([])), self._credentials(job))

    def _credentials(self, job: Job) -> Iterator[Member]:
        """They are held in memory, since the starter may replace one in the middle of a transfer."""
        for folder in {os.path.dirname(name) for name in job.credentials} - {""}:
            yield Member(folder, 0o700, 0, None)
        for name in job.credentials:
            with contextlib.suppress(FileNotFoundError), open(self.file(name), "rb") as source:
                data = source.read()
                yield Member(name, 0o600, len(data), data)

    @staticmethod
    def credential_names(job: Ad) -> list[str]:
        return [os.path.basename(path) for name in ("x509userproxy", "ScitokensFile") if (path := job.text(name))]

    def new_folder(self) -> str:
        os.mkdir(folder := self._new_name(), 0o700)
        return folder

    def _new_name(self) -> str:
        """One that no job's file has."""
        return self.file(f"{STAND_IN}.{os.urandom(8).hex()}")

    @staticmethod
    def is_own(name: str) -> bool:
        """Whether it is one of those names."""
        return bool(re.fullmatch(rf"{re.escape(STAND_IN)}\.[0-9a-f]{{16}}", name))

    def accept_output(self, job: Job, read: Callable[[int], bytes], blob: Blob) -> Returned:
        """Move the output in only once all of it has passed."""
        with self._unpacked(job, read, blob) as (staging, changes):
            sent = {file.name for stage in (changes.stages or {}).values() for file in stage.parcels}
            problem = _transfer_problem(staging, sent)
            for name in changes.removed:
                remove_tree(self.file(name))
            for name in os.listdir(staging):
                remove_tree(self.file(name))
                os.rename(os.path.join(staging, name), self.file(name))
            return Returned(changes.stages or {}, problem)

    def accept_checkpoint(self, job: Job, read: Callable[[int], bytes], blob: Blob, folder: str) -> None:
        """Replace the one in this folder only once all of the new one has passed."""
        with self._unpacked(job, read, blob) as (staging, changes):
            if changes != Changes([]):
                raise Refused("a checkpoint has only files and folders")
            remove_tree(folder)
            os.rename(staging, folder)

    @contextlib.contextmanager
    def _unpacked(self, job: Job, read: Callable[[int], bytes], blob: Blob) -> Iterator[tuple[str, Changes]]:
        if blob.size > job.max_output:
            raise Refused(
                f"at {blob.size >> 20} MiB it exceeds the {job.max_output >> 20} MiB that request_disk allows"
            )
        staging = self.new_folder()
        try:
            changes = codec.unseal(Changes, archive.extract(read, blob, staging, job.policy.max_files))
            links = changes.folder_links or []
            for name in [*changes.removed, *links]:
                archive.check_name(name)
            for name in [*os.listdir(staging), *changes.removed, *links]:
                if name.split("/")[0] in (*RESERVED, *job.credentials):
                    raise Refused(f"{name!a} is not the job's to change")
            if len(links) > job.policy.max_files:
                raise Refused(f"it has more than {job.policy.max_files} links")
            empty = self._new_name()
            for name in links:
                _link_to_a_folder(staging, name, empty)
            if links:
                os.mkdir(empty, 0o700)
            yield staging, changes
        finally:
            remove_tree(staging)


def _link_to_a_folder(staging: str, name: str, target: str) -> None:
    """The starter is to refuse it as it would the job's own."""
    parent = os.path.join(os.path.realpath(staging), os.path.dirname(name)).rstrip("/")
    if os.path.realpath(parent) != parent or not os.path.isdir(parent) or os.path.lexists(os.path.join(staging, name)):
        raise Refused(f"there is no place for the link {name[:100]!a}")
    os.symlink(target, os.path.join(staging, name))


def _transfer_problem(folder: str, stand_ins: Container[str]) -> str:
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in (*folders, *files)):
            mode, name = os.lstat(path).st_mode, path[len(folder) + 1 :]
            if (stat.S_ISLNK(mode) or not mode & stat.S_IRUSR) and name not in stand_ins:
                return f"The output {name} cannot be read"
    return ""
