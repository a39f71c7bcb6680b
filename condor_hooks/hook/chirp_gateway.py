"""Passes a running job's chirp requests and its streamed output on to the starter, as far as the job's ad allows.

The starter is root's, and the node is not trusted. So each request is parsed, bounded and written anew.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from condor_hooks.common import codec
from condor_hooks.common.text import bytes_of, text_of
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import chirp as starter
from condor_hooks.hook.calls import STATE_FILE
from condor_hooks.hook.client import Requeue
from condor_hooks.hook.run import HookState
from condor_hooks.hook.sandbox import Sandbox
from condor_hooks.hook.stream import open_stream
from condor_hooks.protocol import chirp
from condor_hooks.protocol.messages import Job
from condor_hooks.protocol.stream import CHIRP, message, read_message

_PIECE, _UNREAD = 1 << 20, "Cannot read what the job has streamed in its earlier runs"
_STREAMS = {chirp.STDOUT: "Out", chirp.STDERR: "Err"}


class Rights(NamedTuple):
    files: bool
    updates: bool
    attributes: list[str]  # The patterns of those that it may set.
    streamed: Mapping[int, str]  # The files on the access point, by the kind of message.

    @classmethod
    def of(cls, job: Ad, attributes: list[str]) -> Rights:
        """The slot's transform has noted what the job itself asked for, before it asked for more."""
        files = job.flag("CondorHooksWantIOProxy", job.flag("WantIOProxy", False))
        updates = job.flag("CondorHooksWantRemoteUpdates", job.flag("WantRemoteUpdates", files))
        return cls(files, updates, attributes, streamed_files(job))


def streamed_files(job: Ad) -> dict[int, str]:
    paths = {kind: job.text(name) for kind, name in _STREAMS.items() if job.flag(f"Stream{name}", False)}
    return {kind: path for kind, path in paths.items() if path and path != os.devnull}


def create_streamed_files(sandbox: Sandbox, ad: Ad, job: Job) -> None:
    """As at any start of a job. A gateway only overwrites, so that a late one cannot harm the returned output.

    A job that appends therefore starts with a copy of what the file has.
    """
    names, config = {chirp.STDOUT: job.stdout, chirp.STDERR: job.stderr}, sandbox.chirp_config
    for path, name in {path: names[kind] for kind, path in streamed_files(ad).items() if "\n" not in path}.items():
        request = chirp.join(["open", path, "rwc" if job.append else "wct", str(0o666)])
        answer = starter.ask(config, bytes_of(request) + b"\n", timeout=20)
        if (descriptor := _descriptor(answer)) is not None:
            if job.append:
                with open(sandbox.file(name), "wb") as copy:
                    copy.writelines(_content(config, descriptor))
            starter.send(config, [f"close {descriptor}"])
        elif job.append and answer == chirp.OFFLINE:
            raise Requeue(_UNREAD)


def _content(config: str, descriptor: int) -> Iterator[bytes]:
    while True:
        size, _, data = starter.ask(config, b"read %d %d\n" % (descriptor, _PIECE)).partition(b"\n")
        if size != b"%d" % len(data):
            raise Requeue(_UNREAD)
        if not data:
            return
        yield data


def main() -> None:
    """usage: FOLDER CHIRP_CONFIG SOCKET

    It ends when the node or the daemon closes its stream. The daemon allows one for each job.
    """
    folder, config, socket_path = sys.argv[1:]
    state = codec.read(HookState, os.path.join(folder, STATE_FILE))
    rights = Rights.of(Ad.read(os.path.join(folder, ".job.ad")), state.job.policy.chirp_attributes)
    stream = open_stream(socket_path, state.attempt, CHIRP)
    Gateway(lambda request: starter.ask(config, request), rights).serve(stream.read, stream.write)


class Gateway:
    def __init__(self, ask: Callable[[bytes], bytes], rights: Rights) -> None:
        self._ask_starter, self._rights = ask, rights
        self._descriptors: set[int] = set()  # Those that the job has opened in its shadow.
        self._streams: dict[int, int] = {}

    def serve(self, read: Callable[[int], bytes], write: Callable[[bytes], None]) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                kind, body = read_message(read, chirp.MAX_MESSAGE)
                line, _, data = body.partition(b"\n")
                words = chirp.split(text_of(line[: chirp.MAX_LINE + 1]))
                if len(line) > chirp.MAX_LINE or len(data) > chirp.MAX_DATA:
                    answer = chirp.TOO_BIG
                else:
                    answer = self._request(words, data) if kind == chirp.REQUEST else self._output(kind, words, data)
                write(message(chirp.REQUEST, answer))
        for descriptor in {*self._descriptors, *self._streams.values()}:
            self._ask(["close", str(descriptor)])

    def _request(self, words: list[str], data: bytes) -> bytes:
        if chirp.data_size(words) != len(data):
            return chirp.INVALID
        verb, letters = words[0], chirp.FILE_REQUESTS.get(words[0], "")
        if not (self._rights.files if verb in chirp.FILE_REQUESTS else self._rights.updates):
            return chirp.INVALID  # as the starter says
        if verb == "set_job_attr" and not starter.may_set(words[1], words[2], self._rights.attributes):
            return chirp.NOT_AUTHORIZED
        # Only a starter that has opened a file is sure to take the data for data, and not for further requests.
        if letters.startswith("d") and int(words[1]) not in self._descriptors:
            return chirp.BAD_DESCRIPTOR
        if "l" in letters and int(words[1 + letters.index("l")]) > chirp.MAX_DATA:
            return chirp.TOO_BIG
        answer = self._ask(words, data)
        if verb == "open" and (descriptor := _descriptor(answer)) is not None:
            self._descriptors.add(descriptor)
        elif verb == "close":
            self._descriptors.remove(int(words[1]))
        return answer

    def _output(self, kind: int, words: list[str], data: bytes) -> bytes:
        if kind not in self._rights.streamed or chirp.data_size(["pwrite", "0", "0", *words]) is None:
            return chirp.INVALID
        if kind not in self._streams:
            answer = self._ask(["open", self._rights.streamed[kind], "wc", str(0o666)])
            if (descriptor := _descriptor(answer)) is None:
                return answer
            self._streams[kind] = descriptor
        return self._ask(["pwrite", str(self._streams[kind]), str(len(data)), *words], data)

    def _ask(self, words: list[str], data: bytes = b"") -> bytes:
        line = bytes_of(chirp.join(words))
        if len(line) > chirp.MAX_LINE or b"\n" in line:
            return chirp.TOO_BIG
        answer = self._ask_starter(line + b"\n" + data)
        return chirp.TOO_BIG if len(answer) > chirp.MAX_MESSAGE else answer


def _descriptor(answer: bytes) -> int | None:
    found = re.match(rb"([0-9]+)\n", answer)
    return int(found[1]) if found else None
