"""A daemon's log, beside those of HTCondor's own daemons."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import os
from collections.abc import Mapping
from typing import NamedTuple

from condor_hooks.common.errors import os_errors_as
from condor_hooks.condor.knobs import count, size


class Log(NamedTuple):
    path: str
    size: int = 10 << 20  # 0 for a log that is never rotated
    old_files: int = 1


def log_of(knobs: Mapping[str, str], subsystem: str, usual_name: str) -> Log:
    """From the knobs that HTCondor's own daemons obey. A limit that is a time leaves the usual size."""
    found = Log(knobs.get(f"{subsystem}_LOG") or os.path.join(knobs["LOG"], usual_name))
    with contextlib.suppress(ValueError):
        given = knobs.get(f"MAX_{subsystem}_LOG") or knobs.get("MAX_DEFAULT_LOG", "")
        found = found._replace(size=size("B").parse(given))
    with contextlib.suppress(ValueError):
        found = found._replace(old_files=count(1, 1000).parse(knobs.get(f"MAX_NUM_{subsystem}_LOG", "")))
    return found


def start_log(knobs: Mapping[str, str], subsystem: str, usual_name: str) -> Log:
    found = log_of(knobs, subsystem, usual_name)
    with os_errors_as(f"{subsystem}_LOG = {found.path!r}: expected a file that can be written"):
        handler = logging.handlers.RotatingFileHandler(
            found.path, maxBytes=found.size, backupCount=found.old_files, encoding="utf-8", errors="backslashreplace"
        )
    handler.rotator = _rotate
    logging.basicConfig(
        level=logging.INFO,
        handlers=[handler],
        force=True,
        format="%(asctime)s.%(msecs)03d %(message)s",
        datefmt="%m/%d/%y %H:%M:%S",
    )
    return found


def _rotate(path: str, old: str) -> None:
    """A log that jobs may not read stays so."""
    with contextlib.suppress(FileNotFoundError):
        os.rename(path, old)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, os.stat(old).st_mode & 0o777))
