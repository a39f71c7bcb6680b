"""The report's time and memory over a long history. The jobs are made up, in the shape of a real one's ad."""

from __future__ import annotations

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.testbed.bench import Figure
from condor_hooks.testbed.boot import FILES

_TYPES = {"Processing": 0.85, "Production": 0.93, "Analysis": 0.6, "Merge": 0.3}  # and their efficiencies
_START, _SECONDS = 1735689600, 90 * 86400
_CASES = {
    "table by type and place": [],
    "page by day": ["--period", "day", "--html", "-"],
    "table with a group for each job": ["--by", "GlobalJobId"],
    "CSV with a row for each job": ["--by", "GlobalJobId", "--csv"],
    "CSV by an expression that differs in each job": ["--by", 'strcat(Owner, "/", ClusterId)', "--csv"],
}
# The peak that wait() tells of a child includes its parent's.
_MEASURED = (
    "import sys; from condor_hooks.cli import main; status = main()\n"
    "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0], file=sys.stderr); sys.exit(status)"
)


def run(records: int = 1_000_000, baseline: int = 10_000) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder, "short"), Path(folder, "long")
        write_history(short, baseline)
        write_history(long, records)
        yield Figure(f"size of {records:,} records", long.stat().st_size / 1e9, "GB")
        for name, options in _CASES.items():
            (_, least), (seconds, peak) = measure(short, options), measure(long, options)
            yield Figure(f"{name}: time", seconds, "s")
            yield Figure(f"{name}: peak memory", peak, "MB")
            yield Figure(f"{name}: peak memory, as a multiple of that for {baseline:,}", peak / least, at_most=1.5)


def measure(history: Path, options: list[str]) -> tuple[float, float]:
    """The seconds that a report takes, and its peak memory in MB."""
    began = time.monotonic()
    argv = [sys.executable, "-c", _MEASURED, "report", "--file", str(history), *options]
    done = subprocess.run(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise Error(f"the report failed: {done.stderr[-500:]}")
    return time.monotonic() - began, int(done.stderr.split()[-1]) * 1024 / 1e6


def write_history(path: Path, records: int) -> None:
    template, chance, types = (FILES / "history.ad").read_text(), random.Random(1), [*_TYPES]
    with path.open("w") as history:
        for number in range(1, records + 1):
            job_type, (place,) = chance.choice(types), chance.choices(range(3), (6, 1, 3))
            wall = int(chance.lognormvariate(8, 1)) + 1
            history.write(
                template
                % {
                    "cluster": number,
                    "type": job_type,
                    "ended": _START + number * _SECONDS // records,
                    "code": chance.random() < (0.03, 0.06, 0.09)[place],
                    "wall": wall,
                    "cpu": 8 * wall * _TYPES[job_type] * (1, 0.9, 0.95)[place] * chance.betavariate(9, 1),
                    "origin": '"ce.example.org"' if place == 1 else "undefined",
                    "site": '"DEMO"' if place == 2 else "undefined",
                }
            )
