"""The nodes and partitions of the Slurm behind a CE, as this host's own scontrol describes them."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.routing import jobs

_BLAH_CONFIG = "/etc/blah.config"
_TIMEOUT = 30
_ARCHITECTURES = {
    "X86_64": ("x86_64", "amd64", "x86"),
    "aarch64": ("aarch64", "arm64", "arm"),
    "ppc64le": ("ppc64le", "ppc64el", "power9"),
}


@dataclass(frozen=True)
class Node:
    name: str
    partitions: frozenset[str]
    features: frozenset[str] = frozenset()
    gpu_types: frozenset[str] = frozenset()  # a GPU without a type is ""
    kernel_arch: str = ""  # Slurm knows it only once the node has been up.

    def arch_features(self, arch: str) -> set[str]:
        return {feature for feature in self.features if feature.lower() in _ARCHITECTURES[arch]}

    def has_arch(self, arch: str) -> bool:
        """A feature that names an architecture counts for more than the node's kernel."""
        if any(map(self.arch_features, _ARCHITECTURES)):
            return bool(self.arch_features(arch))
        return self.kernel_arch.lower() == arch.lower()

    def meets(self, constraint: str) -> bool:
        test = re.sub(r"[^&|()]+", lambda name: str(name[0] in self.features), constraint)
        return jobs.satisfies(jobs.minimal_job(), re.sub(r"[&|]", r"\g<0>\g<0>", test))


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]
    default_partition: str

    def members(self, *partitions: str) -> set[Node]:
        return {node for node in self.nodes if node.partitions.intersection(partitions)}


def describe() -> Cluster:
    return parse(_scontrol("nodes"), _scontrol("partitions"))


def parse(nodes: str, partitions: str) -> Cluster:
    """From `scontrol --oneliner show`. A node's state plays no part, so that a node that is down changes no route."""
    defaults = [fields["PartitionName"] for fields in _records(partitions) if fields.get("Default") == "YES"]
    described = (
        Node(
            fields["NodeName"],
            _items(fields.get("Partitions", "")),
            _items(fields.get("AvailableFeatures", "")),
            frozenset(re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?\d", fields.get("Gres", ""))),
            fields.get("Arch", ""),
        )
        for fields in _records(nodes)
        if "NodeName" in fields
    )
    return Cluster(tuple(node for node in described if node.partitions), "".join(defaults[:1]))


def _records(text: str) -> list[dict[str, str]]:
    # The first value of a name counts, since a node's free text, such as its Reason, comes last.
    return [dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line))) for line in text.splitlines()]


def _items(text: str) -> frozenset[str]:
    return frozenset(text.split(",")) - {"", "(null)"}


def _scontrol(what: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SCONTROL_")}
    with contextlib.suppress(OSError):
        for folder in re.findall(r"(?m)^slurm_binpath=[\"']?(/[^\s\"']*)", Path(_BLAH_CONFIG).read_text("latin-1")):
            environment["PATH"] = f"{environment.get('PATH', os.defpath)}:{folder}"
    argv = ["scontrol", "--all", "--oneliner", "show", what]
    try:
        done = subprocess.run(argv, env=environment, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise Error(f"scontrol got no answer in {_TIMEOUT} s") from None
    except OSError as error:
        raise Error(f"cannot run scontrol: {error.strerror}") from None
    if done.returncode:
        raise Error(f"scontrol failed: {' '.join((done.stderr or done.stdout).split())[-200:]}")
    return done.stdout
