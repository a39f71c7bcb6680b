"""What PBS says of its nodes, queues and reservations."""

from __future__ import annotations

import calendar
import collections
import re
import time
from collections.abc import Iterable, Mapping

from condor_hooks.backends import AllocationRequest, Downtime, NodeGroup, Partition, pbs_options
from condor_hooks.backends.commands import Commands
from condor_hooks.backends.nodes import YEAR, Reservation, blocking, fitting, grouped

Attributes = Mapping[str, str]
_HAS = "resources_available."
_COUNTED = ("ncpus", "mem", "vmem", "ngpus", "mpiprocs", "ompthreads")
_UNITS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}


def partition(run: Commands, request: AllocationRequest) -> Partition | None:
    name = _queue(run, request)
    queue = run.attempt("qstat", "-Q", "-f", name) if name else None
    if queue is not None and "Unknown queue" in queue.stderr:
        return Partition(name, [])
    hosts = _hosts(run, request, name)
    if hosts is None:
        return None
    limits = attributes(queue.stdout if queue else "")
    walltime = re.findall(r"\d+", limits.get("resources_max.walltime", ""))
    return Partition(
        name,
        grouped(map(_shape, hosts.values())),
        sum(int(number) * 60**place for place, number in enumerate(reversed(walltime))),
        _megabytes(limits.get("default_chunk.mem", "")),
    )


def downtimes(run: Commands, request: AllocationRequest) -> list[Downtime] | None:
    """The scheduler's file of dedicated time is for root alone, so only reservations can be seen."""
    output = run.optional("pbs_rstat", "-f") if run.environment else None
    if output is None:
        return None
    reservations, queue = records(output, r"Resv ID: (\S+)"), _queue(run, request)
    hosts = _hosts(run, request, queue) if reservations else {}
    if hosts is None:
        return None
    host_of = {vnode: host for host, vnodes in hosts.items() for vnode in vnodes}
    others, own = [], []
    for number, found in reservations.items():
        name = number if found.get("Reserve_Name", "NULL") == "NULL" else found["Reserve_Name"]
        start, end = moment(found.get("reserve_start", "")), moment(found.get("reserve_end", ""))
        if found.get("queue") == queue:
            own.append(Downtime(f"the end of {name}", end, end + YEAR))
        elif start and end:
            taken = {host_of[vnode] for vnode in vnodes_in(found.get("resv_nodes", "")) if vnode in host_of}
            others.append(Reservation(Downtime(name, start, end), taken))
    usable = {host for host, vnodes in hosts.items() if all(map(_in_service, vnodes.values()))} or {*hosts}
    return own or blocking(others, usable, request.nodes)


def held_by(run: Commands, job: Attributes) -> NodeGroup | None:
    """The sum of the vnodes that a job has to itself, of which it may have asked for only a part."""
    names = vnodes_in(job.get("exec_vnode", ""))
    if not names or "excl" not in job.get("Resource_List.place", ""):
        return None
    vnodes = _vnodes(run.remembered("pbsnodes", "-v", *names) or "")
    return _shape(vnodes) if vnodes.keys() == {*names} else None


def records(output: str, heading: str) -> dict[str, dict[str, str]]:
    """By name, the attributes after each heading, if an empty line shows that the record is whole."""
    _, *parts = re.split(heading + r"\r?\n", output, flags=re.MULTILINE)
    return {name: attributes(body) for name, body in zip(parts[::2], parts[1::2]) if re.search(r"\n\r?\n", body)}


def attributes(text: str) -> dict[str, str]:
    """qstat continues a long value after a tab."""
    return dict(reversed(re.findall(r"^ *([\w.]+) = (.*?)\r?$", re.sub(r"\r?\n\t", "", text), re.MULTILINE)))


def moment(text: str) -> float:
    """Of a time that was printed with TZ=UTC, or 0."""
    try:
        return calendar.timegm(time.strptime(text, "%a %b %d %H:%M:%S %Y"))
    except ValueError:
        return 0.0


def vnodes_in(chunks: str) -> list[str]:
    """Of a value such as (a[0]:ncpus=4+a[1]:ncpus=4)+(b:ncpus=8)."""
    return sorted({*re.findall(r"[(+]([^():+]+)", chunks)})


def _queue(run: Commands, request: AllocationRequest) -> str:
    named = request.partition or pbs_options.parse(request.options).get("-q", "")
    return named or attributes(run.optional("qstat", "-B", "-f") or "").get("default_queue", "")


def _vnodes(output: str) -> dict[str, dict[str, str]]:
    """A banner without a line end runs into the first name, which usually begins with that of its host."""
    vnodes = records(output, r"^(?!     \S+ = )(?:.* )?(\S+)(?=\r?\n     \w+ = )")
    names = [*vnodes]
    names[:1] = (name[max(0, name.rfind(vnodes[name].get(f"{_HAS}host", name))) :] for name in names[:1])
    return dict(zip(names, vnodes.values()))


def _hosts(run: Commands, request: AllocationRequest, queue: str) -> dict[str, dict[str, Attributes]] | None:
    """The vnodes of each host that the request could get."""
    vnodes = _vnodes(run.optional("pbsnodes", "-a", "-v") or "")
    if not vnodes:
        return None
    bound = any(vnode.get("queue") == queue for vnode in vnodes.values())
    selected = pbs_options.chunks(pbs_options.parse(request.options).get("-l select", ""))
    hosts: dict[str, dict[str, Attributes]] = collections.defaultdict(dict)
    for name, vnode in vnodes.items():
        in_queue = vnode.get("queue", "") == (queue if bound else "")
        if in_queue and any(_has(vnode, resources) for _, resources in selected):
            hosts[vnode.get(f"{_HAS}host", name)][name] = vnode
    # By convention, Qlist names the queues that may use a vnode.
    listed = {host: own for host, own in hosts.items() if queue in _values(own.values(), "Qlist")} or hosts
    return {host: listed[host] for host in fitting({host: _shape(own) for host, own in listed.items()}, request)}


def _has(vnode: Attributes, resources: Mapping[str, str]) -> bool:
    """A resource that this vnode does not show, or that is an amount, is left to PBS."""
    named = {name: value for name, value in resources.items() if name not in _COUNTED and not value[:1].isdigit()}
    return all(value.lower() in vnode.get(_HAS + name, value).lower().split(",") for name, value in named.items())


def _values(vnodes: Iterable[Attributes], resource: str) -> list[str]:
    return [value for vnode in vnodes for value in vnode.get(_HAS + resource, "").split(",")]


def _shape(vnodes: Mapping[str, Attributes]) -> NodeGroup:
    cpus, gpus = (sum(map(int, filter(str.isdecimal, _values(vnodes.values(), name)))) for name in ("ncpus", "ngpus"))
    return NodeGroup(1, cpus, sum(map(_megabytes, _values(vnodes.values(), "mem"))), gpus)


def _in_service(vnode: Attributes) -> bool:
    return not re.search("down|offline|unknown|stale", vnode.get("state", ""), re.IGNORECASE)


def _megabytes(size: str) -> int:
    found = re.fullmatch(r"(\d+)([kmgt]?)b?", size.lower())
    return int(found[1]) << _UNITS[found[2]] >> 20 if found else 0
