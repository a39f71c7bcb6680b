"""Histories as streams of records: files, and what a schedd sends.

Files are read here and not by condor_history, which cannot say how far it is, and joins a damaged record to the next.
"""

from __future__ import annotations

import errno
import gzip
import io
import os
import queue
import re
import subprocess
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from condor_hooks.common import inputs
from condor_hooks.common.errors import Error, os_errors_as
from condor_hooks.common.tables import visible
from condor_hooks.condor import config
from condor_hooks.reporting.record import Record

# A history file has a banner after each ad, and `condor_history -long` an empty line.
_END = re.compile(rb"\n(?:\*\*\* [^\n]*)?\n")
_ROTATED = re.compile(r"\.\d{8}T\d{6}(\.gz)?")
EXPECTED = "expected a history, or the output of condor_history -long"
_BLOCK = 1 << 18
_LONGEST_RECORD = 1 << 24
_LONGEST_BANNER = 1 << 16
# What has so much in a row that is no job ad is taken for no history, since it may never end.
_MAX_DAMAGED_BYTES, _MAX_DAMAGED_RECORDS = 1 << 26, 100_000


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
                with _open(path) as file:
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

    def _blocks(self, stream: io.BufferedIOBase, name: str) -> Iterator[bytes]:
        try:
            yield from iter(lambda: stream.read1(_BLOCK), b"")
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.warnings.append(f"{name} is cut off or damaged, and was read up to there")

    def _batches(self, stream: io.BufferedIOBase, name: str) -> Iterator[list[Record]]:
        damaged, before, bytes_in_a_row, records_in_a_row = 0, self.records, 0, 0
        for size, texts in _split(inputs.normalised(self._blocks(stream, name))):
            records = [Record(text) for text in texts if text.strip()]
            good = [record for record in records if record.is_whole()]
            damaged += len(records) - len(good)
            bytes_in_a_row = 0 if good else bytes_in_a_row + size
            records_in_a_row = 0 if good else records_in_a_row + len(texts)
            if bytes_in_a_row > _MAX_DAMAGED_BYTES or records_in_a_row > _MAX_DAMAGED_RECORDS:
                limit = f"{_MAX_DAMAGED_BYTES >> 20} MiB or {_MAX_DAMAGED_RECORDS:,} records"
                raise Error(visible(f"{name} has no whole job ad within the limit of {limit}: {EXPECTED}"))
            self.records += len(good)
            yield good
        if damaged and self.records == before:
            self.warnings.append(f"{name} holds no whole job ad")
        elif damaged:
            self.warnings.append(f"{name}: skipped {damaged:,} damaged or unfinished record{'s' * (damaged > 1)}")


def _open(path: Path) -> io.BufferedReader:
    """Opening a named pipe waits for a writer, and cannot be given a time limit."""
    result: queue.Queue[io.BufferedReader | OSError] = queue.Queue()

    def attempt() -> None:
        try:
            result.put(path.open("rb"))
        except OSError as error:
            result.put(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        opened = result.get(timeout=inputs.PATIENCE if path.is_fifo() else None)
    except queue.Empty:
        opened = OSError(errno.ETIMEDOUT, f"nothing has opened this pipe within the limit of {inputs.PATIENCE} s")
    if isinstance(opened, OSError):
        raise opened
    return opened


def _split(blocks: Iterable[bytes]) -> Iterator[tuple[int, list[bytes]]]:
    """Each block's size, and the records that end in it. One that is too long or unfinished is a single zero."""
    head, tail = bytearray(), b""  # of the record that has begun. Only the tail can hold the start of its end
    for block in blocks:
        *texts, rest = _END.split(tail + block)
        if texts:
            texts[0] = b"\0" if len(head) > _LONGEST_RECORD else bytes(head) + texts[0]
            head.clear()
        cut = rest.rfind(b"\n", -_LONGEST_BANNER)
        cut = len(rest) if cut < 0 else cut
        if len(head) <= _LONGEST_RECORD:
            head += rest[:cut]
        tail = rest[cut:]
        yield len(block), texts
    if (head + tail).strip():
        yield 0, [b"\0"]
