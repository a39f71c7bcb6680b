"""Serves a running job's calls of condor-hooks-stage, each in a thread of its own."""

import contextlib
import os
import socket
import stat
import threading
from typing import Callable, Dict, List, Optional

from condor_hooks.agent.errors import JobError
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.jobs.staging_area import StagingArea, Wait
from condor_hooks.agent.pipe import readable
from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.common.text import bytes_of, text_of
from condor_hooks.protocol.archive import check_name
from condor_hooks.protocol.messages import MAX_JOB_TRANSFERS, TransferRequest, TransferResult, UrlTransfers

_MAX_REQUEST = 10000
_STEP = 0.1


class StageServer:
    def __init__(
        self, staging: StagingArea, sandbox: Sandbox, urls: Optional[UrlTransfers], wake: Callable[[], object]
    ) -> None:
        """`wake` is called when `requests` has changed."""
        self._staging, self._sandbox, self._urls, self._wake = staging, sandbox, urls, wake
        self.requests: Dict[str, TransferRequest] = {}  # The runner reports these to the bridge.
        self.results: Dict[str, TransferResult] = {}  # The runner sets these from its orders.
        self._turns = threading.Semaphore(MAX_JOB_TRANSFERS)
        self._threads: List[threading.Thread] = []
        self._closed = False

    def serve(self, client: socket.socket) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(threading.Thread(target=self._answer, args=(client,), daemon=True))
        self._threads[-1].start()

    def close(self) -> None:
        self._closed = True
        for thread in self._threads:
            thread.join()

    def _answer(self, client: socket.socket) -> None:
        def wait(seconds: float) -> None:
            if self._closed or readable([client], seconds):
                raise JobError("the command has ended")

        path = b"the request"
        with client, contextlib.suppress(OSError):
            try:
                direction, path, url = self._read_request(client)
                with self._turns:
                    self._transfer(direction, path, url, wait)
                answer = ""
            except (JobError, Refused) as error:
                answer = str(error)
            except OSError as error:
                answer = "%s: %s" % (text_of(path), error.strerror or error)
            client.sendall(bytes_of(" ".join(answer.splitlines())) + b"\n")

    def _read_request(self, client: socket.socket) -> List[bytes]:
        """A direction, a path and a URL, each ended by a zero byte."""
        client.settimeout(30)
        data = b""
        while data.count(b"\0") < 3:
            more = client.recv(_MAX_REQUEST - len(data))
            if not more:
                raise JobError("the request is too long, or cut short")
            data += more
        return data.split(b"\0")[:3]

    def _transfer(self, direction: bytes, path: bytes, url: bytes, wait: Wait) -> None:
        if self._urls is None:
            raise JobError("this site has no storage")
        # Outside the scratch directory, a job in a container sees other files than this process does.
        path, alias = os.path.normpath(path), os.fsencode(self._sandbox.alias)
        if alias and path.startswith(alias + b"/"):
            path = os.fsencode(self._sandbox.scratch) + path[len(alias) :]
        if not path.startswith(os.fsencode(self._sandbox.scratch) + b"/"):
            raise JobError("%s is not in the job's scratch directory" % text_of(path))
        check_name(os.path.relpath(os.fsdecode(path), self._sandbox.scratch))
        number = self._staging.next_number()
        if direction == b"in":
            self._stage_in(number, text_of(url), path, wait)
            return
        with self._sandbox.view.pinned(os.fsdecode(path)) as file:
            if not stat.S_ISREG(os.stat(file).st_mode):
                raise JobError("%s is not a plain file" % text_of(path))
            files = [(text_of(os.path.basename(path)), os.fsencode(file), text_of(url))]
            stage = self._staging.put(number, files, self._urls.algorithm, wait)
        try:
            self._ask_queue(number, stage, wait)
        finally:
            self._staging.remove(number)

    def _ask_queue(self, number: str, request: TransferRequest, wait: Wait) -> TransferResult:
        self.requests[number] = request
        self._wake()
        try:
            result = self.results.get(number)
            while result is None:
                wait(_STEP)
                result = self.results.get(number)
        finally:
            del self.requests[number]
            self._wake()
        if result.error:
            raise JobError(result.error)
        return result

    def _stage_in(self, number: str, url: str, path: bytes, wait: Wait) -> None:
        fetched = self._ask_queue(number, TransferRequest(url or "no URL", "", []), wait)
        partial = os.path.join(self._sandbox.incoming, number)
        try:
            self._staging.get(fetched, os.fsencode(partial), wait)
            self._sandbox.move_in(partial, os.fsdecode(path))
        except Damaged as error:
            raise JobError("the file did not reach the node whole, so try again: %s" % error) from None
        finally:
            remove_tree(partial)
