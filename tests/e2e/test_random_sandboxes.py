"""Random sandboxes and transfer settings give the same files and the same ending on both kinds of slot.

A case's number is its seed.
"""

import posixpath
import random
import shlex

import pytest
from differential import Case, seen_by_user, submit

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import HELD, TERMINATED

pytestmark = pytest.mark.both_series
SEEDS = [*range(16), *(pytest.param(seed, marks=pytest.mark.release) for seed in range(16, 120))]
NAMES = ("plain", "two words", ".hidden", "naïve", "-dash", "st*r", "x.tar.gz")
SHOW = "find . -mindepth 1 ! -path './.[cejmu]*' ! -name '_condor_*' -printf '%p %y %m\\n' | sort"


def tree(chance, tag):
    """Files and folders. No two have the same name, since it is not defined which of them would arrive last."""
    folders, files = [""], []
    for number in range(chance.randint(3, 9)):
        path = posixpath.join(chance.choice(folders), f"{chance.choice(NAMES)}{tag}{number}")
        (folders if chance.random() < 0.35 else files).append(path)
    return files, folders[1:]


def listing(chance, files, folders):
    entries = [chance.choice(["", "./"]) + name for name in files if chance.random() < 0.4]
    return entries + [name + chance.choice(["", "/"]) for name in folders if chance.random() < 0.6]


def random_case(seed):
    chance = random.Random(seed)
    inputs, input_folders = tree(chance, "i")
    files, folders = tree(chance, "o")
    made = {name: shlex.quote(f"./{name}") for name in (*folders, *files)}
    lines = [SHOW, "echo e >&2", *(f"mkdir -p {made[name]}" for name in folders)]
    for name in files:
        write = f"head -c {chance.choice([0, 1, 511, 512, 70000])} /dev/zero >{made[name]}"
        link = f"ln -s $PWD/job.sh {made[name]}"
        lines += [
            link if chance.random() < 0.15 else f"{write}; chmod {chance.choice([644, 600, 755, 444])} {made[name]}"
        ]
    lines += [f"ln -sf nowhere {made[name]}/dangling{len(name)}" for name in folders if chance.random() < 0.3]
    for name in (shlex.quote(f"./{posixpath.basename(name)}") for name in inputs):
        lines += chance.choice([[], [f"[ ! -f {name} ] || echo more >>{name}"], [f"rm -f {name}"]])

    given = listing(chance, inputs, [name for name in input_folders if any(f.startswith(name) for f in inputs)])
    commands = [f"transfer_input_files = {', '.join(given)}", f"preserve_relative_paths = {chance.random() < 0.3}"]
    outputs = listing(chance, files, folders) if chance.random() < 0.7 else []
    if outputs:  # At most one fault, since it is not defined which of two would give the subcode.
        fault = chance.choice(["ln -s /usr odd", "touch odd; chmod 0 odd", "true", *[""] * 9])
        lines.append(fault)
        commands.append(f"transfer_output_files = {', '.join(outputs + ['odd'] * bool(fault))}")
    if files and chance.random() < 0.3:
        commands.append(f'transfer_output_remaps = "{posixpath.basename(chance.choice(files))} = renamed"')
    commands += chance.choice([[], [], ["error = out"], ["output ="], ["coresize = 1000"]])
    paths = [posixpath.normpath(name) for name in outputs]
    if not any(inner.startswith(f"{outer}/") for inner in paths for outer in paths):  # docs/jobs.md says why.
        commands += chance.choice([[], ["success_exit_code = 0", "max_retries = 0"]])
    if chance.random() < 0.3:
        commands += ["checkpoint_exit_code = 85", "transfer_checkpoint_files = state"]
        lines.insert(0, "[ -e state ] || { touch state; exit 85; }")
    lines.append(f"exit {chance.choice([0, 0, 3])}")
    return Case("\n".join(lines), "\n".join(commands), {name: name for name in inputs})


@pytest.fixture(scope="module")
def runs(request, pool):
    pool.settle()
    seeds = [item.callspec.params["seed"] for item in request.session.items if item.module is request.module]
    yield {
        seed: [submit(pool, random_case(seed), node) for node in ("", f"cn{seed % 2 + 1}")] for seed in sorted({*seeds})
    }
    pool.ap.attempt("condor_rm", "-all")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_job_looks_the_same_to_its_user(runs, seed):
    ordinary, split = runs[seed]
    wait_for("the ordinary slot", lambda: ordinary.count(HELD) or ordinary.count(TERMINATED))
    is_held = bool(ordinary.count(HELD))
    assert seen_by_user(split, is_held)[:2] == seen_by_user(ordinary, is_held)[:2], random_case(seed)
