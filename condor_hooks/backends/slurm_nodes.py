"""What Slurm says of its nodes and reservations."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from condor_hooks.backends import AllocationRequest, Downtime, NodeGroup, Partition, slurm_options
from condor_hooks.backends.commands import Commands
from condor_hooks.backends.nodes import YEAR, Reservation, blocking, fitting, grouped
from condor_hooks.common.durations import parse_duration

_FORMAT = "node@%N@%P@%c@%Z@%m@%G@%f@%T@%l@end"
_ROW = re.compile(r"node@(\S+?)@(\S+?)@(\d+)\+?@(\d+)\+?@(\d+)\+?@(.*?)@(.*?)@(.*?)@(\S*?)@end")
_OUT_OF_SERVICE = re.compile("down|drain|fail|future|inval")
_VARIABLES = {"partition": "SBATCH_PARTITION", "constraint": "SBATCH_CONSTRAINT", "reservation": "SBATCH_RESERVATION"}


@dataclass(frozen=True)
class _Node:
    cluster: str
    partition: str
    shape: NodeGroup
    in_service: bool
    max_seconds: float


def partition(run: Commands, request: AllocationRequest) -> Partition | None:
    nodes = _nodes(run, request)
    if nodes is None:
        return None
    if not nodes:
        return Partition(_options(run, request).get("partition", ""), [])
    first, limits = next(iter(nodes.values())), {node.max_seconds for node in nodes.values()}
    return Partition(
        ",".join(sorted({node.partition for node in nodes.values()})),
        grouped(node.shape for node in nodes.values()),
        max(limits) if all(limits) else 0.0,
        _default_memory(run, first),
    )


def downtimes(run: Commands, request: AllocationRequest) -> list[Downtime] | None:
    """A job can use only the reservation that it names, or a magnetic one, whoever has the right to others."""
    own = _options(run, request).get("reservation", "").split(",")
    user = run.environment.get("USER")
    reservations, ends = [], []
    for cluster in request.cluster.split(","):
        output = run.optional("scontrol", *on(cluster), "--oneliner", "show", "reservation")
        if output is None:
            return None
        for fields in map(fields_of, re.findall(r"ReservationName=.*", output)):
            name, start, end = (fields.get(key, "") for key in ("ReservationName", "StartTime", "EndTime"))
            if not (start.isdigit() and end.isdigit()):
                return None
            flags = fields.get("Flags", "").split(",")
            if name in own:
                ends.append(Downtime(f"the end of {name}", int(end), int(end) + YEAR) if "FLEX" not in flags else None)
            elif "MAGNETIC" in flags and user in fields.get("Users", "").split(","):
                continue
            elif "MAINT" in flags or own == [""]:
                hosts = {f"{cluster}/{host}" for host in expand(fields.get("Nodes", ""))}
                reservations.append(Reservation(Downtime(name, int(start), int(end)), hosts))
    nodes = _nodes(run, request) if reservations else {}
    if nodes is None:
        return None
    usable = {name for name, node in nodes.items() if node.in_service} or {*nodes}
    last = sorted(filter(None, ends), key=lambda end: end.start)[-1:] if all(ends) else []
    return sorted([*blocking(reservations, usable, request.nodes), *last], key=lambda downtime: downtime.start)


def on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def fields_of(line: str) -> dict[str, str]:
    """Of a line from scontrol. The first value counts, since comments and paths come late and may hold anything."""
    return dict(reversed(re.findall(r"(?<!\S)([\w:/]+)=(\S*)", line)))


def gpus_in(resources: str) -> int:
    """In a list such as gpu:a100:4(S:0-1),nic:2 or gres/gpu=4,gres/gpu:a100=4, where a total repeats its parts."""
    pattern = r"(?:^|,)(?:gres[/:])?gpu(:[^:=,]+)?[:=](\d+)(?=,|$)"
    counts = re.findall(pattern, re.sub(r"\(.*?\)", "", resources))
    totals = [int(count) for model, count in counts if not model]
    return max(totals) if totals else sum(int(count) for _, count in counts)


def expand(hostlist: str) -> list[str]:
    """The names in a list such as cn[01-03,7],gpu1."""
    names = []
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        found = re.fullmatch(r"(.*?)\[([\d,-]+)\](.*)", item)
        if found is None:
            names.append(item)
            continue
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", found[2]):
            for number in range(int(first), int(last or first) + 1):
                names += expand(f"{found[1]}{number:0{len(first)}}{found[3]}")
    return names


def _options(run: Commands, request: AllocationRequest) -> dict[str, str]:
    profile = {name: run.environment[variable] for name, variable in _VARIABLES.items() if variable in run.environment}
    knobs = {"partition": request.partition} if request.partition else {}
    return profile | slurm_options.parse(request.options) | knobs


def _nodes(run: Commands, request: AllocationRequest) -> Mapping[str, _Node] | None:
    """Those that the request could get, by cluster and name."""
    options, nodes = _options(run, request), {}
    wanted, excluded = {*expand(options.get("nodelist", ""))}, {*expand(options.get("exclude", ""))}
    partitions = [*filter(None, options.get("partition", "").split(","))]
    for cluster in request.cluster.split(","):
        output = run.optional("sinfo", *on(cluster), "--all", "--Node", "--noheader", f"--format={_FORMAT}")
        if not (rows := _ROW.findall(output or "")):
            return None
        for host, marked, cpus, threads, memory, gres, features, state, limit in rows:
            name = marked.removesuffix("*")
            if not (name in partitions if partitions else name != marked):
                continue
            if host in excluded or (len(wanted) >= request.nodes and host not in wanted):
                continue
            if _satisfies(features, options.get("constraint", "")):
                shape = NodeGroup(1, int(cpus), int(memory), gpus_in(gres), int(threads))
                in_service = not _OUT_OF_SERVICE.search(state.lower())
                nodes[f"{cluster}/{host}"] = _Node(cluster, name, shape, in_service, _seconds(limit))
    return {name: nodes[name] for name in fitting({name: node.shape for name, node in nodes.items()}, request)}


def _satisfies(features: str, constraint: str) -> bool:
    """A constraint with counts or nesting is taken to admit every node."""
    if not re.fullmatch(r"[\w.&,|-]+", constraint := constraint.strip("[]")):
        return True
    return any({*re.split("[&,]", choice)} <= {*features.split(",")} for choice in constraint.split("|"))


def _seconds(limit: str) -> float:
    if not re.fullmatch(r"(\d+-)?\d+(:\d\d){1,2}", limit):
        return 0.0
    return parse_duration(limit if limit.count(":") == 2 else f"0:{limit:0>5}")


def _default_memory(run: Commands, node: _Node) -> int:
    for what in (["partition", node.partition], ["config"]):
        output = run.optional("scontrol", *on(node.cluster), "show", *what) or ""
        if found := re.search(r"DefMemPer(Node|CPU) *= *([1-9]\d*)", output):
            return int(found[2]) * (node.shape.cpus if found[1] == "CPU" else 1)
    return 0
