"""Counts each job once, and sums by group. Jobs and groups are kept in a temporary database, as both can be many."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from condor_hooks.common.errors import Error
from condor_hooks.reporting import estimates
from condor_hooks.reporting.job import EXCLUDED, OUTCOMES, Job, Key, RoutingLinks

DUPLICATE = "duplicate"
_COLUMNS = (*RoutingLinks._fields, "ended", "verdict", "unfinished", "period", "cpu", "held", "core", "rerun")
_COUNTED = f"verdict IN {OUTCOMES}"
_SUMS = (
    *(f"sum(verdict = '{outcome}')" for outcome in OUTCOMES),
    *(f"total({term})" for term in ("core", "rerun", "cpu", "cpu * cpu", "cpu * held")),
    "max(cpu / held)",
    *(f"total({' * '.join(['held'] * power)})" for power in range(1, 6)),
)
# A routed job has a record in each schedd on its way. The last one is kept, because only that names the slot.
_MARK_DUPLICATES = f"""
    CREATE INDEX attempts ON jobs (attempt_at) WHERE attempt_at IS NOT NULL;

    -- Copies that the router gave up for another. The limit of a day allows for a CE that reuses job ids.
    CREATE TABLE replaced AS SELECT id FROM jobs AS job WHERE unfinished AND EXISTS (
        SELECT 1 FROM jobs AS next
        WHERE next.attempt_at = job.attempt_at AND next.cluster > job.cluster AND next.queued < job.ended + 86400
    );

    UPDATE jobs SET verdict = '{DUPLICATE}' WHERE verdict != '{EXCLUDED}' AND (
        routed_to IN (SELECT routed_from FROM jobs WHERE routed_from IS NOT NULL)
        OR id IN (SELECT sent_as FROM jobs WHERE sent_as IS NOT NULL)
        OR id IN replaced
        OR sent_as IN replaced
    );
"""


class Row(NamedTuple):
    period: str  # empty for the whole time
    keys: tuple[Key, ...] | None  # None for all the groups that are not among the largest
    succeeded: int
    failed: int
    removed: int
    unknown: int
    success: estimates.Estimate
    efficiency: estimates.Estimate
    core_hours: float
    rerun_core_hours: float

    @property
    def jobs(self) -> int:
        return self.succeeded + self.failed + self.removed + self.unknown


class Tally:
    def __init__(self, database: sqlite3.Connection, jobs: Iterable[Job], keys: int) -> None:
        self._database, self._keys = database, [f"key{number}" for number in range(keys)]
        columns = [*_COLUMNS, *self._keys]
        database.execute(f"CREATE TABLE jobs ({', '.join(columns)}, UNIQUE (id))")
        database.executemany(
            f"INSERT OR IGNORE INTO jobs VALUES ({', '.join('?' * len(columns))})",
            (
                (*job.links, job.ended, job.verdict, job.unfinished, job.period, *job[-4:], *job.keys)
                for job in jobs
                if job.verdict != EXCLUDED or job.links.routed_from or job.links.sent_as
            ),
        )
        database.executescript(_MARK_DUPLICATES)
        listed = ", ".join(self._keys)
        database.execute(
            f"CREATE TABLE ranked AS SELECT {listed} FROM jobs WHERE {_COUNTED} "
            f"GROUP BY {listed} ORDER BY count(*) DESC, total(core) DESC, {listed}"
        )
        database.execute(f"CREATE INDEX ranks ON ranked ({listed})")
        self.groups: int = database.execute("SELECT count(*) FROM ranked").fetchone()[0]
        self.verdicts: dict[str, int] = dict(database.execute("SELECT verdict, count(*) FROM jobs GROUP BY verdict"))
        self.first, self.last = database.execute(f"SELECT min(ended), max(ended) FROM jobs WHERE {_COUNTED}").fetchone()

    def rows(self, top: int, by_period: bool = False) -> Iterator[Row]:
        """The `top` groups with the most jobs, or all if that is 0, in the order of their keys. Then the rest."""
        source, other, keys = "jobs", "0", self._keys
        if 0 < top < self.groups:
            same = " AND ".join(f"jobs.{key} IS ranked.{key}" for key in keys)
            source, other = f"jobs LEFT JOIN ranked ON {same} AND ranked.rowid <= {top}", "ranked.rowid IS NULL"
            keys = [f"ranked.{key}" for key in keys]
        labels = ["period" if by_period else "''", other, *keys]
        places = [str(number + 1) for number in range(len(labels))]
        order = [*places[:2], *(f"{place} COLLATE NOCASE, {place}" for place in places[2:])]
        query = f"SELECT {', '.join([*labels, *_SUMS])} FROM {source} WHERE {_COUNTED} GROUP BY {', '.join(places)}"
        for found in self._database.execute(f"{query} ORDER BY {', '.join(order)}"):
            sums = found[len(labels) :]
            succeeded, failed, removed, unknown, core, rerun, cpu, squares, product, highest, *held = sums
            yield Row(
                found[0],
                None if found[1] else found[2 : len(labels)],
                *(succeeded, failed, removed, unknown),
                estimates.rate(succeeded, succeeded + failed + removed),
                estimates.efficiency(estimates.Sums(cpu, squares, product, highest, held)),
                core / 3600,
                rerun / 3600,
            )


@contextlib.contextmanager
def tallied(jobs: Iterable[Job], keys: int) -> Iterator[Tally]:
    try:
        # With no name, SQLite keeps 2 MB in memory and the rest in a file that nobody else can open.
        with contextlib.closing(sqlite3.connect("")) as database:
            database.executescript("PRAGMA temp_store = FILE; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            yield Tally(database, jobs, keys)
    except sqlite3.OperationalError as error:
        raise Error(f"cannot use a temporary file: {error}; set TMPDIR to a folder with 400 bytes a job") from None
