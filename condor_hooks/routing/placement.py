"""Where in a batch system each route's jobs go, and what its gates keep from all other jobs. This does no I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from condor_hooks.common.errors import Error
from condor_hooks.routing.settings import Route
from condor_hooks.routing.slurm import Cluster, Node


@dataclass(frozen=True)
class Batch:
    """The batch system behind the router, as the site's own routes show it."""

    system: str
    grid_resource: str
    default_partition: str = ""  # where the site's own route sends a job that names none


@dataclass(frozen=True)
class Placement:
    partition: str = ""
    constraint: str = ""
    gpu_type: str = ""
    excluded: tuple[str, ...] = ()  # nodes

    def options(self) -> str:
        """What the blahp has no attribute for, as options of sbatch."""
        values = {"constraint": self.constraint, "exclude": ",".join(self.excluded)}
        return " ".join(f"--{name}={value}" for name, value in values.items() if value)


@dataclass(frozen=True)
class Plan:
    batch: Batch
    placements: Mapping[str, Placement]  # by the route's name
    reserved: Mapping[str, tuple[str, ...]]  # the partitions that each gated route has to itself
    others: Placement  # what holds for the jobs on the site's own routes
    from_slurm: bool
    problems: Sequence[str] = ()


@dataclass
class _Choice:
    """A route's nodes, and how a job can ask for them."""

    nodes: set[Node]
    features: list[str] = field(default_factory=list)
    gpu_type: str = ""
    problem: str = ""


def plan(routes: Sequence[Route], batch: Batch, cluster: Cluster | None) -> Plan:
    """`cluster` is None if the batch system is not Slurm, or cannot be asked."""
    gated = [route for route in routes if route.gated]
    if cluster is None:
        placements = {route.name: _by_knobs(route, batch) for route in routes}
        found = Plan(batch, placements, {route.name: route.partition for route in gated}, Placement(), False)
    else:
        found = _by_nodes(routes, batch, cluster)
    default = batch.default_partition or (cluster.default_partition if cluster else "")
    for route in (route for route in gated if default in found.reserved[route.name]):
        raise Error(
            f"the route {route.name} would close {default}, where all other jobs go:"
            f" narrow the route, or set {route.prefix()}GATE = false"
        )
    return found


def _by_knobs(route: Route, batch: Batch) -> Placement:
    if not route.partition and (batch.system != "slurm" or route.gated):
        raise Error(
            f"{route.prefix()}PARTITION is not set: expected the {batch.system} queue of the route's machines,"
            " since they cannot be looked up"
        )
    if batch.system != "slurm":
        if route.constraint:
            raise Error(f"{route.prefix()}CONSTRAINT = {route.constraint!r}: expected nothing, since it is for Slurm")
        if len(route.partition) > 1:
            raise Error(f"{route.prefix()}PARTITION = {','.join(route.partition)!r}: expected one {batch.system} queue")
        return Placement(route.partition[0])
    constraint = route.constraint or ("" if route.partition else route.arch.lower())
    gpu_type = route.gpu_model.lower().replace(" ", "_")
    return Placement(",".join(route.partition) or batch.default_partition, constraint, gpu_type)


def _by_nodes(routes: Sequence[Route], batch: Batch, cluster: Cluster) -> Plan:
    choices = {route.name: _choose(route, cluster) for route in routes}
    gated = [route for route in routes if route.gated]
    # A route that names only partitions reserves these, and leaves their nodes to any other partition.
    nodes = {route.name: choices[route.name].nodes if _names_hardware(route) else set() for route in gated}
    reserved = {route.name: _reserved(route, nodes[route.name], cluster) for route in gated}
    placements = {}
    for route in routes:
        gates = [other.name for other in gated if not route.passes_gate_of(other)]
        closed = {name for gate in gates for name in reserved[gate]}
        choice = choices[route.name]
        if not choice.nodes:  # Slurm will refuse its jobs, and they are held with that reason.
            placements[route.name] = _by_knobs(replace(route, gate=False), batch)
            continue
        guarded = {node for gate in gates for node in nodes[gate]}
        choice.nodes = choice.nodes - guarded
        partitions = route.partition or _partitions(route, choice.nodes, closed, batch, cluster)
        if not (choice.nodes and partitions) or closed.intersection(partitions):
            raise Error(
                f"the route {route.name} leads to machines that the gate of {' or '.join(gates)} closes to it:"
                " narrow it, or set that route's GATE to false"
            )
        placements[route.name] = _place(route, choice, partitions, cluster.members(*partitions), guarded)
    closed = {name for names in reserved.values() for name in names}
    reachable = (node for members in nodes.values() for node in members if node.partitions - closed)
    problems = [choice.problem for choice in choices.values() if choice.problem]
    return Plan(batch, placements, reserved, Placement(excluded=_names(reachable)), True, problems)


def _names_hardware(route: Route) -> bool:
    return bool(route.arch or route.gpu_model or route.constraint)


