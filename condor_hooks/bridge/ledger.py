"""Every attempt at a job, in a database of its own. Times are by the bridge's wall clock.

The codec reads the annotations of Entry at run time, so they are real types.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_type_hints

from condor_hooks.bridge.database import Database
from condor_hooks.protocol.messages import EXITED, SIGNALLED
from condor_hooks.provision.records import RunTimes

FILE = "ledger.sqlite"
LOST = "lost"  # an outcome beside those that a node can report: nobody has seen the attempt end
FINISHED = (EXITED, SIGNALLED)
DATA_WAIT = "data wait"
LAST_TIME = 2**33  # A later one is a sign of damage.


class Entry(NamedTuple):
    attempt: str
    site: str
    node_type: str
    allocation: str
    host: str
    job: str  # its GlobalJobId
    identity: str  # JSON: those of its attributes that say whose it is
    cpus: int
    began: float
    ended: float  # so far, while there is no outcome
    cpu_seconds: float = 0.0
    memory_kb: int = 0
    outcome: str = ""
    ending: str = ""  # in words
    starter: int = 0  # its pid on the bridge
    steps: str = "{}"  # JSON: when each was reached, and as DATA_WAIT the seconds that its job has waited for input

    @property
    def claimed(self) -> float:
        return self.cpus * (self.ended - self.began)

    @property
    def times(self) -> dict[str, float]:
        return dict(json.loads(self.steps))

    @property
    def data_wait(self) -> float:
        return self.times.get(DATA_WAIT, 0.0)


_COLUMNS = ", ".join(Entry._fields)
_TYPES = [str if kind is str else (int, float) for kind in get_type_hints(Entry).values()]
_CHANGING = ", ".join(f"{name} = excluded.{name}" for name in Entry._fields[Entry._fields.index("ended") :])
# The triggers keep the totals in the same transaction as the entries, and removing old entries leaves them alone.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS entries ({_COLUMNS}, message, PRIMARY KEY (attempt));
CREATE TABLE IF NOT EXISTS totals (site PRIMARY KEY, claimed, used);
CREATE INDEX IF NOT EXISTS by_end ON entries (ended);
CREATE INDEX IF NOT EXISTS by_node ON entries (allocation, host);
CREATE INDEX IF NOT EXISTS running ON entries (site) WHERE outcome = '';
CREATE INDEX IF NOT EXISTS unsent ON entries (ended) WHERE outcome != '' AND message IS NULL;
CREATE TRIGGER IF NOT EXISTS entered AFTER INSERT ON entries BEGIN
    INSERT INTO totals SELECT new.site, 0.0, 0.0 WHERE new.site NOT IN (SELECT site FROM totals);
    UPDATE totals SET claimed = claimed + new.cpus * (new.ended - new.began), used = used + new.cpu_seconds
    WHERE site = new.site;
END;
CREATE TRIGGER IF NOT EXISTS grown AFTER UPDATE OF ended, cpu_seconds ON entries BEGIN
    UPDATE totals SET claimed = claimed + new.cpus * (new.ended - old.ended),
        used = used + (new.cpu_seconds - old.cpu_seconds)
    WHERE site = new.site;
END
"""


class Ledger(Database):
    """One thread at a time may use it. Other processes may have it open too."""

    format, schema = 1, _SCHEMA

    def write(self, entries: Iterable[Entry]) -> None:
        """All or none. This never changes an entry that has an outcome, so none can count twice."""
        marks = ", ".join("?" * len(Entry._fields))
        with self._errors(), self._connection:
            self._connection.executemany(
                f"INSERT INTO entries ({_COLUMNS}) VALUES ({marks}) "
                f"ON CONFLICT (attempt) DO UPDATE SET {_CHANGING} WHERE outcome = ''",
                entries,
            )

    def change_outcome(self, entry: Entry) -> None:
        with self._errors(), self._connection:
            values = entry.outcome, entry.ending, entry.attempt
            self._connection.execute("UPDATE entries SET outcome = ?, ending = ? WHERE attempt = ?", values)

    def forget(self, before: float) -> None:
        with self._errors(), self._connection:
            self._connection.execute("DELETE FROM entries WHERE ended < ?", (before,))

    def totals(self, site: str) -> tuple[float, float]:
        """The core-seconds that have ever been claimed there, and used."""
        with self._errors():
            found = self._connection.execute("SELECT claimed, used FROM totals WHERE site = ?", (site,)).fetchone()
        return found or (0.0, 0.0)

    def run_times(self, site: str, since: float) -> dict[str, RunTimes]:
        """By node type."""
        query = (
            "SELECT node_type, sum(outcome IN (?, ?)), total((outcome IN (?, ?)) * (ended - began)), "
            "total(ended - began) FROM entries WHERE ended >= ? AND site = ? GROUP BY node_type"
        )
        with self._errors():
            rows = self._connection.execute(query, (*FINISHED, *FINISHED, since, site))
            return {str(node_type): RunTimes(*figures) for node_type, *figures in rows}

    def running(self, site: str) -> Iterator[Entry]:
        return self._select("outcome = '' AND site = ?", site)

    def of_attempt(self, attempt: str) -> Iterator[Entry]:
        return self._select("attempt = ?", attempt)

    def of_node(self, allocation: str, host: str) -> Iterator[Entry]:
        return self._select("allocation = ? AND host = ?", allocation, host)

    def of_job(self, part: str, since: float = 0.0) -> Iterator[Entry]:
        """Those whose GlobalJobId has this part, oldest first."""
        return self._select("ended >= ? AND instr(job, ?) ORDER BY began", since, part)

    def between(self, since: float, until: float) -> Iterator[Entry]:
        return self._select("ended >= ? AND began < ?", since, until)

    # Which entries have gone into which APEL message.

    def unsent(self) -> Iterator[Entry]:
        return self._select("outcome != '' AND message IS NULL ORDER BY ended")

    def mark(self, entries: Iterable[Entry], message: str) -> None:
        with self._errors():
            self._connection.execute("PRAGMA synchronous = FULL")
            with self._connection:
                marks = ((message, entry.attempt) for entry in entries)
                self._connection.executemany("UPDATE entries SET message = ? WHERE attempt = ?", marks)

    def has_message(self, message: str) -> bool:
        return any(self._select("message = ? LIMIT 1", message))

    def unmark(self, since: float) -> None:
        with self._errors(), self._connection:
            self._connection.execute("UPDATE entries SET message = NULL WHERE ended >= ?", (since,))

    def _select(self, condition: str, *values: object) -> Iterator[Entry]:
        with self._errors():
            rows = self._connection.execute(f"SELECT {_COLUMNS} FROM entries WHERE {condition}", values)
            yield from map(self._checked, map(Entry._make, rows))

    def _checked(self, entry: Entry) -> Entry:
        """SQLite has no checksums, so it does not notice damage within a row."""
        with contextlib.suppress(ValueError, TypeError):
            times, identity = (entry.began, entry.ended, *entry.times.values()), json.loads(entry.identity)
            figures = entry.cpus, entry.cpu_seconds, entry.memory_kb, entry.ended - entry.began
            are_plausible = max(map(abs, times)) < LAST_TIME and all(0 <= figure < 2**62 for figure in figures)
            are_texts = isinstance(identity, dict) and all(isinstance(text, str) for text in identity.values())
            if all(map(isinstance, entry, _TYPES)) and are_texts and are_plausible:
                return entry
        raise self.damaged(f"the attempt {entry.attempt!r} cannot be read")
