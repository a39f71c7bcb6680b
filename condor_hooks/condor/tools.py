"""Runs HTCondor's command-line tools."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of


def run(
    argv: Sequence[str], variables: Mapping[str, str], stdin: str = "", timeout: int = 60
) -> subprocess.CompletedProcess[bytes]:
    """Run a tool with these further environment variables. Its exit status is left to the caller."""
    # What condor_master hands down in CONDOR_INHERIT is meant for the daemon alone.
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_INHERIT")}
    environment.update(variables)
    try:
        done = subprocess.run(argv, env=environment, input=bytes_of(stdin), capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise Error(f"{argv[0]} got no answer in {timeout} s") from None
    except OSError as error:
        raise Error(f"cannot run {argv[0]}: {error.strerror}. Is HTCondor installed and on the PATH?") from None
    # Every tool of HTCondor's fails on such a file, and none says what is wrong with it.
    if done.returncode and (source := re.search(rb"Configuration Error Line \d+ .*? source (.+)", done.stderr)):
        named = [source[1], *re.findall(rb'Config source Error "(.+?)"', done.stderr)]
        for problem in filter(None, (encoding_problem(os.fsdecode(path)) for path in named)):
            raise Error(f"HTCondor cannot read its configuration: {problem}")
    return done


def encoding_problem(path: str) -> str:
    """Damage that an editor has done to a configuration file, which HTCondor ignores or does not explain."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        content = file.read()
        if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return f"{path} starts with a byte-order mark: save it as UTF-8 without one"
        if re.search(rb"\r[^\r\n]", content):
            return f"{path} has lines that end in a carriage return alone: save it with Unix or Windows line ends"
    return ""


def tool(*argv: str, knobs: Mapping[str, str] | None = None, stdin: str = "") -> str:
    """The output of a tool that must succeed. It is decoded as Latin-1, because ads may hold any bytes."""
    done = run(argv, {f"_condor_{name}": value for name, value in (knobs or {}).items()}, stdin, timeout=30)
    if done.returncode:
        reason = (done.stderr or done.stdout).decode(errors="replace").partition("Extra Info")[0]
        raise Error(f"{argv[0]} failed: {' '.join(reason.split())[:300]}")
    return done.stdout.decode("latin-1")
