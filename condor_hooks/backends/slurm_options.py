"""What a site's own options for sbatch say."""

from __future__ import annotations

import re
from collections.abc import Sequence

from condor_hooks.backends import AllocationRequest

_FLAGS = {"H": "hold", "h": "help", "k": "no-kill", "O": "overcommit", "Q": "quiet", "s": "oversubscribe"}
_FLAGS |= {"v": "verbose", "V": "version", "W": "wait"}
_VALUED = {"a": "array", "C": "constraint", "D": "chdir", "G": "gpus", "J": "job-name", "N": "nodes"}
_VALUED |= {"o": "output", "p": "partition", "t": "time", "w": "nodelist", "x": "exclude"}
_VALUED |= {"c": "cpus-per-task", "n": "ntasks"}
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
# Slurm 26.05 refuses --gres=gpu beside these, always or unless the counts happen to agree.
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-socket")
_TASK_COUNTS = ("ntasks", "ntasks-per-node", "ntasks-per-socket", "ntasks-per-core", "ntasks-per-gpu")
_OVERRIDDEN = {
    "nodes": "set NODES instead",
    "time": "set LIFETIME instead",
    "job-name": "the bridge finds its allocations by their names",
    "chdir": "an allocation starts in its own folder",
    "output": "the bridge reads an allocation's log in that allocation's folder",
    "requeue": "the bridge replaces an allocation itself",
}
_HARMFUL = {
    "array": "makes several jobs of one allocation",
    "hold": "keeps each allocation from starting",
    "oversubscribe": "cannot be combined with the --exclusive that the bridge gives",
    "signal": "ends the agent and its jobs before the time limit",
    "test-only": "keeps sbatch from submitting",
    "wait": "keeps sbatch from returning",
    "wrap": "cannot be combined with the allocation's script",
}
_NAMES = {*_FLAGS.values(), *_VALUED.values(), *_MEMORY, *_GPU_COUNTS, *_TASK_COUNTS, *_OVERRIDDEN, *_HARMFUL}
_NAMES |= {"exclusive", "gpus-per-task", "gres", "reservation", "tres-per-task"}


def parse(words: Sequence[str]) -> dict[str, str]:
    """The last value of each option, by its full name. sbatch also takes the beginning of a name."""
    options = {}
    for word, following in zip(words, (*words[1:], "")):
        value = "" if following.startswith("-") else following
        if found := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word, re.DOTALL):
            longer = [name for name in _NAMES if name.startswith(found[1])]
            options[longer[0] if len(longer) == 1 else found[1]] = value if found[2] is None else found[2]
        elif found := re.fullmatch(f"-([{''.join(_FLAGS)}]*)(.?)(.*)", word, re.DOTALL):
            options |= {_FLAGS[letter]: "" for letter in found[1]}
            if found[2] in _VALUED:
                options[_VALUED[found[2]]] = found[3] or value
    return options


def resources(request: AllocationRequest) -> list[str]:
    """The options for memory and GPUs that the site's own leave to be given."""
    options, ours = parse(request.options), []
    if request.memory_mb and options.keys().isdisjoint(_MEMORY):
        ours.append(f"--mem={request.memory_mb}M")
    others = [name for name in options.get("gres", "").split(",") if name.lower() not in ("", "none")]
    if not request.gpus or options.keys() & _GPU_COUNTS or any(map(_is_gpu, others)):
        return ours
    for_a_task = [options.get("gpus-per-task", ""), *filter(_is_gpu, options.get("tres-per-task", "").split(","))]
    if not any(for_a_task):
        return [*ours, f"--gres={','.join([*others, f'gpu:{request.gpus}'])}"]  # A second --gres replaces the first.
    # The number of tasks says how many GPUs are asked for. A whole node comes with all of its own in any case.
    tasks = request.gpus // _count("".join(for_a_task))
    fits = 0 < tasks * _count(options.get("cpus-per-task", "")) <= request.cpus
    return [*ours, f"--ntasks-per-node={tasks}"] if fits and options.keys().isdisjoint(_TASK_COUNTS) else ours


def conflicts(request: AllocationRequest) -> list[str]:
    options = parse(request.options)
    overridden = {**_OVERRIDDEN, **({"partition": "PARTITION is set too"} if request.partition else {})}
    found = [f"--{name} has no effect: {overridden[name]}" for name in options if name in overridden]
    found += [f"--{name} {_HARMFUL[name]}" for name in options if name in _HARMFUL]
    if "ntasks" in options and _count(options["ntasks"]) < request.nodes:
        found.append(f"--ntasks={options['ntasks']} makes Slurm allocate fewer nodes than NODES")
    if options.get("exclusive") in ("user", "mcs"):
        found.append(f"--exclusive={options['exclusive']} gives an allocation only a part of each node")
    return found


def _is_gpu(resource: str) -> bool:
    return bool(re.match(r"(gres[/:])?gpu([:=]|$)", resource))


def _count(value: str) -> int:
    """Of a value such as 2 or a100:2."""
    found = re.search(r"(?<![^:=])[1-9]\d*$", value)
    return int(found[0]) if found else 1
