"""The keys and certificates that ssh would show at a login, and when the certificates are valid."""

from __future__ import annotations

import calendar
import contextlib
import functools
import os
import re
import subprocess
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from condor_hooks.common.files import read_end

_SUFFIX = "-cert.pub"
_TIMEOUT = 10


class Certificate(NamedTuple):
    path: str
    valid_from: float  # 0 if it has always been
    expires: float | None


def credential_files(hosts: Sequence[str], options: Sequence[str]) -> list[str]:
    """They need not exist. ssh is asked, since a configuration file may name them, also for a jump host."""
    files = []
    for host in hosts:
        found = _resolve(host.partition(":")[0], options)
        inherited = re.search(r"\0-F\0?([^\0]+)", "\0".join(["", *options]))  # all that ssh passes on to a jump
        for jump in (jump for name, jumps in found if name == "proxyjump" for jump in jumps.split(",")):
            found = found + _resolve(re.sub(r":\d+$", "", jump), ["-F", inherited[1]] if inherited else [])
        for name, value in found:
            path = os.path.expanduser(value.replace("%d", "~", 1))
            if name == "certificatefile":
                files.append(path)
            elif name == "identityfile":  # Either of the two files may be named.
                files += [path.removesuffix(_SUFFIX), path.removesuffix(_SUFFIX) + _SUFFIX]
    return [*dict.fromkeys(files)]


def among(files: Iterable[str]) -> list[Certificate]:
    """The certificates among these files, as they are now."""
    found = []
    for path in files:
        if line := re.search(r"(?m)^\S+-cert-v01@openssh\.com \S+", read_end(path)):
            with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
                found.append(Certificate(path, *_validity(line[0])))
    return found


def changed_since(files: Iterable[str], when: float) -> bool:
    for path in files:
        with contextlib.suppress(OSError):
            if when < os.stat(path).st_ctime <= time.time():
                return True
    return False


def _resolve(host: str, options: Sequence[str]) -> list[tuple[str, str]]:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        argv, environment = ["ssh", "-G", *options, "--", host], {**os.environ, "SHELL": "/bin/sh"}
        done = subprocess.run(argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
        return re.findall(r"(?m)^(\w+) (.+)", os.fsdecode(done.stdout))
    return []


@functools.lru_cache(maxsize=64)
def _validity(certificate: str) -> tuple[float, float | None]:
    argv, environment = ["ssh-keygen", "-L", "-f", "-"], {**os.environ, "TZ": "UTC"}
    done = subprocess.run(argv, env=environment, input=certificate.encode(), capture_output=True, timeout=_TIMEOUT)
    valid = re.search(rb"(?m)^\s+Valid: (?:(?:from|after) (\S+))? ?(?:(?:to|before) (\S+))?", done.stdout)
    if valid is None:
        raise ValueError(certificate)
    start, end = valid.groups()
    return _moment(start) if start else 0.0, _moment(end) if end else None


def _moment(text: bytes) -> float:
    return calendar.timegm(time.strptime(text.decode(), "%Y-%m-%dT%H:%M:%S"))
