"""A site's knobs for its services."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from condor_hooks.condor.knobs import (
    BOOLEAN,
    PATH,
    WORDS,
    KnobType,
    count,
    duration,
    knob,
    list_of,
    matching,
    one_of,
    size,
)
from condor_hooks.protocol.tunnel import CVMFS, FRONTIER

T = TypeVar("T")
VIA_LOGIN, VIA_NODE = "login", "node"
ALL, NONE = "all", "none"
_NAME = r"[A-Za-z][A-Za-z0-9_]{0,31}"
_NODE_PORT = count(1024, 65534)


class Target(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Forward(NamedTuple):
    name: str
    port: int  # on the node
    target: Target


class Mirrored(NamedTuple):
    name: str
    source: str


class Repository(NamedTuple):
    name: str
    url: str


def _parts(pattern: str, text: str) -> tuple[str, ...]:
    found = re.fullmatch(pattern, text, re.ASCII)
    if found is None:
        raise ValueError(text)
    return found.groups()


def _target(text: str) -> Target:
    host, port = _parts(r"(\w[\w-]{0,62}(?:\.[\w-]{1,63})*\.?|\[[0-9A-Fa-f:.]+\]):(\d+)", text)
    return Target(host.strip("[]"), count(1, 65535).parse(port))


def _squid(text: str) -> Target:
    return _target(text.removeprefix("http://").removesuffix("/"))


def _forward(text: str) -> Forward:
    name, port, target = _parts(rf"({_NAME})=(\d+):(.+)", text)
    return Forward(name.lower(), _NODE_PORT.parse(port), _target(target))


def _mirrored(text: str) -> Mirrored:
    name, source = _parts(rf"({_NAME})=(/+[^/].*)", text)
    return Mirrored(name.lower(), posixpath.normpath(source))


def _repository(text: str) -> Repository:
    url, name = _parts(r"(https?://[!-~]+/([A-Za-z0-9][\w-]*(?:\.[\w-]+)+))/?", text)
    return Repository(name, url)


def _assignments(kind: KnobType[T], expected: str) -> KnobType[tuple[T, ...]]:
    listed = list_of(kind, expected)
    return KnobType(expected, lambda text: listed.parse(re.sub(r"\s*=\s*", "=", text)))


@dataclass(frozen=True)
class ServiceSettings:
    default_services: tuple[str, ...] = knob(
        list_of(KnobType("", str.lower), f"{ALL}, {NONE}, or a list of services"),
        ALL,
        "What a job without WantServices needs. It starts only where all of that works.",
    )

    squids: tuple[Target, ...] = knob(
        list_of(KnobType("", _squid), "a list of host:port"),
        "",
        "The site's squids, as the bridge reaches them, for the service frontier. If empty, there is none.",
    )
    probe_url: str = knob(
        matching(r"(http://[\w.:-]+(/[!-~]*)?)?", "an http:// URL"),
        "",
        "What a node fetches through the squid before each job. If empty, the squid need only answer.",
    )
    frontier_port: int = knob(
        _NODE_PORT, "3128", "Where jobs find the primary tunnel, on the node's loopback. The backup has the next port."
    )
    forwards: tuple[Forward, ...] = knob(
        _assignments(KnobType("", _forward), "a list of name=nodeport:host:port"),
        "",
        "Other TCP services for the jobs.",
    )
    tunnel_via: str = knob(
        one_of(VIA_LOGIN, VIA_NODE),
        VIA_LOGIN,
        "Where the bridge's tunnels end: on a login host, to which each node logs in, or on each node's own sshd.",
    )
    tunnel_ssh_options: tuple[str, ...] = knob(
        WORDS, "", "Options for ssh from a node to the login host, or from the bridge to a node."
    )
    tunnel_timeout: float = knob(duration(2), "5s", "A tunnel that is silent for this long is replaced.")
    tunnel_budget: int = knob(size("MB", 1), "20GB", "A node whose tunnels carry more in an hour raises an alarm.")

    software_directory: str = knob(
        PATH, "", "Where replicas and mirrors lie on the shared filesystem. If empty, in this bridge's own folder."
    )
    cvmfs_repositories: tuple[Repository, ...] = knob(
        list_of(KnobType("", _repository), "a list of URLs such as http://stratum0.example.org/cvmfs/cms.cern.ch"),
        "",
        "The repositories of which a replica is kept.",
    )
    cvmfs_interval: float = knob(duration(1), "15m", "How often their published revisions are looked at.")
    cvmfs_preload: tuple[str, ...] = knob(
        WORDS, "cvmfs_preload", "That program on the bridge, with options such as -k."
    )
    cvmfs_dirtabs: str = knob(
        PATH, "", "A folder with a dirtab, under the repository's name, for each that is not wanted whole."
    )
    cvmfs_cache: str = knob(PATH, "", "The folder on the bridge that cvmfs_preload fills, as HTCondor's user.")
    cvmfs_cache_mounted: bool = knob(
        BOOLEAN, "false", "Whether that is a mount of cvmfs in SOFTWARE_DIRECTORY, so that nothing need be copied."
    )
    cvmfsexec: str = knob(PATH, "", "The script cvmfsexec on the nodes, beside its dist. It mounts the replicas.")
    cvmfs_tree: str = knob(PATH, "", "Or a folder on the nodes, with unpacked repositories, that jobs see as /cvmfs.")

    mirrors: tuple[Mirrored, ...] = knob(
        _assignments(KnobType("", _mirrored), "a list of name=/path"), "", "Files and folders of the bridge to mirror."
    )
    mirror_interval: float = knob(duration(1), "5m", "How often they are looked at.")

    @property
    def ports(self) -> dict[str, int]:
        """The services that go through the tunnels, each with its port on the node."""
        return {**({FRONTIER: self.frontier_port} if self.squids else {}), **{f.name: f.port for f in self.forwards}}

    @property
    def mounts_cvmfs(self) -> bool:
        return bool(self.cvmfsexec or self.cvmfs_tree)

    @property
    def names(self) -> list[str]:
        copies = [repository.name for repository in self.cvmfs_repositories] + [mirror.name for mirror in self.mirrors]
        return [*self.ports, *[CVMFS] * self.mounts_cvmfs, *copies]

    @property
    def defaults(self) -> list[str]:
        return [name for name in self.names if {ALL, name.lower()} & {*self.default_services}]

    def contradictions(self, has_link: bool) -> Iterator[tuple[str, str]]:
        """Each is a knob, and what is expected of it."""
        names = [ALL, NONE, FRONTIER, CVMFS]
        for name, entries in (("FORWARDS", self.forwards), ("MIRRORS", self.mirrors)):
            for entry in entries:
                if entry.name in names:
                    yield name, f"another name than {entry.name}, which is taken"
                names.append(entry.name)
        if len({repository.name for repository in self.cvmfs_repositories}) < len(self.cvmfs_repositories):
            yield "CVMFS_REPOSITORIES", "each repository once"
        frontier = [self.frontier_port, self.frontier_port + 1] if self.squids else []
        for port, times in collections.Counter([*frontier, *(forward.port for forward in self.forwards)]).items():
            if times > 1:
                yield "FORWARDS", f"another port on the node than {port}, which is taken"
        if {*self.default_services} - {ALL, NONE, *map(str.lower, self.names)}:
            yield "DEFAULT_SERVICES", f"{ALL}, {NONE}, or some of this site's: {', '.join(self.names) or 'it has none'}"
        if self.ports and not has_link:
            yield "LOGIN_HOSTS", "a host, since the tunnels use SSH"
        if self.cvmfs_repositories and not self.cvmfs_cache:
            yield "CVMFS_CACHE", "a folder with room for CVMFS_REPOSITORIES"
        if self.cvmfsexec and self.cvmfs_tree:
            yield "CVMFS_TREE", "only one of CVMFSEXEC and CVMFS_TREE"
        if self.cvmfsexec and not self.cvmfs_repositories:
            yield "CVMFS_REPOSITORIES", "the repositories that CVMFSEXEC mounts"
