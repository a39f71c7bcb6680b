"""Histories as streams of records: files, and what a schedd sends.

Files are read here and not by condor_history, which cannot say how far it is, and joins a damaged record to the next.
"""

from __future__ import annotations

import gzip
import io
import os
import re
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from condor_hooks.common.errors import Error, os_errors_as
from condor_hooks.condor import config
from condor_hooks.reporting.record import Record

# A history file has a banner after each ad, and `condor_history -long` an empty line.
_END = re.compile(rb"\n(?:\*\*\* [^\n]*)?\n")
_ROTATED = re.compile(r"\.\d{8}T\d{6}(\.gz)?")
_BLOCK = 1 << 18
_LONGEST_RECORD = 1 << 24


def own_files() -> list[Path]:
    """This host's history, and what has been rotated out of it."""
    knobs = config.read()
    path = knobs.get("SCHEDD.HISTORY", knobs.get("HISTORY"))
    if not path:
        raise Error("HISTORY is not set on this host: set it, or name a history with --file or --schedd")
    return _with_rotated(Path(path))


def named_files(names: Sequence[str]) -> list[Path]:
    paths = [Path("/dev/stdin" if name == "-" else name) for name in names]
    return [file for path in paths for file in (_with_rotated(path / "history") if os.path.isdir(path) else [path])]


def _with_rotated(path: Path) -> list[Path]:
    """A history file and its rotated files. The newest is first, so that it is opened before it can be rotated."""
    try:
        endings = {entry.name[len(path.name) :] for entry in path.parent.iterdir() if entry.name.startswith(path.name)}
    except OSError as error:
        raise Error(f"cannot look for {path}: {error.strerror}; name a history with --file or --schedd") from None
    wanted = [*endings & {""}, *sorted(filter(_ROTATED.fullmatch, endings), reverse=True)]
    if not wanted:
        raise Error(f"there is no {path}: no job has ended here yet, or the history needs --file or --schedd")
    return [path.with_name(path.name + ending) for ending in wanted]


class HistoryReader:
    def __init__(self, progress: Callable[[int, float | None], None]) -> None:
        """`progress` is called with the number of records so far, and with the fraction read if that is known."""
        self.records = 0
        self.warnings: list[str] = []
        self._progress = progress

    def files(self, paths: Sequence[Path]) -> Iterator[Record]:
        try:
            sizes = [path.stat().st_size for path in paths]
        except OSError as error:
            raise Error(f"cannot read {error.filename}: {error.strerror}") from None
        for number, path in enumerate(paths):
            try:
                with path.open("rb") as file:
                    stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
                    before, total = sum(sizes[:number]), sum(sizes) * file.seekable()
                    for records in self._batches(stream, str(path)):
                        yield from records
                        self._progress(self.records, min((before + file.tell()) / total, 1) if total else None)
            except FileNotFoundError:
                self.warnings.append(f"{path} was removed before it could be read")
            except OSError as error:
                raise Error(f"cannot read {path}: {error.strerror}") from None

    def schedd(self, name: str, collector: str, constraint: str) -> Iterator[Record]:
        # Left to itself, a schedd of HTCondor 23 stops in silence after 50,000 records.
        argv = ["condor_history", "-name", name, "-long", "-stream-results", "-scanlimit", "2000000000"]
        argv += ["-constraint", constraint, *["-pool", collector] * bool(collector)]
        with tempfile.TemporaryFile() as errors:
            with os_errors_as("cannot run condor_history"):
                tool = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors)
            with tool:
                assert isinstance(tool.stdout, io.BufferedReader)
                try:
                    for records in self._batches(tool.stdout, name):
                        yield from records
                        self._progress(self.records, None)
                except BaseException:
                    tool.kill()
                    raise
            if tool.returncode:
                errors.seek(0)
                reason = " ".join(errors.read(300).decode(errors="replace").split()) or f"status {tool.returncode}"
                raise Error(f"cannot read the history of {name}: {reason}")

    def _batches(self, stream: io.BufferedIOBase, name: str) -> Iterator[list[Record]]:
        rest, overlong, damaged, before = b"", False, 0, self.records
        while True:
            try:
                block = stream.read1(_BLOCK)
            except (EOFError, zlib.error, gzip.BadGzipFile):
                self.warnings.append(f"{name} is cut off or damaged, and was read up to there")
                break
            if not block:
                break
            *texts, rest = _END.split(rest + block)
            if overlong and texts:
                overlong, texts[0] = False, b"\0"
            if len(rest) > _LONGEST_RECORD:
                overlong, rest = True, rest[-_BLOCK:]
            records = [Record(text) for text in texts if text.strip()]
            good = [record for record in records if record.is_whole()]
            damaged += len(records) - len(good)
            self.records += len(good)
            yield good
        damaged += bool(rest.strip())
        if damaged and self.records == before:
            self.warnings.append(f"{name} holds no whole job ad")
        elif damaged:
            self.warnings.append(f"{name}: skipped {damaged:,} damaged or unfinished record{'s' * (damaged > 1)}")
