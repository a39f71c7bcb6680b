"""Removes what a plugin leaves when it is killed: its connection, its copy of the job's key, and its partial files.

The codec reads these annotations at run time, so they are real types.
"""

import contextlib
import hashlib
import posixpath
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from condor_hooks.common import codec
from condor_hooks.common.disk import SECOND, Problem, Status, is_temporary
from condor_hooks.common.errors import Refused
from condor_hooks.common.text import bytes_of
from condor_hooks.data.storage.base import Storage, endpoint_for
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.login import Access, Login, through

_UPLOAD = "upload"
_PATIENCE = 20
_STALE = 86400
_MAX_LISTED = 2000  # Each job lists its folders, which must stay cheap when thousands of jobs share one.


class _Upload(NamedTuple):
    scheme: str
    hosts: list[str]
    options: list[str]
    partials: list[str]


@contextlib.contextmanager
def watched_folder() -> Iterator[Path]:
    """A folder for the plugin's own files. Unless the block ends by itself, a second process cleans up."""
    folder = Path(tempfile.mkdtemp(prefix="condor-hooks.", dir="/tmp"))  # A socket's path must be short.
    script = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as module; module.clean_up(sys.argv[1])"
    # It waits as a shell, so that it costs a job which ends well no second start of Python.
    argv = ["sh", "-c", 'read _ || exec "$@"', "sh", sys.executable, "-IS", "-c", script, str(folder)]
    # It keeps the plugin's output open. The starter reads that to its end, before it exits and all its processes die.
    watcher = subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd="/", start_new_session=True)
    word = b""
    try:
        yield folder
        shutil.rmtree(folder)
        word = b"\n"
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            watcher.communicate(word, _PATIENCE)


def note_upload(folder: Path, scheme: str, access: Access, partials: Sequence[str]) -> None:
    with contextlib.suppress(OSError):  # A full /tmp is no reason to lose the output.
        codec.write(folder / _UPLOAD, _Upload(scheme, [*access.hosts], [*access.options], [*partials]))


def clean_up(name: str) -> None:
    folder = Path(name)
    try:
        for control in (path for path in folder.glob("*/*") if path.is_socket()):
            subprocess.run([*through(control), "-O", "exit", "storage"], timeout=_PATIENCE)
        upload = codec.read(_Upload, folder / _UPLOAD)
        login = Login(Access("storage", upload.hosts, upload.options, _PATIENCE), folder)
        with contextlib.closing(endpoint_for(upload.scheme, "cleanup", login, 1)) as endpoint:
            storage = endpoint.open(0)
            storage.remove(upload.partials)
            time.sleep(1)  # What was still on its way may have made a file anew.
            storage.remove(upload.partials)
    except (OSError, Refused, LinkDown):
        pass  # The server's own program or a later upload removes them.
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def job_tag(job: str) -> str:
    """The part of a temporary name that all runs of a job have in common."""
    return job and hashlib.sha256(bytes_of(job)).hexdigest()[:8]


def remove_abandoned(storage: Storage, partials: Sequence[str], tag: str) -> None:
    """Beside this upload's partial files, remove those of its job's earlier runs, and any that are a day old."""
    folders = sorted({posixpath.dirname(path) for path in partials})
    paths = {
        posixpath.join(folder, name)
        for folder, names in zip(folders, storage.each(storage.list, [(folder, _MAX_LISTED) for folder in folders]))
        if not isinstance(names, Problem)
        for name in filter(is_temporary, names)
    }
    others = sorted(paths - {*partials})
    if others:
        storage.remove(
            [
                path
                for path, found in zip(others, storage.each(storage.lstat, zip(others)))
                if not isinstance(found, Problem)
                and (
                    Status(*found).changed / SECOND < time.time() - _STALE or (tag and f"/.condor-hooks-{tag}" in path)
                )
            ]
        )
