"""What a running job asks of the bridge's transfer queue. Its requests travel in the reports, from any thread."""

import collections
import contextlib
import threading
import time
from typing import Callable, Dict, Iterator, List, Optional, Sequence, Tuple

from condor_hooks.agent.jobs.staging_area import StagingArea, Wait
from condor_hooks.protocol.messages import (
    MAX_JOB_TRANSFERS,
    MAX_STAGED_FOLDERS,
    Progress,
    TransferRequest,
    TransferResult,
)

_STEP = 0.1
_MAX_FETCHES = MAX_JOB_TRANSFERS - 4  # The other turns stay free for output.


class QueueClient:
    def __init__(self, staging: StagingArea, algorithm: str, wake: Callable[[], object]) -> None:
        """`wake` is called when there is something new to report."""
        self.staging, self._algorithm, self.wake = staging, algorithm, wake
        self._changed = threading.Condition()
        self._requests: Dict[str, TransferRequest] = {}
        self._results: Dict[str, TransferResult] = {}
        self._in_use: "collections.Counter[str]" = collections.Counter()
        self._turns, self._fetches = threading.Semaphore(MAX_JOB_TRANSFERS), threading.Semaphore(_MAX_FETCHES)
        self._waiting, self._waited, self._since = 0, 0.0, 0.0

    def take_results(self, results: Optional[Dict[str, TransferResult]]) -> None:
        with self._changed:
            self._results = results or {}
            self._changed.notify_all()

    def describe(self, progress: Progress) -> Progress:
        with self._changed:
            waited = self._waited + (time.monotonic() - self._since if self._waiting else 0)
            return progress._replace(
                stages=self._requests.copy() or None,
                inputs_in_use=sorted(+self._in_use)[:MAX_STAGED_FOLDERS] or None,
                data_wait=round(waited, 3) or None,
            )

    def examine(self, url: str, purpose: str, wait: Wait) -> TransferResult:
        with _turn(self._turns, wait), self._asked(TransferRequest(url, "", [], purpose), wait) as result:
            return result

    def fetch(self, url: str, purpose: Optional[str], wait: Wait) -> TransferResult:
        """The bridge keeps the copy until `release` is called with this result."""
        asked = self._asked(TransferRequest(url, "", [], purpose), wait)
        with self._counted_wait(), _turn(self._fetches, wait), _turn(self._turns, wait), asked as result, self._changed:
            self._in_use[result.source] += not result.error
            return result

    def release(self, result: TransferResult) -> None:
        with self._changed:
            self._in_use[result.source] -= not result.error
            self._in_use = +self._in_use
        self.wake()

    def store(self, files: Sequence[Tuple[str, bytes, str]], purpose: Optional[str], wait: Wait) -> TransferResult:
        """Each file or empty folder is given as its name, its path and its URL."""
        with _turn(self._turns, wait):
            number = self.staging.next_number()
            request = self.staging.put(number, files, self._algorithm, wait)._replace(purpose=purpose)
            try:
                with self._asked(request, wait, number) as result:
                    return result
            finally:
                self.staging.remove(number)

    @contextlib.contextmanager
    def _asked(self, request: TransferRequest, wait: Wait, number: str = "") -> Iterator[TransferResult]:
        with self._changed:
            number = number or self.staging.next_number()
            self._requests[number] = request
        self.wake()
        try:
            found: List[TransferResult] = []
            while not found:
                wait(0)
                with self._changed:
                    if self._changed.wait_for(lambda: number in self._results, _STEP):
                        found.append(self._results[number])
            yield found[0]
        finally:
            with self._changed:
                del self._requests[number]
            self.wake()

    @contextlib.contextmanager
    def _counted_wait(self) -> Iterator[None]:
        """Waits that overlap count once."""
        with self._changed:
            self._since = self._since if self._waiting else time.monotonic()
            self._waiting += 1
        try:
            yield
        finally:
            with self._changed:
                self._waiting -= 1
                self._waited += 0 if self._waiting else time.monotonic() - self._since


@contextlib.contextmanager
def _turn(turns: threading.Semaphore, wait: Wait) -> Iterator[None]:
    while not turns.acquire(timeout=_STEP):
        wait(0)
    try:
        yield
    finally:
        turns.release()
