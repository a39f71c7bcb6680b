"""One client's connection. A request that needs the bridge runs in a thread, while the client is told to wait."""

import contextlib
import errno
import functools
import itertools
import math
import os
import re
import socket
import struct
import threading
import time
from concurrent.futures import Future, TimeoutError
from typing import Callable, Dict, List, Sequence, Set, Tuple, Union

from condor_hooks.agent.jobs.queue_client import QueueClient
from condor_hooks.agent.xrootd import wire
from condor_hooks.agent.xrootd.files import CachedFile, NewFile, OpenFile, status_of, succeeded
from condor_hooks.common.text import text_of
from condor_hooks.protocol.messages import FOR_CHECKSUM, FOR_STATUS

_PATIENCE = 5.0  # A client drops a connection that is silent for a minute.
_ABANDONED_AFTER = 10.0  # A client that was told to wait for a second has not come back.
_MAX_REQUEST, _MAX_READ, _CHUNK = 1 << 16, 1 << 30, 1 << 20
_MAX_URL = 4000
_CONFIGURATION = {"readv_iov_max": wire.MAX_VECTOR_ITEMS, "readv_ior_max": wire.MAX_VECTOR_ITEM, "chksum": "0:adler32"}

Extent = Tuple[OpenFile, int, int]  # A file, an offset and a length.
Reply = Sequence[Union[bytes, Extent]]


class Shared:
    """What all of a job's connections have in common."""

    def __init__(self, queue: QueueClient, folder: str, most: int) -> None:
        """Files that the job writes grow in `folder`. It may have `most` files open, and as many slow requests."""
        self.queue, self.folder = queue, folder
        self.files, self.requests = threading.Semaphore(most), threading.Semaphore(most)
        self.new_files: Set[NewFile] = set()  # Those that are open.
        self.closed_files: Set[NewFile] = set()  # Those that are on their way to the storage.
        self.has_ended = threading.Event()


class _Pending:
    """A slow request, whose client is told to wait and then sends it again."""

    def __init__(self, verb: int, arguments: bytes) -> None:
        self.request, self.told = (verb, arguments), math.inf
        self.future: "Future[bytes]" = Future()


