"""The starter's sandbox on the bridge: what leaves it, and what is let back in."""

from __future__ import annotations

import contextlib
import os
import shutil
import struct
from collections.abc import Callable, Iterator

from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.condor.jobad import Ad
from condor_hooks.protocol import archive
from condor_hooks.protocol.archive import Archive, Member
from condor_hooks.protocol.messages import RESERVED, RESULT, SCRATCH, Blob, Changes, Job, TransferRequest

STAND_IN = ".condor_hooks"  # This folder stands for "./" among the outputs.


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

    def input_archive(self, job: Job, job_ad: Ad, machine_ad: Ad) -> Archive:
        ads = {".job.ad": job_ad.replaced("Iwd", SCRATCH), ".machine.ad": machine_ad.data}
        members = [Member(name, 0o644, len(data), data) for name, data in ads.items()]
        members += self._credentials(job)
        for name in sorted({*os.listdir(self.path)} - {*RESERVED, *job.credentials}):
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

    def link_outputs(self, job: Job) -> None:
        """Fill the folder that prepare.sh has put in the place of "./" among the outputs."""
        if any(os.path.normpath(name) == "." for name in job.outputs or ()):
            names, links = {*os.listdir(self.path)} - {*RESERVED, job.stdout, job.stderr}, self._new_folder()
            for name in names:
                if os.path.isdir(self.file(name)):
                    shutil.copytree(self.file(name), os.path.join(links, name), copy_function=os.link)
                else:
                    os.link(self.file(name), os.path.join(links, name))
            remove_tree(self.file(STAND_IN))  # If the job has a file of this name, that is among the links now.
            os.rename(links, self.file(STAND_IN))

    def _new_folder(self) -> str:
        """With a name that no job's file has."""
        folder = self.file(f"{STAND_IN}.{os.urandom(8).hex()}")
        os.mkdir(folder, 0o700)
        return folder

    def accept_output(self, job: Job, read: Callable[[int], bytes], blob: Blob) -> dict[str, TransferRequest]:
        """Unpack the output aside, and move it in only once all of it has passed. Returns what is to be staged."""
        if blob.size > job.max_output:
            raise Refused(
                f"at {blob.size >> 20} MiB it exceeds the {job.max_output >> 20} MiB that request_disk allows"
            )
        staging = self._new_folder()
        try:
            removed, stages = codec.unseal(Changes, archive.extract(read, blob, staging, job.policy.max_files))
            for name in removed:
                archive.check_name(name)
            returned = os.listdir(staging)
            for name in [*returned, *removed]:
                if name.split("/")[0] in (*RESERVED, *job.credentials):
                    raise Refused(f"{name!a} is not the job's to change")
            for name in removed:
                remove_tree(self.file(name))
            for name in returned:
                remove_tree(self.file(name))
                os.rename(os.path.join(staging, name), self.file(name))
            return stages or {}
        finally:
            remove_tree(staging)
