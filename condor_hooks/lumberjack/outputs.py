"""Puts a result's files where its job's own ad sends them. This runs as the job's owner."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator, Mapping

from condor_hooks.condor import jobad
from condor_hooks.condor.jobad import Ad
from condor_hooks.lumberjack.urls import Plugins, is_url
from condor_hooks.protocol import batch


def deliver(job: Ad, folder: str, plugins: Plugins) -> None:
    """`folder` has what the supercomputer has returned for it. Raises Error or OSError. It can be repeated."""
    uploads = []
    for source, destination in destinations(job, folder):
        if is_url(destination):
            uploads += [(destination, source)] * os.path.isfile(source)
        elif os.path.isdir(source):
            os.makedirs(destination, os.stat(source).st_mode & 0o777, exist_ok=True)
        else:
            _copy(source, destination)
    plugins.transfer(job, uploads, upload=True)


def destinations(job: Ad, folder: str) -> Iterator[tuple[str, str]]:
    """Each returned file or folder that the job's ad asks for, with its path or URL."""
    remaps, base = jobad.remaps(job), job.text("OutputDestination") or ""

    def place(name: str) -> str:
        target = _remapped(name, remaps)
        if base and not is_url(target):
            return f"{base.rstrip('/')}/{os.path.basename(target) if os.path.isabs(target) else target}"
        return target if is_url(target) else os.path.join(job.text("Iwd") or "/", target)

    outputs = os.path.join(folder, batch.OUTPUTS)
    for parent, folders, files in os.walk(outputs):
        for path in (os.path.join(parent, name) for name in sorted([*folders, *files])):
            if _is_asked_for(job, name := os.path.relpath(path, outputs), os.path.isdir(path)):
                yield path, place(name)
    for attribute, file in (("Out", batch.STDOUT), ("Err", batch.STDERR)):
        name, path = job.text(attribute) or os.devnull, os.path.join(folder, file)
        if name != os.devnull and job.flag(f"Transfer{attribute}", True) and os.path.isfile(path):
            yield path, place(name)


def _is_asked_for(job: Ad, name: str, is_folder: bool) -> bool:
    """Without a list, HTCondor returns the new files at the top of the sandbox."""
    listed = job.files("TransferOutput")
    if listed is None:
        return not is_folder and "/" not in name
    is_nested = job.flag("PreserveRelativePaths", False)
    core = [f"core.{job.number('ClusterId')}.{job.number('ProcId')}"] * bool(job.number("CoreSize"))
    for entry in (*listed, *(job.files("FailureFiles") or ()), *core):
        path = os.path.normpath(entry)
        if path == "." or (entry.endswith("/") and not is_nested):  # Its content can have any names.
            return True
        path = path if is_nested else os.path.basename(path)
        if f"{name}/".startswith(f"{path}/") or (is_folder and path.startswith(f"{name}/")):
            return True
    return False


def _remapped(name: str, remaps: Mapping[str, str]) -> str:
    """A folder's rule holds for what is in it."""
    if name in remaps:
        return remaps[name] + (os.path.basename(name) if remaps[name].endswith("/") else "")
    parent, last = os.path.split(name)
    return os.path.join(_remapped(parent, remaps), last) if parent and last else name


def _copy(source: str, destination: str) -> None:
    """In place, as a shadow does, since the destination may be a link or /dev/null."""
    os.makedirs(os.path.dirname(destination), 0o755, exist_ok=True)
    mode = os.stat(source).st_mode & 0o777
    os.chmod(source, 0o600)
    with open(source, "rb") as original, open(destination, "wb", opener=_without_waiting) as copy:
        shutil.copyfileobj(original, copy)
        copy.flush()
        if stat.S_ISREG(os.fstat(copy.fileno()).st_mode):
            os.fsync(copy.fileno())
            with contextlib.suppress(PermissionError):  # It is another user's file.
                os.fchmod(copy.fileno(), mode)


def _without_waiting(path: str, flags: int) -> int:
    """A pipe that nobody reads would stop every owner's results."""
    return os.open(path, flags | os.O_NONBLOCK, 0o644)
