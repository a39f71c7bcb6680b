"""What a site's own options for PBS's qsub say."""

from __future__ import annotations

import contextlib
import getopt
import re
from collections.abc import Sequence

from condor_hooks.backends import AllocationRequest

_OPTIONS = "a:A:c:C:e:fGhIj:J:k:l:m:M:N:o:p:P:q:r:R:S:u:v:VW:Xz"
_OVERRIDDEN = {
    "-l walltime": "set LIFETIME instead",
    "-N": "the bridge finds its allocations by their names",
    "-o": "the bridge reads an allocation's log in that allocation's folder",
    "-j": "an allocation has one log",
    "-r": "the bridge replaces an allocation itself",
    "-S": "an allocation's script is for /bin/sh",
}
_HARMFUL = {
    "-h": "keeps each allocation from starting",
    "-I": "asks for a terminal",
    "-J": "makes several jobs of one allocation",
    "-W block": "keeps qsub from returning",
    "-l nodes": "cannot be combined with select: set NODES instead",
    "-l ncpus": "cannot be combined with select: set NODE_CPUS instead",
    "-l ngpus": "cannot be combined with select: set NODE_GPUS instead",
    "-l mem": "cannot be combined with select: set NODE_MEMORY instead",
    "-l mpiprocs": "cannot be combined with select: put it into a select of your own",
}


def parse(words: Sequence[str]) -> dict[str, str]:
    """The last value of each option, such as "-q", and of each resource or attribute, such as "-l select"."""
    options: dict[str, str] = {}
    with contextlib.suppress(getopt.GetoptError):  # qsub will say what is wrong
        for option, value in getopt.gnu_getopt([*words], _OPTIONS)[0]:
            if option in ("-l", "-W"):
                options |= {f"{option} {name}": given for name, given in re.findall(r"(\w+)=([^,]*)", value)}
            else:
                options[option] = value
    return options


def chunks(select: str) -> list[tuple[int, dict[str, str]]]:
    """How many there are of each kind, and their resources."""
    return [
        (int(found[0]) if (found := re.match(r"\d+", chunk)) else 1, dict(re.findall(r"(\w+)=([^:]*)", chunk)))
        for chunk in select.split("+")
    ]


def with_resources(request: AllocationRequest) -> list[str]:
    """The site's options, and ours for what they do not name. Without `mem`, the cgroups hook gives a job 256 MB."""
    options, words = parse(request.options), [*request.options]
    select = options.get("-l select", "")
    names_memory = "-l mem" in options or any("mem" in resources for _, resources in chunks(select))
    memory = f":mem={request.memory_mb}mb" if request.memory_mb and not names_memory else ""
    ours = []
    if not select:
        gpus = f":ngpus={request.gpus}" if request.gpus else ""
        ours += ["-l", f"select={request.nodes}:ncpus={request.cpus}{gpus}{memory}"]
    elif _count(select) == request.nodes:
        completed = "+".join(chunk + memory for chunk in select.split("+"))
        words = [word.replace(f"select={select}", f"select={completed}") for word in words]
    if "-l place" not in options:
        ours += ["-l", "place=scatter:excl"]
    return [*ours, *words]


def conflicts(request: AllocationRequest) -> list[str]:
    options = parse(request.options)
    overridden = {**_OVERRIDDEN, **({"-q": "PARTITION is set too"} if request.partition else {})}
    found = [f"{name} has no effect: {overridden[name]}" for name in options if name in overridden]
    found += [f"{name} {_HARMFUL[name]}" for name in options if name in _HARMFUL]
    if "-l select" in options and (count := _count(options["-l select"])) != request.nodes:
        found.append(f"-l select asks for {count} chunks, and NODES is {request.nodes}")
    return found


def _count(select: str) -> int:
    return sum(count for count, _ in chunks(select))