def _reserved(route: Route, nodes: set[Node], cluster: Cluster) -> tuple[str, ...]:
    if not nodes:
        return route.partition
    return tuple(sorted({name for node in nodes for name in node.partitions if cluster.members(name) <= nodes}))


def _choose(route: Route, cluster: Cluster) -> _Choice:
    def lacking(knob: str, value: str, advice: str) -> str:
        place = f" in {','.join(route.partition)}" if route.partition else ""
        return f"{route.prefix()}{knob} = {value!r}: Slurm has no such node{place}. {advice}"

    for name in (name for name in route.partition if not cluster.members(name)):
        known = ", ".join(sorted({name for node in cluster.nodes for name in node.partitions}))
        return _Choice(set(), problem=f"{route.prefix()}PARTITION names {name}, but Slurm has nodes only in {known}")
    choice = _Choice(cluster.members(*route.partition) if route.partition else set(cluster.nodes))
    # What the administrator has named is used even where Slurm does not confirm the hardware.
    is_named = bool(route.partition or route.constraint)
    if route.constraint:
        choice.nodes = {node for node in choice.nodes if node.meets(route.constraint)}
        if not choice.nodes:
            return _Choice(set(), problem=lacking("CONSTRAINT", route.constraint, "`sinfo -o %f` lists the features"))
    if route.arch:
        fitting = {node for node in choice.nodes if node.has_arch(route.arch)}
        if fitting:
            choice.features += _common(node.arch_features(route.arch) for node in fitting)
        elif not route.constraint:
            choice.problem = lacking("ARCH", route.arch, f"Give the route's nodes the feature {route.arch}")
        choice.nodes = fitting or (choice.nodes if is_named else set())
    if route.gpu_model and choice.nodes and not _choose_gpus(route.gpu_model, choice):
        untyped = {node for node in choice.nodes if node.gpu_types == {""}}
        choice.nodes = untyped if is_named else set()
        if not choice.nodes:
            advice = "Name a type or a feature that `sinfo -o '%G %f'` lists, or set PARTITION for GPUs without a type"
            choice.problem = lacking("GPU_MODEL", route.gpu_model, advice)
    return choice


def _choose_gpus(model: str, choice: _Choice) -> bool:
    """Narrow the choice to the nodes whose GPUs' type names the model, or else one of whose features does."""
    if types := _naming(model, {name for node in choice.nodes for name in node.gpu_types}):
        # A job can name only one type. Without one, it may get any GPU of its node.
        uniform = {node for node in choice.nodes if node.gpu_types and node.gpu_types <= types}
        choice.gpu_type = "" if uniform and len(types) > 1 else min(types)
        typed = {node for node in choice.nodes if choice.gpu_type in node.gpu_types}
        choice.nodes = typed if choice.gpu_type else uniform
        return True
    with_gpus = {node for node in choice.nodes if node.gpu_types}
    if features := _naming(model, {name for node in with_gpus for name in node.features}):
        choice.nodes = {node for node in with_gpus if node.features & features}
        choice.features += _common(node.features & features for node in choice.nodes)
    return bool(features)


def _naming(model: str, names: set[str]) -> set[str]:
    """As for an HTCondor pool, only whole words match. A slice of a GPU, as in a100_1g.5gb, must be asked for."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", text.lower())) - {"nvidia", "tesla"} or {text.lower()}

    def is_slice(text: str) -> bool:
        return bool(re.search(r"\dg\.\d+gb", text, re.IGNORECASE))

    return {name for name in names if words(model) <= words(name) and is_slice(name) == is_slice(model)}


def _common(features: Iterable[Iterable[str]]) -> list[str]:
    return sorted(set.intersection(*map(set, features)))[:1]


def _partitions(route: Route, nodes: set[Node], closed: set[str], batch: Batch, cluster: Cluster) -> tuple[str, ...]:
    """Partitions differ in their rules and priorities, so the choice among several is the administrator's."""
    names = sorted({name for node in nodes for name in node.partitions} - closed)
    if (default := batch.default_partition or cluster.default_partition) in names:
        return (default,)
    names = [name for name in names if cluster.members(name) <= nodes] or names
    if len(names) > 1:
        raise Error(f"{route.prefix()}PARTITION is not set: expected one or more of {', '.join(names)}")
    return tuple(names)


def _place(
    route: Route, choice: _Choice, partitions: Sequence[str], members: set[Node], guarded: set[Node]
) -> Placement:
    constraint = route.constraint or "&".join(choice.features)
    reachable = {node for node in members if not constraint or node.meets(constraint)}
    if route.gpu_model:
        # A job has ways to change its --gres, so that option keeps it from no guarded node.
        typed = {node for node in reachable if choice.gpu_type in node.gpu_types}
        reachable &= guarded | (typed if choice.gpu_type else {node for node in reachable if node.gpu_types})
    return Placement(",".join(partitions), constraint, choice.gpu_type, _names(reachable - choice.nodes))


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(sorted({node.name for node in nodes}))
