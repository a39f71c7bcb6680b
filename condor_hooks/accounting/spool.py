"""Puts APEL messages into the queue from which ssmsend takes them, each record exactly once.

A message is first a draft, where ssmsend does not look. Then the ledger says that its attempts are in it, and then
it is renamed into the queue. So the next run can tell from the ledger what to do with a draft that a crash has left.
"""

from __future__ import annotations

import fcntl
import os
import secrets
import time
from itertools import filterfalse, islice
from pathlib import Path

from condor_hooks.accounting.apel import HEADER, RecordFormatter
from condor_hooks.accounting.settings import PREFIX
from condor_hooks.bridge.ledger import Ledger
from condor_hooks.common.errors import Error
from condor_hooks.config.accounts import acting_as

_RECORDS_A_MESSAGE = 500


def export(ledger: Ledger, formatter: RecordFormatter, queue: Path, bridge: str, since: float | None) -> int:
    """Returns how many records are new. Attempts that have ended since `since` are sent again."""
    try:
        with acting_as(queue.stat().st_uid):
            drafts = queue / f".condor-hooks.{bridge}"
            drafts.mkdir(exist_ok=True)
            lock = os.open(drafts, os.O_DIRECTORY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                _recover(ledger, drafts)
                if since is not None:
                    ledger.unmark(since)
                return _send(ledger, formatter, drafts)
            finally:
                os.close(lock)
    except OSError as error:
        raise Error(
            f"cannot write APEL messages to {queue}: {error.strerror}. "
            f"Install apel-ssm, or correct {PREFIX}APEL_DIRECTORY. The records wait for the next run"
        ) from None


def _recover(ledger: Ledger, drafts: Path) -> None:
    for draft in sorted(drafts.iterdir()):
        if ledger.has_message(draft.name):
            _post(draft)
        else:
            draft.unlink()


def _send(ledger: Ledger, formatter: RecordFormatter, drafts: Path) -> int:
    count = 0
    while entries := [*islice(filterfalse(formatter.obstacle, ledger.unsent()), _RECORDS_A_MESSAGE)]:
        records, draft = formatter.records(entries), drafts / _name()
        if records:
            _write(draft, HEADER + "".join(records))
        ledger.mark(entries, draft.name)
        if records:
            _post(draft)
        count += len(records)
    return count


def _name() -> str:
    """ssmsend's library dirq names an element by seconds, microseconds and a random digit, in hex."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
    return f"{seconds:08x}{microseconds:05x}{secrets.randbelow(16):x}"


def _write(draft: Path, text: str) -> None:
    with open(draft, "x") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    folder = os.open(draft.parent, os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _post(draft: Path) -> None:
    """dirq has a folder for each minute."""
    seconds = int(draft.name[:8], 16)
    folder = draft.parents[1] / f"{seconds - seconds % 60:08x}"
    folder.mkdir(exist_ok=True)
    draft.rename(folder / draft.name)
