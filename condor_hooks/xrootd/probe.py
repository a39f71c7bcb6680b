"""Asks each service that the knobs name whether it is there, and is what they take it for."""

from __future__ import annotations

import fnmatch
import os
import re
import socket
import struct
import subprocess
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from condor_hooks.common.errors import Error
from condor_hooks.xrootd import host, region
from condor_hooks.xrootd.settings import NAMESPACE, PREFIX, Address, Settings, Storage, cmsd_address

_TIMEOUT = 10
# The protocol's opening, which needs no credentials, and its answer: stream, status, length, version and kind.
_HANDSHAKE = struct.pack("!5i", 0, 0, 0, 4, 2012)
_ANSWER = struct.Struct("!HHiii")
_REDIRECTOR_KIND = 0
_NOT_FOUND = "[3011]"


@dataclass(frozen=True)
class Finding:
    knob: str
    value: str
    text: str
    wrong: bool = False

    def __str__(self) -> str:
        return f"{PREFIX}{self.knob} = {self.value!r}: {self.text}"


def offline(settings: Settings, config: Mapping[str, str]) -> list[str]:
    """What is wrong even before any service is asked."""
    problems = [str(finding) for finding in unknown_hosts(settings)]
    if host.runs_redirector(config):
        problems += [*host.problems(settings), *host.account_problems(settings, config)]
        try:
            region.redirector(settings)
        except Error as error:
            problems.append(str(error))
    return problems


def unknown_hosts(settings: Settings) -> Iterator[Finding]:
    servers = {
        "LOCAL_STORAGE": settings.local_storage.server if settings.local_storage else None,
        "REDIRECTOR": settings.redirector,
        "FEDERATION": settings.federation,
        "FEDERATION_CMSD": cmsd_address(settings.federation_cmsd) if settings.federation_cmsd else None,
    }
    named = [(knob, server.host) for knob, server in servers.items() if server]
    for knob, name in named + [("SERVERS", server) for server in settings.servers if "*" not in server]:
        if not host.addresses(name):
            yield Finding(knob, name, "expected a host name that resolves", wrong=True)


def services(settings: Settings) -> Iterator[Finding]:
    if local := settings.local_storage:
        yield _finding("LOCAL_STORAGE", local, lambda: _storage(local))
    redirector = _finding("REDIRECTOR", settings.redirector, lambda: _redirector(settings.redirector))
    yield redirector
    yield _finding(
        "CMSD_PORT", settings.cmsd_port, lambda: _cmsd(Address(settings.redirector.host, settings.cmsd_port))
    )
    if settings.servers and not redirector.wrong:
        yield from _members(settings)
    yield _finding("FEDERATION", settings.federation, lambda: _redirector(settings.federation))
    if settings.federation_cmsd:
        yield _finding(
            "FEDERATION_CMSD", settings.federation_cmsd, lambda: _cmsd(cmsd_address(settings.federation_cmsd))
        )


def _finding(knob: str, value: object, ask: Callable[[], str]) -> Finding:
    try:
        return Finding(knob, str(value), ask())
    except Error as error:
        return Finding(knob, str(value), str(error), wrong=True)


def _redirector(address: Address) -> str:
    if _kind(address) != _REDIRECTOR_KIND:
        raise Error("expected a redirector, but this is a data server")
    return "a redirector answers"


def _storage(storage: Storage) -> str:
    path = storage.folder + NAMESPACE
    if storage.server is None:
        if not os.path.isdir(path):
            raise Error(f"expected the folder {path} on this host")
        return f"{path} is there"
    _kind(storage.server)
    done = _xrdfs(storage.server, "stat", path)
    # Error 3010 is both for a path that is not exported and for a reader without the right.
    if _NOT_FOUND in done.stderr or "is disallowed" in done.stderr:
        raise Error(f"expected a server that has and exports {path}")
    return f"it answers, but {path} is not checked: {_said(done)}" if done.returncode else f"{path} is there"


def _cmsd(address: Address) -> str:
    """A cmsd says nothing to a host that may not join it, so an open port is all that can be seen."""
    try:
        socket.create_connection((address.host, address.port), _TIMEOUT).close()
    except OSError as error:
        raise Error(f"expected a cmsd at {address}: {error.strerror or error}") from None
    return "the port is open"


def _members(settings: Settings) -> Iterator[Finding]:
    done = _xrdfs(settings.redirector, "locate", "*")
    if done.returncode and _NOT_FOUND not in done.stderr:
        yield Finding("SERVERS", ", ".join(settings.servers), f"not checked: {_said(done)}")
        return
    joined = {address: socket.getfqdn(address) for address in located(done.stdout)}
    for server in settings.servers:
        own = set() if "*" in server else host.addresses(server)
        found = [
            name for address, name in joined.items() if address in own or fnmatch.fnmatch(name.lower(), server.lower())
        ]
        text = f"joined: {', '.join(found)}" if found else "expected a server that has joined: see its cmsd's log"
        yield Finding("SERVERS", server, text, wrong=not found)


def located(listing: str) -> list[str]:
    """The addresses that `xrdfs locate` prints, as [IPv6] or [::IPv4]. A server that has rejoined may lack its port."""
    return re.findall(r"^\[(?:::(?=\d+\.))?(\S+)\]", listing, re.MULTILINE)


def _kind(address: Address) -> int:
    try:
        with socket.create_connection((address.host, address.port), _TIMEOUT) as link, link.makefile("rb") as answers:
            link.sendall(_HANDSHAKE)
            answer = answers.read(_ANSWER.size)
    except OSError as error:
        raise Error(f"expected xrootd at {address}: {error.strerror or error}") from None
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


def _said(done: subprocess.CompletedProcess[str]) -> str:
    return done.stderr.strip().rpartition("\n")[2][:200]
