"""What a site's own options for sbatch say."""

from __future__ import annotations

import re
from collections.abc import Sequence

from condor_hooks.backends import AllocationRequest

_FLAGS = {"H": "hold", "h": "help", "k": "no-kill", "O": "overcommit", "Q": "quiet", "s": "oversubscribe"}
_FLAGS |= {"v": "verbose", "V": "version", "W": "wait"}
_VALUED = {"a": "array", "C": "constraint", "D": "chdir", "G": "gpus", "J": "job-name", "N": "nodes"}
_VALUED |= {"o": "output", "p": "partition", "t": "time", "w": "nodelist", "x": "exclude"}
MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
# These count a node's GPUs, as --gres does. With --gpus-per-task, --gres still says how many tasks there are.
GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-socket")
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
_NAMES = {*_FLAGS.values(), *_VALUED.values(), *MEMORY, *GPU_COUNTS, *_OVERRIDDEN, *_HARMFUL}
_NAMES |= {"exclusive", "gres", "reservation"}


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
    if request.memory_mb and options.keys().isdisjoint(MEMORY):
        ours.append(f"--mem={request.memory_mb}M")
    others = [name for name in options.get("gres", "").split(",") if name.lower() not in ("", "none")]
    if request.gpus and options.keys().isdisjoint(GPU_COUNTS) and not any(map(_is_gpu, others)):
        ours.append(f"--gres={','.join([*others, f'gpu:{request.gpus}'])}")  # A second --gres replaces the first.
    return ours


def conflicts(request: AllocationRequest) -> list[str]:
    options = parse(request.options)
    overridden = {**_OVERRIDDEN, **({"partition": "PARTITION is set too"} if request.partition else {})}
    found = [f"--{name} has no effect: {overridden[name]}" for name in options if name in overridden]
    found += [f"--{name} {_HARMFUL[name]}" for name in options if name in _HARMFUL]
    if options.get("exclusive") in ("user", "mcs"):
        found.append(f"--exclusive={options['exclusive']} gives an allocation only a part of each node")
    return found


def _is_gpu(resource: str) -> bool:
    return bool(re.match(r"(gres[/:])?gpu(:|$)", resource))
