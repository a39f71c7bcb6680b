"""Arranges the sandbox so that the starter returns the right files: the outputs, a failed job's, or a checkpoint.

The starter has one list of outputs, which is fixed before the job begins, and it holds a job that lacks one of them.
So prepare.sh lists all that may have to return. The starter passes over a socket, and one takes the place of each
entry that is not wanted this time. What cannot be listed under its own name is linked into the folder STAND_IN.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Collection, Sequence

from condor_hooks.common.files import remove_tree
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import STAND_IN
from condor_hooks.hook.credentials import token_files
from condor_hooks.hook.sandbox import STREAMS, Sandbox
from condor_hooks.protocol.messages import RESERVED

CHANGES = "changes.ad"  # What prepare.sh has changed in the starter's job ad. It lies in the hook's folder.
_WHOLE, _STARTER_LOG = "./", ".starter.log"


class Outputs:
    def __init__(self, changes_file: str, sandbox: Sandbox, job: Ad, attempt: str) -> None:
        self._sandbox, self._job = sandbox, job
        self.checkpoint = sandbox.file(f"{STAND_IN}.{attempt}")  # The newest, once there is one.
        changes = b""
        with contextlib.suppress(FileNotFoundError), open(changes_file, "rb") as source:
            changes = source.read()
        self._own = _inside(job.files("TransferOutput"))
        starters = Ad(job.data.rstrip() + b"\n" + changes)
        self._listed = _inside(starters.files("TransferOutput")) or []
        self._earlier = starters.files("TransferIntermediate") or []  # The inputs that came from a checkpoint.
        has_dot = any(os.path.normpath(entry) == "." for entry in self._own or ())
        self._has_stand_in = has_dot or f"{STAND_IN}/" in {*self._listed} - {*(self._own or ())}
        self._is_whole = has_dot or self._own is None

    @property
    def has_checkpoint(self) -> bool:
        return os.path.isdir(self.checkpoint)

    @property
    def _credentials(self) -> set[str]:
        """The transfer queue may need them until the end."""
        return {*self._sandbox.credential_names(self._job), *token_files(self._job)}

    def drop_inputs(self) -> None:
        """Keep only what the starter itself may need, and the streams."""
        self._keep_only({*STREAMS, os.path.basename(self.checkpoint)})

    def make_way_for_results(self) -> None:
        """Without a list, HTCondor returns what has changed in this run or came from a checkpoint, but no folder."""
        if self._own is None and self._has_stand_in:
            self._keep_only({*STREAMS, os.path.basename(self.checkpoint), *filter(self._is_file, self._earlier)})

    def offer_results(self, core_name: str | None) -> None:
        self._offer([_WHOLE] * self._is_whole, self._own or [], [core_name] if core_name else [], streams=())

    def offer_after_failure(self, files: Sequence[str], with_streams: bool) -> None:
        for name in () if with_streams else STREAMS:
            remove_tree(self._sandbox.file(name))
        self._offer([_WHOLE] * self._is_whole, [], _inside([*files]) or [])

    def withhold_streams(self) -> None:
        """At condor_rm -transfer the starter would replace the user's files with these, which are empty."""
        for name in STREAMS:
            remove_tree(self._sandbox.file(name))
            os.mknod(self._sandbox.file(name), stat.S_IFSOCK | 0o600)

    def offer_at_eviction(self, with_outputs: bool) -> None:
        """The last checkpoint, under any outputs that the job has returned when it was stopped."""
        files = _inside(self._job.files("TransferCheckpoint")) if self._job.flag("WantFTOnCheckpoint", False) else None
        if not with_outputs:
            self._keep_only({os.path.basename(self.checkpoint), *self._renew_earlier(files is None)})
        if self.has_checkpoint:
            _link(self.checkpoint, self._sandbox.path)
        own = self._own or []
        linked = [_WHOLE] * (self._is_whole and (with_outputs or files is None)) + (files or [])
        optional = own if files is None else [] if self._has_stand_in else files
        self._offer(linked, own if with_outputs else [], optional)

    def _renew_earlier(self, has_only_changes: bool) -> list[str]:
        """Have the starter send what is left of earlier checkpoints again. The next run is told only what it sends."""
        if self._own is not None or not has_only_changes or not self.has_checkpoint:
            return []
        names = [*filter(self._is_file, {*self._earlier} - {*os.listdir(self.checkpoint), *RESERVED})]
        for name in names:
            os.utime(self._sandbox.file(name), (2, 2))
        return names

    def problem(self) -> str:
        """Why the starter will hold the job for a listed output, once the results are on offer."""
        missing = (entry for entry in self._own or () if not os.path.exists(self._sandbox.file(entry)))
        return next((f"The output {entry} is missing" for entry in missing), "")

    def _offer(
        self, linked: Sequence[str], required: Sequence[str], optional: Sequence[str], streams: Sequence[str] = STREAMS
    ) -> None:
        """The starter finds `linked` in the stand-in, insists on `required`, and takes the others if it can."""
        remove_tree(self.checkpoint)
        if self._has_stand_in:
            self._fill_stand_in(linked)
        wanted = [*map(os.path.normpath, (*required, *optional)), *[STAND_IN] * self._has_stand_in]
        others = [entry for entry in self._listed if entry not in required]
        for name in map(os.path.normpath, others):
            if name.split("/")[0] not in (".", *RESERVED) and not any(_overlap(name, other) for other in wanted):
                remove_tree(self._sandbox.file(name))
        for entry in sorted([*others, *streams], key=os.path.normpath, reverse=True):  # A folder after its content.
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                os.makedirs(os.path.dirname(self._sandbox.file(entry)), exist_ok=True)
                os.mknod(self._sandbox.file(entry), stat.S_IFSOCK | 0o600)

    def _fill_stand_in(self, entries: Sequence[str]) -> None:
        """Each entry gets the name that HTCondor would give it at the other end."""
        sandbox, preserve = self._sandbox, self._job.flag("PreserveRelativePaths", False)
        names = {name for name in os.listdir(sandbox.path) if not sandbox.is_own(name)} - {*RESERVED, *STREAMS}
        if self._own is None:
            names -= self._credentials
        links = sandbox.new_folder()
        for entry in entries:
            name = os.path.normpath(entry)
            if name == ".":
                for inner in names:
                    _link(sandbox.file(inner), os.path.join(links, inner))
            elif os.path.exists(sandbox.file(name)):
                target = name if preserve else "" if entry.endswith("/") else os.path.basename(name)
                _link(sandbox.file(name), os.path.join(links, target))
        remove_tree(sandbox.file(STAND_IN))  # If the job has a file of this name, that is among the links now.
        os.rename(links, sandbox.file(STAND_IN))

    def _keep_only(self, names: Collection[str]) -> None:
        kept = {*names, *RESERVED, _STARTER_LOG, *self._credentials}
        for name in {*os.listdir(self._sandbox.path)} - kept:
            remove_tree(self._sandbox.file(name))

    def _is_file(self, name: str) -> bool:
        return "/" not in name and os.path.isfile(self._sandbox.file(name))


def returns_output_when_evicted(job: Ad) -> bool:
    """By the job's own word. slots/slot.conf gives that of a job with checkpoints another name."""
    return (job.text("CondorHooksWhenToTransferOutput") or job.text("WhenToTransferOutput")) == "ON_EXIT_OR_EVICT"


def _inside(entries: list[str] | None) -> list[str] | None:
    """A job with any other entry is held, but may be evicted first."""
    return entries and [entry for entry in entries if not os.path.isabs(entry) and ".." not in entry.split("/")]


def _overlap(name: str, other: str) -> bool:
    return f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/")


def _link(source: str, target: str) -> None:
    """Show a file or a tree under a second name, where nothing has that name yet."""
    with contextlib.suppress(FileExistsError, NotADirectoryError):
        if os.path.islink(source) or not os.path.isdir(source):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.link(source, target, follow_symlinks=False)
        elif not os.path.islink(target):
            if not os.path.isdir(target):
                os.makedirs(target)
                shutil.copymode(source, target)
            for name in os.listdir(source):
                _link(os.path.join(source, name), os.path.join(target, name))
