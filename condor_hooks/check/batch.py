"""Asks the batch system about each node type's request. Nothing is submitted."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator, Sequence

from condor_hooks.backends import Partition
from condor_hooks.backends.batch import BatchJob
from condor_hooks.backends.commands import Commands, failure
from condor_hooks.backends.registry import BATCH_SYSTEMS
from condor_hooks.check import DOUBTFUL, FAILED, GOOD, Finding, sizes
from condor_hooks.common.errors import Error
from condor_hooks.config.settings import Site, site_prefix
from condor_hooks.provision.settings import NodeType
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Shell


def options(site: Site) -> Iterator[Finding]:
    """This needs no link."""
    system = BATCH_SYSTEMS[site.batch_system]
    for node_type in site.types.values():
        for conflict in system.conflicts(node_type.request(node_type.lifetime)):
            yield Finding(FAILED, "options", f"{site.knob_name(node_type, 'SUBMIT_OPTIONS')}: {conflict}")


def findings(site: Site, shell: Shell, job: BatchJob | None) -> Generator[Finding, None, dict[str, NodeType]]:
    """`job` has a script for a trial submission. Returns the node types that can be asked for, with right sizes."""
    system = BATCH_SYSTEMS[site.batch_system]
    run, usable = Commands(shell, system.environment), {}
    clusters = {name for node_type in site.types.values() for name in node_type.clusters or [""]}
    try:
        listed = system.listing(run, clusters)
    except LinkDown:
        raise
    except Error as error:
        advice = f"Correct {site_prefix(site.id)}BATCH_SYSTEM or CLUSTERS, or load its commands in SETUP"
        yield Finding(FAILED, "batch", f"{error}. {advice}")
        return {}
    yield Finding(GOOD, "batch", f"{site.batch_system} lists {len(listed)} of the account's jobs")
    for name, node_type in site.types.items():
        partition = system.partition(run, node_type.request(node_type.lifetime))
        wrong = [*sizes.units(site, node_type)]
        if partition is not None:
            wrong = [*sizes.of_partition(site, node_type, partition, _asks_for_memory(site, node_type))]
        yield from wrong
        request = sizes.corrected(node_type, partition, wrong)
        # Only Slurm can judge a request without queueing it.
        judgement = _test_only(site, run, job, request) if job and site.batch_system == "slurm" else None
        if judgement is not None:
            yield judgement
        if judgement is None or judgement.verdict != FAILED:
            if not system.conflicts(request.request(request.lifetime)):  # With --array, it would be many jobs.
                usable[name] = request
            if not wrong and site.batch_system != "local":
                yield _nodes(site, node_type, partition, is_taken=judgement is not None)
    return usable


def _asks_for_memory(site: Site, node_type: NodeType) -> bool:
    """False if the site's options keep the bridge from adding NODE_MEMORY to the request."""
    job, request = BatchJob("", "", "", ""), node_type.request(node_type.lifetime)

    def adds_it(options: Sequence[str]) -> bool:
        variants = (dataclasses.replace(request, options=options, memory_mb=size) for size in (0, 1))
        plain, sized = (BATCH_SYSTEMS[site.batch_system].submit_commands(job, variant) for variant in variants)
        return plain != sized

    return adds_it(request.options) or not adds_it(())


def _test_only(site: Site, run: Commands, job: BatchJob, node_type: NodeType) -> Finding:
    """Where a centre forbids asking for memory, the bridge does without."""
    request, problem = node_type.request(node_type.lifetime), ""
    for variant in (request, dataclasses.replace(request, memory_mb=0)):
        ((program, *words),) = BATCH_SYSTEMS[site.batch_system].submit_commands(job, variant)
        done = run.attempt(program, "--test-only", *words)
        if not done.returncode:
            text = f"sbatch would take an allocation of the type {node_type.id}"
            if problem:
                return Finding(DOUBTFUL, "batch", f"{text}, but only without asking for its NODE_MEMORY: {problem}")
            return Finding(GOOD, "batch", text)
        problem = problem or str(failure(program, done))
    knobs = f"{site.knob_name(node_type, 'SUBMIT_OPTIONS')}, PARTITION, NODES, NODE_GPUS or LIFETIME"
    return Finding(FAILED, "batch", f"{problem}. Correct {knobs}")


def _nodes(site: Site, node_type: NodeType, partition: Partition | None, is_taken: bool) -> Finding:
    if partition is None:
        text = f"{site.batch_system} does not describe the nodes of the type {node_type.id}"
        return Finding(DOUBTFUL, "nodes", f"{text}: `condor-hooks check --node {site.id}` measures one")
    if not partition.groups:
        text = (
            f"{site.batch_system} shows no node for the type {node_type.id} in {partition.name or 'the default queue'}"
        )
        advice = f"Correct {site.knob_name(node_type, 'PARTITION')} or SUBMIT_OPTIONS"
        return Finding(DOUBTFUL if is_taken else FAILED, "nodes", f"{text}. {advice}")
    kinds = [
        f"{group.count} with {group.cpus} cores, {group.memory_mb or 'unknown'} MB and {group.gpus} GPUs"
        for group in partition.groups[:3]
    ]
    return Finding(GOOD, "nodes", f"the type {node_type.id} fits those of {partition.name}: {'; '.join(kinds)}")
