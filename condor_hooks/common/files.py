"""Writing a file whole, reading the end of one, and removing a tree."""

import contextlib
import os
import shutil
from typing import Iterable

from condor_hooks.common.text import text_of

PARTIAL = ".partial"


def write_atomically(path: str, chunks: Iterable[bytes], mode: int = 0o600) -> None:
    """Write a file under a temporary name and rename it, so that its name never shows a part of it."""
    partial = path + PARTIAL
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as target:
            target.writelines(chunks)
        os.rename(partial, path)
    except BaseException:
        remove_tree(partial)
        raise


def read_end(path: str, limit: int = 1 << 20) -> str:
    """The end of a file, or nothing if it cannot be read. A job may have removed it, or put a pipe in its place."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as source:
        source.seek(max(0, os.fstat(source.fileno()).st_size - limit))
        return text_of(source.read(limit))
    return ""


def remove_tree(path: str) -> None:
    """Remove a file or a tree as far as possible, even where a job has taken permissions away."""
    if os.path.islink(path) or not os.path.isdir(path):
        with contextlib.suppress(OSError):
            os.unlink(path)
        return
    with contextlib.suppress(OSError, RecursionError):
        os.chmod(path, 0o700)
        for parent, folders, _ in os.walk(path):
            for folder in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
