"""Gives each of the site's xrootd servers a loopback address of the job's own, to which its /etc/hosts leads."""

import contextlib
import errno
import logging
import os
import socket
import struct
import threading
import time
from typing import Dict, List, Sequence, Set, Tuple

from condor_hooks.agent import processes
from condor_hooks.agent.jobs.queue_client import QueueClient
from condor_hooks.agent.xrootd.connection import Connection, Shared
from condor_hooks.common.files import write_atomically

HOSTS = "/etc/hosts"
_MAX_CONNECTIONS, _MAX_FILES = 200, 600  # Together they stay below the usual limit on descriptors.
_ADDRESS_TRIES = 10


class Endpoint:
    def __init__(self, servers: Sequence[str], queue: QueueClient, folder: str, hosts_file: str) -> None:
        """Each server is a host and a port. Files that the job writes grow in `folder`."""
        self._shared = Shared(queue, folder, _MAX_FILES)
        self._servers: Dict[socket.socket, str] = {}
        self._served: Dict[threading.Thread, Connection] = {}
        ports: Dict[str, List[int]] = {}
        for host, _, port in (server.rpartition(":") for server in servers):
            ports.setdefault(host, []).append(int(port))
        if ports:
            found = {host: self._listen(host, ports[host]) for host in ports}
            addresses = {host: address for host, address in found.items() if address}
            write_atomically(hosts_file, [_hosts_file(addresses)], 0o644)

    @property
    def sockets(self) -> List[socket.socket]:
        return list(self._servers)

    def accept(self, listener: socket.socket) -> None:
        self._served = {thread: served for thread, served in self._served.items() if thread.is_alive()}
        with contextlib.suppress(OSError):
            client, _ = listener.accept()
            client.setblocking(True)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if len(self._served) >= _MAX_CONNECTIONS:
                client.close()
                return
            connection = Connection(client, self._servers[listener], self._shared)
            thread = threading.Thread(target=_serve, args=(client, connection), daemon=True)
            thread.start()
            self._served[thread] = connection

    @property
    def is_storing(self) -> bool:
        return bool(self._shared.closed_files)

    def take_last_closes(self) -> None:
        """A program that has ended may have sent its close just before."""
        deadline = time.monotonic() + 1
        while self._shared.new_files and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        self._shared.has_ended.set()
        for listener in self._servers:
            listener.close()
        for thread, connection in self._served.items():
            connection.hang_up()
            thread.join()

    def _listen(self, host: str, ports: Sequence[int]) -> str:
        problem = OSError(errno.EADDRINUSE, "")
        for _ in range(_ADDRESS_TRIES):
            address = "127.%d.%d.%d" % tuple(1 + byte % 254 for byte in os.urandom(3))
            with contextlib.ExitStack() as opened:
                listeners = {opened.enter_context(socket.socket()): port for port in ports}
                try:
                    for listener, port in listeners.items():
                        listener.bind((address, port))
                        listener.listen(_MAX_CONNECTIONS)
                        listener.setblocking(False)
                except OSError as error:
                    problem = error
                    continue
                opened.pop_all()
            self._servers.update({listener: "%s:%d" % (host, port) for listener, port in listeners.items()})
            return address
        # Most jobs may never use it, so this is no reason to fail them all.
        logging.warning("cannot listen on the node's loopback in the place of %s: %s", host, problem.strerror)
        return ""


def variables() -> Dict[str, str]:
    """nscd would answer from the node's own hosts file. With LOCALDOMAIN set, glibc does not ask it for hosts."""
    if not os.path.exists("/run/nscd/socket"):
        return {}
    with contextlib.suppress(OSError), open("/etc/resolv.conf", encoding="latin-1") as lines:
        searched = [words[1:] for words in map(str.split, lines) if words[:1] in (["search"], ["domain"])]
        return {"LOCALDOMAIN": " ".join(searched[-1] if searched else ())}
    return {"LOCALDOMAIN": ""}


def _hosts_file(addresses: Dict[str, str]) -> bytes:
    """With the second line for each host, a lookup of its IPv6 address does not go on to the DNS."""
    lines = ["%s%s %s" % (prefix, addresses[host], host) for host in addresses for prefix in ("", "::ffff:")]
    with contextlib.suppress(OSError), open(HOSTS, encoding="latin-1") as own:
        for words in (line.partition("#")[0].split() for line in own):
            kept = [word for word in words if word.lower() not in addresses]
            lines += [" ".join(kept)] if kept[1:] else []
    return "".join(line + "\n" for line in lines).encode("latin-1")


def _serve(client: socket.socket, connection: Connection) -> None:
    """All users of the node share its loopback, and the endpoint acts with the job's credential."""
    with client, contextlib.suppress(OSError):
        if not _sockets_at(client.getpeername(), client.getsockname()).isdisjoint(_sockets_of_the_job()):
            connection.serve()
        connection.hang_up()


def _sockets_at(*ends: Tuple[str, int]) -> Set[str]:
    """Those with this own end and this other end. A client's may be an IPv6 socket with a mapped address."""
    own, other = ("%08X:%04X" % (struct.unpack("=I", socket.inet_aton(host))[0], port) for host, port in ends)
    found = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError), open(table) as lines:
            for fields in map(str.split, lines):
                if fields[1].endswith(own) and fields[2].endswith(other) and _is_ipv4(fields[1]):
                    found.add("socket:[%s]" % fields[9])
    return found


def _is_ipv4(end: str) -> bool:
    return end[:-13] in ("", "0" * 16 + "FFFF0000", "0" * 16 + "0000FFFF")


def _sockets_of_the_job() -> Set[str]:
    found = set()
    for folder in ("/proc/%d/fd/" % process.pid for process in processes.ProcessTable().descendants(os.getpid())):
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                with contextlib.suppress(OSError):
                    found.add(os.readlink(folder + name))
    return found
