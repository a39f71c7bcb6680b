"""Serves a running job's calls of condor-hooks-stage, each in a thread of its own."""

import contextlib
import os
import socket
import stat
import threading
from typing import Callable, Dict, Iterator, List, Optional

from condor_hooks.agent import JobFault
from condor_hooks.agent.depot import Depot
from condor_hooks.agent.pipe import readable
from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.common.text import bytes_of, text_of
from condor_hooks.protocol.messages import MAX_JOB_TRANSFERS, TransferRequest, TransferResult, UrlTransfers

_MAX_REQUEST = 10000
_STEP = 0.1


class Errands:
    def __init__(self, depot: Depot, scratch: str, routes: Optional[UrlTransfers], wake: Callable[[], object]) -> None:
        """`wake` is called when `stages` has changed."""
        self._depot, self._scratch, self._routes = depot, os.fsencode(scratch), routes
        self._wake = wake
        self._stages: Dict[str, TransferRequest] = {}
        self.verdicts: Dict[str, TransferResult] = {}
        self._turns = threading.Semaphore(MAX_JOB_TRANSFERS)
        self._threads: List[threading.Thread] = []
        self._closed = False

    @property
    def stages(self) -> Optional[Dict[str, TransferRequest]]:
        return self._stages.copy() or None

    def start(self, client: socket.socket) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(threading.Thread(target=self._serve, args=(client,), daemon=True))
        self._threads[-1].start()

    def close(self) -> None:
        self._closed = True
        for thread in self._threads:
            thread.join()

    def _serve(self, client: socket.socket) -> None:
        def check(seconds: float = 0) -> None:
            if self._closed or readable([client], seconds):
                raise JobFault("the command has ended")

        with client, contextlib.suppress(OSError):
            try:
                direction, path, url = self._request(client)
                with self._turns:
                    self._run(direction, path, url, check)
                answer = ""
            except (JobFault, Refused) as error:
                answer = str(error)
            except OSError as error:
                answer = "%s: %s" % (text_of(os.fsencode(error.filename or "the copy")), error.strerror or error)
            client.sendall(bytes_of(" ".join(answer.splitlines())) + b"\n")

    def _request(self, client: socket.socket) -> List[bytes]:
        """A direction, a path and a URL, each ended by a zero byte."""
        client.settimeout(30)
        data = b""
        while data.count(b"\0") < 3:
            more = client.recv(_MAX_REQUEST - len(data))
            if not more:
                raise JobFault("the request is too long, or cut short")
            data += more
        return data.split(b"\0")[:3]

    def _run(self, direction: bytes, path: bytes, url: bytes, check: Callable[..., None]) -> None:
        if self._routes is None:
            raise JobFault("this site has no storage")
        # Elsewhere, a container has other files than this process sees.
        path = os.path.normpath(path)
        if not path.startswith(self._scratch + b"/"):
            raise JobFault("%s is not in the job's scratch directory" % text_of(path))
        number = self._depot.number()
        if direction == b"in":
            self._take(self._ask(number, TransferRequest(text_of(url) or "no URL", "", []), check), number, path, check)
            return
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise JobFault("%s is not a plain file" % text_of(path))
        files = [(text_of(os.path.basename(path)), path, text_of(url))]
        stage = self._depot.put(number, files, self._routes.algorithm, check)
        try:
            self._ask(number, stage, check)
        finally:
            self._depot.remove(number)

    def _ask(self, number: str, stage: TransferRequest, check: Callable[[float], None]) -> TransferResult:
        with self._reported(number, stage):
            verdict = self.verdicts.get(number)
            while verdict is None:
                check(_STEP)
                verdict = self.verdicts.get(number)
        if verdict.error:
            raise JobFault(verdict.error)
        return verdict

    @contextlib.contextmanager
    def _reported(self, number: str, stage: TransferRequest) -> Iterator[None]:
        self._stages[number] = stage
        self._wake()
        try:
            yield
        finally:
            del self._stages[number]
            self._wake()

    def _take(self, fetched: TransferResult, number: str, path: bytes, check: Callable[..., None]) -> None:
        partial = os.path.join(os.path.dirname(path), bytes_of(".condor-hooks-%s.partial" % number))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            self._depot.get(fetched, partial, check)
            os.rename(partial, path)
        except Damaged as error:
            raise JobFault("the file did not reach the node whole, so try again: %s" % error) from None
        finally:
            remove_tree(os.fsdecode(partial))
