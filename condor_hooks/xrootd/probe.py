"""Checks that each service which the knobs name answers, and is the right kind of service."""

from __future__ import annotations

import fnmatch
import os
import re
import socket
import struct
import subprocess
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from condor_hooks.common.errors import Error, os_errors_as
from condor_hooks.xrootd import host, region
from condor_hooks.xrootd.settings import NAMESPACE, PREFIX, Address, Settings, Storage, cmsd_address

T = TypeVar("T")
_TIMEOUT = 10
# xrootd's handshake needs no credentials. Its answer has a stream id, a status, a length, a version and a server type.
_HANDSHAKE = struct.pack("!5i", 0, 0, 0, 4, 2012)
_ANSWER = struct.Struct("!HHiii")
_REDIRECTOR_TYPE = 0
_NOT_FOUND = "[3011]"


class ProbeResult(NamedTuple):
    knob: str
    value: str
    text: str
    wrong: bool = False

    def __str__(self) -> str:
        return f"{PREFIX}{self.knob} = {self.value!r}: {self.text}"


def offline(settings: Settings, config: Mapping[str, str]) -> list[str]:
    """The problems that can be found without connecting to any service."""
    problems = [str(result) for result in unknown_hosts(settings)]
    if host.runs_redirector(config):
        problems += [*host.problems(settings), *host.account_problems(settings, config)]
        try:
            region.redirector(settings)
        except Error as error:
            problems.append(str(error))
    return problems


def unknown_hosts(settings: Settings) -> Iterator[ProbeResult]:
    servers = {
        "LOCAL_STORAGE": settings.local_storage.server if settings.local_storage else None,
        "REDIRECTOR": settings.redirector,
        "FEDERATION": settings.federation,
        "FEDERATION_CMSD": cmsd_address(settings.federation_cmsd) if settings.federation_cmsd else None,
    }
    named = [(knob, server.host) for knob, server in servers.items() if server]
    for knob, name in named + [("SERVERS", server) for server in settings.servers if "*" not in server]:
        if not host.addresses(name):
            yield ProbeResult(knob, name, "expected a host name that resolves", wrong=True)


def services(settings: Settings) -> Iterator[ProbeResult]:
    if local := settings.local_storage:
        yield _probe("LOCAL_STORAGE", local, _storage, local)
    yield (redirector := _probe("REDIRECTOR", settings.redirector, _redirector, settings.redirector))
    yield _probe("CMSD_PORT", settings.cmsd_port, _cmsd, Address(settings.redirector.host, settings.cmsd_port))
    if settings.servers and not redirector.wrong:
        yield from _members(settings)
    yield _probe("FEDERATION", settings.federation, _redirector, settings.federation)
    if settings.federation_cmsd:
        yield _probe("FEDERATION_CMSD", settings.federation_cmsd, _cmsd, cmsd_address(settings.federation_cmsd))


def _probe(knob: str, value: object, check: Callable[[T], str], service: T) -> ProbeResult:
    try:
        return ProbeResult(knob, str(value), check(service))
    except Error as error:
        return ProbeResult(knob, str(value), str(error), wrong=True)


def _redirector(address: Address) -> str:
    if _server_type(address) != _REDIRECTOR_TYPE:
        raise Error("expected a redirector, but this is a data server")
    return "a redirector answers"


def _storage(storage: Storage) -> str:
    path = storage.folder + NAMESPACE
    if storage.server is None:
        if not os.path.isdir(path):
            raise Error(f"expected the folder {path} on this host")
        return f"{path} is there"
    _server_type(storage.server)
    done = _xrdfs(storage.server, "stat", path)
    # Error 3010 is both for a path that is not exported and for a reader without the right.
    if _NOT_FOUND in done.stderr or "is disallowed" in done.stderr:
        raise Error(f"expected a server that has and exports {path}")
    return f"it answers, but {path} is not checked: {_last_error(done)}" if done.returncode else f"{path} is there"


def _cmsd(address: Address) -> str:
    """A cmsd says nothing to a host that may not join it, so an open port is all that can be seen."""
    with os_errors_as(f"expected a cmsd at {address}"):
        socket.create_connection(address, _TIMEOUT).close()
    return "the port is open"


def _members(settings: Settings) -> Iterator[ProbeResult]:
    done = _xrdfs(settings.redirector, "locate", "*")
    if done.returncode and _NOT_FOUND not in done.stderr:
        yield ProbeResult("SERVERS", ", ".join(settings.servers), f"not checked: {_last_error(done)}")
        return
    joined = {address: socket.getfqdn(address) for address in located(done.stdout)}
    for server in settings.servers:
        own = set() if "*" in server else host.addresses(server)
        found = [
            name for address, name in joined.items() if address in own or fnmatch.fnmatch(name.lower(), server.lower())
        ]
        text = f"joined: {', '.join(found)}" if found else "expected a server that has joined: see its cmsd's log"
        yield ProbeResult("SERVERS", server, text, wrong=not found)


def located(listing: str) -> list[str]:
    """The addresses that `xrdfs locate` prints, as [IPv6] or [::IPv4]. A server that has rejoined may lack its port."""
    return re.findall(r"^\[(?:::(?=\d+\.))?(\S+)\]", listing, re.MULTILINE)


def _server_type(address: Address) -> int:
    with os_errors_as(f"expected xrootd at {address}"), socket.create_connection(address, _TIMEOUT) as link:
        link.sendall(_HANDSHAKE)
        with link.makefile("rb") as answers:
            answer = answers.read(_ANSWER.size)
    if len(answer) != _ANSWER.size or _ANSWER.unpack(answer)[:3] != (0, 0, 8):
        raise Error(f"expected xrootd at {address}, but another service has that port")
    return int(_ANSWER.unpack(answer)[4])


def _xrdfs(server: Address, *request: str) -> subprocess.CompletedProcess[str]:
    argv = ["xrdfs", str(server), *request]
    try:
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(argv, 1, "", f"xrdfs got no answer in {_TIMEOUT} s")
    except OSError:
        return subprocess.CompletedProcess(argv, 1, "", "install xrootd-client, for xrdfs")


def _last_error(done: subprocess.CompletedProcess[str]) -> str:
    return done.stderr.strip().rpartition("\n")[2][:200]
