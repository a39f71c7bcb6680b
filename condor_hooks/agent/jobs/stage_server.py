"""Serves a running job's calls of condor-hooks-stage, each in a thread of its own."""

import contextlib
import os
import socket
import stat
import threading
from typing import Iterator, List, Optional, Tuple

from condor_hooks.agent.errors import JobError
from condor_hooks.agent.jobs.queue_client import QueueClient
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.jobs.staging_area import Wait
from condor_hooks.agent.pipe import readable
from condor_hooks.common.disk import MAX_DEPTH
from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.common.text import bytes_of, text_of
from condor_hooks.protocol import url_rules
from condor_hooks.protocol.archive import check_name
from condor_hooks.protocol.messages import MAX_STAGED_FILES

_MAX_REQUEST = 10000


class StageServer:
    def __init__(self, queue: Optional[QueueClient], sandbox: Sandbox) -> None:
        """A site without storage has no queue."""
        self._queue, self._sandbox = queue, sandbox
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
                if self._queue is None:
                    raise JobError("this site has no storage")
                move = self._stage_in if direction == b"in" else self._stage_out
                move(self._queue, self._in_scratch(os.fsdecode(path)), text_of(url), wait)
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

    def _in_scratch(self, path: str) -> str:
        """Outside the scratch directory, a job in a container sees other files than this process does."""
        path, alias, scratch = os.path.normpath(path), self._sandbox.alias, self._sandbox.scratch
        if alias and path.startswith(alias + "/"):
            path = scratch + path[len(alias) :]
        if not path.startswith(scratch + "/"):
            raise JobError("%s is not in the job's scratch directory" % _text(path))
        check_name(os.path.relpath(path, scratch))
        return path

    def _stage_out(self, queue: QueueClient, path: str, url: str, wait: Wait) -> None:
        name = _text(os.path.basename(path))
        files = self._files(path, name, url_rules.join(url, name) if url.endswith("/") else url, 0)
        for batch in _batches(files):
            with contextlib.ExitStack() as pins:
                pinned = [(name, os.fsencode(self._pin(pins, path)), url) for name, path, url in batch]
                error = queue.store(pinned, None, wait).error
            if error:
                raise JobError(error)

    def _pin(self, pins: contextlib.ExitStack, path: str) -> str:
        pinned = pins.enter_context(self._sandbox.view.pinned(path))
        if stat.S_IFMT(os.stat(pinned).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            raise JobError("%s is neither a plain file nor a folder" % _text(path))
        return pinned

    def _files(self, path: str, name: str, url: str, depth: int) -> Iterator[Tuple[str, str, str]]:
        """The files and empty folders at a path. As in HTCondor's transfers, a link to a folder in it is refused."""
        view = self._sandbox.view
        with view.pinned(path) as pinned:
            is_folder = os.path.isdir(pinned)
            entries = sorted(os.listdir(pinned)) if is_folder else []
        real = view.resolve(path)
        if is_folder and depth and (real != path or depth > MAX_DEPTH):
            raise JobError("%s is a link to a folder, or lies too deep" % _text(path))
        if not entries:
            yield name, path, url
        for entry in entries:
            text = _text(entry)
            yield from self._files(os.path.join(real, entry), name + "/" + text, url_rules.join(url, text), depth + 1)

    def _stage_in(self, queue: QueueClient, path: str, url: str, wait: Wait) -> None:
        fetched = queue.fetch(url or "no URL", None, wait)
        partial = os.path.join(self._sandbox.incoming, queue.staging.next_number())
        try:
            if fetched.error:
                raise JobError(fetched.error)
            queue.staging.get(fetched, os.fsencode(partial), wait)
            self._sandbox.move_in(partial, path)
        except Damaged as error:
            raise JobError("the file did not reach the node whole, so try again: %s" % error) from None
        finally:
            queue.release(fetched)
            remove_tree(partial)


def _batches(files: Iterator[Tuple[str, str, str]]) -> Iterator[List[Tuple[str, str, str]]]:
    """Each is one transfer, which has to fit into the node's reports."""
    batch: List[Tuple[str, str, str]] = []
    for file in files:
        if len(batch) == MAX_STAGED_FILES or sum(len(name + url) for name, _, url in batch) > _MAX_REQUEST:
            yield batch
            batch = []
        batch.append(file)
    yield batch


def _text(path: str) -> str:
    return text_of(os.fsencode(path))
