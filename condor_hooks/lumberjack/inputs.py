"""Gathers one owner's jobs and their inputs into a part of a batch. This runs as that owner."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator

from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged, Error, Refused
from condor_hooks.common.text import quoted, text_of
from condor_hooks.condor.jobad import Ad
from condor_hooks.lumberjack import endings
from condor_hooks.lumberjack.records import Ending
from condor_hooks.lumberjack.schedd import job_id
from condor_hooks.lumberjack.urls import Plugins, is_url
from condor_hooks.protocol import archive, batch
from condor_hooks.protocol.archive import Archive, Member
from condor_hooks.protocol.batch import ExportedJob

_METHODS = re.compile(r"(?i)\b(TARGET\.)?HasFileTransferPluginMethods\b")


class Packer:
    def __init__(self, plugins: Plugins, folder: str) -> None:
        """URLs are fetched into `folder`."""
        self._plugins, self._folder = plugins, folder
        self._members: dict[object, Member] = {}  # by the path of each file, which is packed once
        self._fetched: dict[str, str] = {}  # by URL
        self.holds: list[Ending] = []  # of the jobs whose input cannot be read
        self._packed: list[tuple[bytes, Collection[str]]] = []  # each job's ad and members
        self.is_whole = False

    def pack(self, jobs: Iterable[Ad]) -> Archive:
        """The ads stay in memory, where their owner cannot change them."""
        lines = []
        for job in jobs:
            try:
                exported = self._exported(job)
            except (Error, OSError, Refused) as error:
                self.holds.append(endings.after_failed_transfer(job, error, is_input=True))
            else:
                lines.append(codec.dumps(exported) + b"\n")
                self._packed.append((job.data, exported.files.values()))
        listed = b"".join(lines)
        return Archive(b"", [Member(batch.JOBS, 0o600, len(listed), listed), *self._members.values()])

    def chunks(self, part: Archive) -> Iterator[bytes]:
        """They end early if a file has shrunk or gone since. If it cannot be told which, all jobs are held."""
        try:
            yield from part.chunks()
            self.is_whole = True
        except (Damaged, OSError) as error:
            broken = {member.name for member in self._members.values() if not _has_its_size(member)}
            jobs = [Ad(ad) for ad, members in self._packed if not broken or broken.intersection(members)]
            self.holds += [endings.after_failed_transfer(job, error, is_input=True) for job in jobs]

    def _exported(self, job: Ad) -> ExportedJob:
        found = [entry for folder, source in self._sources(job) for entry in _entries(folder, source)]
        folders = {
            "/".join(parts[:length])
            for parts, is_file in ((name.split("/"), member.source is not None) for name, member in found)
            for length in range(1, len(parts) + 1 - is_file)
        }
        files = {name: self._stored(member) for name, member in found if member.source is not None}
        if both := folders & {*files}:
            raise Error(f"{os.path.basename(min(both))} would be both a file and a folder")
        attributes = dict(re.findall(r"(?m)^(\w+) = ([^\n]*)$", text_of(job.data)))
        # No URL reaches the node, whose plugins therefore do not matter.
        if _METHODS.search(attributes.get("Requirements", "")):
            schemes = quoted(",".join(self._plugins.by_scheme))
            attributes["Requirements"] = _METHODS.sub(schemes, attributes["Requirements"])
        return ExportedJob(job_id(job), attributes, sorted(folders), files)

    def _sources(self, job: Ad) -> Iterator[tuple[str, str]]:
        """Each input's folder below the job's own, and its path here. With a slash, that stands for its content."""
        single = {
            batch.EXECUTABLE: job.flag("TransferExecutable", True) and job.text("Cmd"),
            batch.STDIN: job.flag("TransferIn", True) and job.text("In"),
            batch.PROXY: job.text("x509userproxy"),
        }
        named = [(folder, name) for folder, name in single.items() if name and name != os.devnull]
        named += [(batch.INPUTS, name) for name in job.files("TransferInput") or ()]
        self._fetch(job, [name for _, name in named if is_url(name)])
        is_nested = job.flag("PreserveRelativePaths", False)
        for folder, name in named:
            path = self._fetched.get(name) or os.path.join(job.text("Iwd") or "/", name)
            if folder != batch.INPUTS and os.path.isdir(path):
                raise Error(f"{name} is a folder")
            if folder == batch.INPUTS and is_nested and not (is_url(name) or os.path.isabs(name)):
                folder = os.path.normpath(os.path.join(folder, os.path.dirname(name)))
                if folder.partition("/")[0] != batch.INPUTS:
                    raise Error(f"{name} would lie outside the sandbox")
            yield folder, path

    def _fetch(self, job: Ad, urls: Iterable[str]) -> None:
        new = {}
        for url in {*urls} - {*self._fetched}:
            os.mkdir(folder := os.path.join(self._folder, os.urandom(8).hex()))
            archive.check_name(name := os.path.basename(url.partition("?")[0].rstrip("/")))
            new[url] = os.path.join(folder, name)
        self._plugins.transfer(job, [*new.items()], upload=False)
        self._fetched.update(new)

    def _stored(self, member: Member) -> str:
        assert isinstance(member.source, str)
        key = os.path.abspath(member.source)
        if key not in self._members:
            os.close(os.open(member.source, os.O_RDONLY | os.O_NONBLOCK))
            self._members[key] = member._replace(name=str(len(self._members)), mode=member.mode | 0o400)
        return self._members[key].name


def _has_its_size(member: Member) -> bool:
    assert isinstance(member.source, str)
    with contextlib.suppress(OSError), open(os.open(member.source, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return not member.size or bool(os.pread(file.fileno(), 1, member.size - 1))
    return False


def _entries(folder: str, source: str) -> Iterator[tuple[str, Member]]:
    """Each file and folder of an input, with its name below the job's own folder."""
    parent, top = os.path.split(source.rstrip("/") or "/")
    if top in ("", ".", ".."):
        parent, top = os.path.split(os.path.realpath(source))
    is_content = source.endswith("/") or os.path.basename(source) == "."
    for member in archive.walk(parent, top):
        name = os.path.join(folder, member.name.partition("/")[2] if is_content else member.name).rstrip("/")
        archive.check_name(name)
        yield name, member