class Connection:
    def __init__(self, client: socket.socket, server: str, shared: Shared) -> None:
        """The client takes us for `server`, a host and a port."""
        self._client, self._server, self._shared, self._queue = client, server, shared, shared.queue
        self._reader = client.makefile("rb")
        self._files: Dict[int, OpenFile] = {}
        self._handles = itertools.count(1)
        self._pending: Dict[bytes, _Pending] = {}  # By the ids of their streams.
        self._workers: List[threading.Thread] = []
        self._sending, self._closed = threading.Lock(), threading.Event()

    def serve(self) -> None:
        """Returns when the client has gone, and nothing of its work is left."""
        try:
            with contextlib.suppress(OSError), self._reader:
                if self._receive(len(wire.HANDSHAKE)) == wire.HANDSHAKE:
                    self._send(bytes(2), wire.OK, [struct.pack("!II", wire.VERSION, wire.DATA_SERVER)])
                    while True:
                        self._serve_request(*wire.REQUEST.unpack(self._receive(wire.REQUEST.size)))
        finally:
            self._closed.set()
            self.hang_up()
            for worker in self._workers:
                worker.join()
            for handle in list(self._files):
                self._discard(handle)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._client.shutdown(socket.SHUT_RDWR)

    def _serve_request(self, stream: bytes, verb: int, fields: bytes, length: int) -> None:
        if verb == wire.WRITE:
            self._write(stream, fields, length)
            return
        if length > _MAX_REQUEST:
            raise ConnectionAbortedError
        data = self._receive(length)
        try:
            reply = self._reply(verb, fields, data)
        except OSError as error:
            self._send(stream, wire.ERROR, [wire.error(error)])
            return
        if callable(reply):
            if verb == wire.OPEN:  # When it repeats this, a client drops an option, or by mistake a bit of the mode.
                fields = bytes([fields[2], fields[3] & ~wire.OPEN_REFRESH])
            self._answer_later(stream, _Pending(verb, fields + data), reply)
        else:
            self._send(stream, wire.OK, reply)

    def _reply(self, verb: int, fields: bytes, data: bytes) -> Union[Reply, Callable[[], bytes]]:
        """A function stands for a reply that takes time."""
        handle = struct.unpack_from("!I", fields)[0]
        if verb == wire.READ:
            return [self._extent(*wire.RANGE.unpack(fields))]
        if verb == wire.READ_VECTOR:
            return self._read_vector(data)
        if verb == wire.OPEN:
            return functools.partial(self._open, self._url(data), handle & 0xFFFF, data)
        if verb == wire.CLOSE:
            if isinstance(self._files.get(handle), CachedFile):
                self._discard(handle)
                return []
            return functools.partial(self._store, handle)
        if verb == wire.STAT and not fields[0] & wire.STAT_FILESYSTEM:
            if not data:
                return [self._file(struct.unpack_from("!I", fields, 12)[0]).status()]
            return functools.partial(self._status, self._url(data))
        if verb == wire.QUERY and handle >> 16 == wire.QUERY_CHECKSUM:
            return functools.partial(self._checksum, self._url(data), text_of(data))
        if verb == wire.QUERY and handle >> 16 == wire.QUERY_CONFIGURATION:
            names = text_of(data).strip("\0").split()  # A server answers an unknown name with the name.
            return [wire.text("".join("%s\n" % _CONFIGURATION.get(name, name) for name in names))[:-1]]
        if verb == wire.LOCATE:
            return [wire.text("Sr" + self._server)]
        if verb == wire.PROTOCOL:
            return [struct.pack("!II", wire.VERSION, wire.DATA_SERVER)]
        if verb == wire.LOGIN:
            return [os.urandom(16)]
        if verb in (wire.PING, wire.SYNC, wire.SET, wire.END_SESSION):
            return []
        raise OSError(errno.ENOTSUP, "on this node, files can only be read, examined and written anew")

    def _url(self, data: bytes) -> str:
        """What follows a question mark is advice to a server, which the bridge does not pass on."""
        path = text_of(data.partition(b"\0")[0].partition(b"?")[0])
        if len(path) > _MAX_URL:
            raise OSError(errno.ENAMETOOLONG, "the path is too long")
        return "root://%s//%s" % (self._server, path.lstrip("/"))

    def _file(self, handle: int) -> OpenFile:
        file = self._files.get(handle)
        if file is None:
            raise OSError(errno.EBADF, "the file is not open")
        return file

    def _extent(self, handle: int, offset: int, length: int) -> Extent:
        if length > _MAX_READ:
            raise OSError(errno.EINVAL, "a read may have at most %d bytes" % _MAX_READ)
        file = self._file(handle)
        return file, offset, max(0, min(length, file.size - offset))

    def _read_vector(self, data: bytes) -> Reply:
        if len(data) % wire.VECTOR_ITEM.size or len(data) > wire.MAX_VECTOR_ITEMS * wire.VECTOR_ITEM.size:
            raise OSError(errno.EINVAL, "the list of ranges is malformed or too long")
        parts: List[Union[bytes, Extent]] = []
        for handle, length, offset in wire.VECTOR_ITEM.iter_unpack(data):
            extent = self._extent(handle, offset, length)
            if extent[2] < length or length > wire.MAX_VECTOR_ITEM:
                raise OSError(errno.EINVAL, "a range is too long, or lies past the end of the file")
            parts += [wire.VECTOR_ITEM.pack(handle, length, offset), extent]
        return parts

    def _write(self, stream: bytes, fields: bytes, length: int) -> None:
        handle, offset, _ = wire.RANGE.unpack(fields)
        file, reply = self._files.get(handle), b""
        for start in range(0, length, _CHUNK):
            data = self._receive(min(_CHUNK, length - start))
            try:
                if not isinstance(file, NewFile) or offset >= 1 << 62:
                    raise OSError(errno.EBADF, "the file is not open for writing there")
                file.write(data, offset + start)
            except OSError as error:
                reply = wire.error(error)
        self._send(stream, wire.ERROR if reply else wire.OK, [reply])

    def _open(self, url: str, options: int, asked: bytes) -> bytes:
        shared, is_new = self._shared, options & (wire.OPEN_NEW | wire.OPEN_REPLACE)
        if options & wire.OPEN_TO_CHANGE and not is_new:
            raise OSError(errno.ENOTSUP, "on this node, a file can be replaced but not changed")
        if not shared.files.acquire(blocking=False):
            raise OSError(errno.EMFILE, "the job has too many files open by xrootd")
        file: OpenFile
        try:
            if is_new:
                size = re.search(rb"[?&]oss\.asize=(\d{1,18})", asked)
                may_replace = bool(options & wire.OPEN_REPLACE)
                file = NewFile(self._queue, url, shared.folder, may_replace, int(size[1]) if size else 0, self._wait)
                shared.new_files.add(file)
            else:
                file = CachedFile(self._queue, url, self._wait)
        except BaseException:
            shared.files.release()
            raise
        handle = next(self._handles)
        self._files[handle] = file
        return struct.pack("!I", handle) + (bytes(8) + file.status() if options & wire.OPEN_WITH_STATUS else b"")

    def _store(self, handle: int) -> bytes:
        """This goes on without the client, which need not wait for the answer to its close."""
        file, shared = self._files.pop(handle, None), self._shared
        if not isinstance(file, NewFile):
            raise OSError(errno.EBADF, "the file is not open")
        shared.closed_files.add(file)
        shared.new_files.discard(file)
        try:
            file.store(functools.partial(_wait, shared.has_ended))
        finally:
            file.discard()
            shared.files.release()
            shared.closed_files.discard(file)
            self._queue.wake()
        return b""

    def _discard(self, handle: int) -> None:
        file = self._files.pop(handle, None)
        if file is not None:
            self._shared.new_files.difference_update([file])
            file.discard()
            self._shared.files.release()

    def _status(self, url: str) -> bytes:
        return status_of(succeeded(self._queue.examine(url, FOR_STATUS, self._wait)))

    def _checksum(self, url: str, asked: str) -> bytes:
        if "cks.type=" in asked and "cks.type=adler32" not in asked:
            raise OSError(errno.ENOTSUP, "on this node, the only checksum is adler32")
        known = [file.adler32 for file in list(self._files.values()) if file.url == url and file.adler32]
        digest = known[0] if known else succeeded(self._queue.examine(url, FOR_CHECKSUM, self._wait)).adler32
        return wire.text("adler32 %s" % digest)

    def _answer_later(self, stream: bytes, pending: _Pending, work: Callable[[], bytes]) -> None:
        """A request that comes again gets the result of the same work."""
        self._drop_abandoned(stream, pending)
        if stream not in self._pending:
            if not self._shared.requests.acquire(blocking=False):
                self._tell_to_wait(stream)
                return
            self._pending[stream] = pending
            self._start(functools.partial(self._work, work, pending.future))
        self._pending[stream].told = math.inf
        self._start(functools.partial(self._answer, stream, self._pending[stream]))

    def _drop_abandoned(self, stream: bytes, new: _Pending) -> None:
        """A client whose own time has run out says nothing, and gives the stream's id to a later request."""
        for name, old in list(self._pending.items()):
            is_late = old.request[0] != wire.CLOSE and time.monotonic() > old.told + _ABANDONED_AFTER
            if is_late or (name == stream and old.request != new.request):
                self._pending.pop(name, None)
                if old.request[0] == wire.OPEN:
                    old.future.add_done_callback(self._discard_opened)

    def _discard_opened(self, future: "Future[bytes]") -> None:
        if future.exception() is None:
            self._discard(struct.unpack_from("!I", future.result())[0])

    def _work(self, work: Callable[[], bytes], future: "Future[bytes]") -> None:
        try:
            future.set_result(work())
        except OSError as error:
            future.set_exception(error)
        finally:
            self._shared.requests.release()

    def _answer(self, stream: bytes, pending: _Pending) -> None:
        with contextlib.suppress(OSError):
            try:
                error = pending.future.exception(_PATIENCE)
            except TimeoutError:
                pending.told = time.monotonic()
                self._tell_to_wait(stream)
                return
            if self._pending.get(stream) is not pending:
                return
            self._pending.pop(stream, None)
            if isinstance(error, OSError):
                self._send(stream, wire.ERROR, [wire.error(error)])
            else:
                self._send(stream, wire.OK, [pending.future.result()])

    def _tell_to_wait(self, stream: bytes) -> None:
        self._send(stream, wire.WAIT, [struct.pack("!I", 1), wire.text("the request is in the bridge's queue")])

    def _start(self, function: Callable[[], None]) -> None:
        self._workers = [worker for worker in self._workers if worker.is_alive()]
        worker = threading.Thread(target=function, daemon=True)
        try:
            worker.start()
        except RuntimeError:
            raise ConnectionAbortedError from None
        self._workers.append(worker)

    def _wait(self, seconds: float) -> None:
        _wait(self._closed, seconds)

    def _receive(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise ConnectionResetError
        return data

    def _send(self, stream: bytes, status: int, parts: Reply) -> None:
        """If a file cannot be read, the connection ends. The client then opens the file again."""
        length = sum(len(part) if isinstance(part, bytes) else part[2] for part in parts)
        with self._sending:
            for part in [wire.RESPONSE.pack(stream, status, length), *parts]:
                if isinstance(part, bytes):
                    self._client.sendall(part)
                    continue
                file, offset, left = part
                while left:
                    sent = os.sendfile(self._client.fileno(), file.descriptor, offset, left)
                    if not sent:
                        raise ConnectionAbortedError
                    offset, left = offset + sent, left - sent


def _wait(end: threading.Event, seconds: float) -> None:
    if end.wait(seconds):
        raise ConnectionAbortedError
