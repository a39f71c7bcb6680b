"""Compares a node type's knobs with what its nodes have, by the batch system's word or a node's own. It does no I/O."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from condor_hooks.backends import NodeGroup, Partition
from condor_hooks.check import DOUBTFUL, FAILED, Finding
from condor_hooks.config.settings import Site
from condor_hooks.protocol.messages import usable
from condor_hooks.provision.settings import NodeType

_LEAST_MB = 100  # A node or a slot with less was meant in GB.
_DATA_SHEET = 1.1  # The memory that a node is sold with exceeds what jobs can have by up to this factor.
_UNIT = "; a plain number is in MB"


def units(site: Site, node_type: NodeType) -> Iterator[Finding]:
    """What is wrong on any node."""
    for name, size in (("NODE_MEMORY", node_type.node_memory), ("MEMORY", node_type.memory)):
        if 0 < size < _LEAST_MB << 20:
            knob = site.own_knob(node_type, name)
            text = f"{knob} is {size / 2**20:g} MB, in which no job runs{_UNIT}"
            yield Finding(FAILED, "memory", text, f"{knob} = {size / 2**20:g}GB")


def cores(site: Site, node_type: NodeType, groups: Sequence[NodeGroup], source: str) -> Iterator[Finding]:
    """`source` begins a sentence, as "Slurm's nodes have" does."""
    given, knob = node_type.node_cpus, site.own_knob(node_type, "NODE_CPUS")
    known = [group for group in groups if group.cpus]
    if known and all(given != group.cpus for group in known):
        real = known[0].cpus
        is_physical = any(given * group.threads_per_core == group.cpus for group in known)
        is_meant = is_physical or node_type.cpus == given or site.batch_system == "local"
        verdict = DOUBTFUL if is_meant else FAILED
        effect = "too many allocations" if given < real else "too few allocations"
        text = f"{knob} is {given}, but {source} {_either([group.cpus for group in known])} cores"
        yield Finding(verdict, "cores", f"{text}, so the bridge would plan {effect}", f"{knob} = {real}")


def memory(site: Site, node_type: NodeType, groups: Sequence[NodeGroup], source: str) -> Iterator[Finding]:
    given, knob = node_type.node_memory >> 20, site.own_knob(node_type, "NODE_MEMORY")
    sizes = [group.memory_mb for group in groups if group.memory_mb]
    if not sizes:
        yield from units(site, node_type)
        return
    text, change = f"{knob} is {given} MB, but {source} {_either(sizes)} MB", f"{knob} = {sizes[0]}"
    is_meant = given >= _LEAST_MB and (node_type.memory == node_type.node_memory or site.batch_system == "local")
    if given > max(sizes):
        verdict = FAILED if given > _DATA_SHEET * max(sizes) else DOUBTFUL
        yield Finding(verdict, "memory", f"{text}, so jobs that fit no node would bring allocations", change)
    elif given < 0.75 * min(sizes):
        verdict = FAILED if given < min(sizes) / 4 and not is_meant else DOUBTFUL
        hint = _UNIT if given < min(sizes) / 500 else ""
        yield Finding(verdict, "memory", f"{text}, so larger jobs would bring no allocation{hint}", change)
    knob, advertised = site.own_knob(node_type, "MEMORY"), node_type.memory >> 20
    if node_type.memory and not min(sizes) / 500 < advertised <= max(sizes) * 4:
        text = f"{knob} makes a slot advertise {advertised} MB, but {source} {_either(sizes)} MB{_UNIT}"
        yield Finding(FAILED, "memory", text, f"{knob} = 0")


def gpus(site: Site, node_type: NodeType, groups: Sequence[NodeGroup], source: str, sure: bool) -> Iterator[Finding]:
    """Unless the source is `sure`, a node may have GPUs that it does not count."""
    given, knob = node_type.node_gpus, site.own_knob(node_type, "NODE_GPUS")
    counts = [group.gpus for group in groups]
    if counts and not min(counts) <= given <= max(counts):
        real = max(counts) if given > max(counts) else min(counts)
        verdict = FAILED if given > real and (sure or real) else DOUBTFUL
        yield Finding(verdict, "GPUs", f"{knob} is {given}, but {source} {_either(counts)} GPUs", f"{knob} = {real}")


def of_partition(
    site: Site, node_type: NodeType, partition: Partition, asks_for_memory: bool = True
) -> Iterator[Finding]:
    """Unless the bridge `asks_for_memory`, the site's own options do."""
    groups, source = partition.groups, f"the nodes of {partition.name or 'the default queue'} have"
    yield from cores(site, node_type, groups, source)
    given, default = node_type.node_memory >> 20, partition.default_memory_mb
    # An allocation may get only a part of a node's memory: what the options ask for, or the default.
    is_part = (not asks_for_memory or 0.75 * default <= given <= default) and given >= _LEAST_MB
    if not (is_part and all(given <= group.memory_mb for group in groups) and not node_type.memory):
        yield from memory(site, node_type, groups, source)
    yield from gpus(site, node_type, groups, source, sure=site.batch_system == "slurm")
    if 0 < (count := sum(group.count for group in groups)) < node_type.nodes:
        knob = site.own_knob(node_type, "NODES")
        yield Finding(FAILED, "nodes", f"{knob} is {node_type.nodes}, but only {count} nodes fit", f"{knob} = {count}")
    if 0 < (limit := partition.max_seconds) < node_type.lifetime:
        knob, change = site.own_knob(node_type, "LIFETIME"), f"{site.own_knob(node_type, 'LIFETIME')} = {_time(limit)}"
        if node_type.drain_period >= usable(limit) / 2:
            change += f"\n{site.own_knob(node_type, 'DRAIN_PERIOD')} = {_time(limit / 12 // 60 * 60)}"
        # A QOS or a reservation can lift a partition's limit.
        is_liftable = any(word.startswith(("--qos", "-q", "--reservation")) for word in node_type.submit_options)
        text = f"{knob} is {_time(node_type.lifetime)}, but the time limit of {partition.name} is {_time(limit)}"
        yield Finding(DOUBTFUL if is_liftable and site.batch_system == "slurm" else FAILED, "lifetime", text, change)


def corrected(node_type: NodeType, partition: Partition | None, findings: Sequence[Finding]) -> NodeType:
    """The node type without the mistakes that have been named, so that they hide no others."""
    wrong = {finding.subject for finding in findings if finding.verdict == FAILED}
    if partition is None or not partition.groups:
        is_tiny = node_type.node_memory < _LEAST_MB << 20
        return dataclasses.replace(node_type, node_memory=node_type.node_memory << 10 * is_tiny)
    usual, groups = partition.groups[0], partition.groups
    is_too_large = 0 < max(group.memory_mb for group in groups) < node_type.node_memory >> 20
    return dataclasses.replace(
        node_type,
        node_cpus=usual.cpus if "cores" in wrong else node_type.node_cpus,
        node_memory=usual.memory_mb << 20 if "memory" in wrong or is_too_large else node_type.node_memory,
        node_gpus=max(group.gpus for group in groups) if "GPUs" in wrong else node_type.node_gpus,
        nodes=1 if "nodes" in wrong else node_type.nodes,
        lifetime=partition.max_seconds if "lifetime" in wrong else node_type.lifetime,
    )


def _either(numbers: Sequence[int]) -> str:
    return " or ".join(map(str, dict.fromkeys(numbers)))


def _time(seconds: float) -> str:
    """As a knob takes it."""
    return next(
        f"{seconds / size:.0f}{unit}" for size, unit in ((3600, "h"), (60, "m"), (1, "s")) if not round(seconds) % size
    )
