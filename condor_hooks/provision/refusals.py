"""Says in words what keeps a job from a node type, or from one slot. Nothing here does I/O."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

import classad2

from condor_hooks.common.durations import format_duration
from condor_hooks.condor.ads import readable, value
from condor_hooks.condor.clauses import Clauses
from condor_hooks.condor.file_lists import MAY_READ, READ_PROBLEM
from condor_hooks.provision import batches, slot
from condor_hooks.provision.demand import room_for
from condor_hooks.provision.matching import PLACEHOLDER_NAME, ModelSlot

_UNITS = ("cores", "MB of memory", "GPUs")
_MAX_TEXT, _MAX_VALUES = 200, 4


def refusal(job: classad2.ClassAd, model: ModelSlot, services: Collection[str], schemes: Collection[str]) -> str:
    """Why no slot of this node type can run the job, or "" if one may. The site has these services and URL schemes."""
    return next(_refusals(job, model, services, schemes), "")


def missing_service(job: classad2.ClassAd, ad: classad2.ClassAd) -> str:
    """Which service the job needs that does not work on this slot now, or ""."""
    for name in _missing_services(job, ad):
        problem = re.search(rf"(?i)(?:^|; ){re.escape(name)}(: [^;]*)", value(ad, "CondorHooksServiceProblem") or "")
        return f"the service {name}{problem[1] if problem else ''}"
    return ""


def open_question(job: classad2.ClassAd, model: ModelSlot) -> str:
    """The clause of which only a real slot can tell whether it holds, or ""."""
    clauses = [*Clauses(job, model.ad).failing(), *Clauses(model.ad, job).failing()]
    return _shown(clauses[0]) if clauses else ""


def obstacle(job: classad2.ClassAd, ad: classad2.ClassAd, now: float) -> str:
    """Why this partitionable slot does not take the job now, or "". The words follow "on this node,"."""
    start, wishes = Clauses(ad, job), Clauses(job, ad)
    if not start.holds("CondorHooksReady"):
        return f"no job starts: {value(ad, 'CondorHooksProblem') or 'its slot is not ready yet'}"
    if start.holds(f"{now:.0f} >= GLIDEIN_ToRetire"):
        return "the DRAIN_PERIOD has begun"
    if start.holds(f"CondorHooksRunTime > GLIDEIN_ToDie - {now:.0f}"):
        return "less time is left than the job declares"
    if service := missing_service(job, ad):
        return f"the job waits for {service}"
    if not start.holds(MAY_READ):
        return f"no job that reads from the storage starts: {value(ad, READ_PROBLEM)}"
    for resource, words in (("GPUs", "few GPUs are"), ("Cpus", "few cores are"), ("Memory", "little memory is")):
        if start.holds(f"TARGET.Request{resource} > (MY.{resource} ?: 0)"):
            return f"too {words} free"
    if start.holds("TARGET.RequestDisk > MY.Disk"):
        return "too little disk is free"
    if start.holds(f"MY.{slot.HAS_ROOM} =?= false"):
        return "what is free is kept for jobs from before a restart of the bridge"
    for clause in wishes.failing():
        return f"the job requires {_with_values(clause, job, ad, 'job', 'slot')}"
    for clause in start.failing():
        if "MY.GPUs" in clause and "RequestGPUs" in clause:
            return "what is free is kept for jobs with GPUs, by GPU_RESERVED_CPUS"
        if slot.AGENT_CAPABILITIES in clause:
            return "the agent is from before an upgrade, and lacks what the job needs"
        return f"START requires {_with_values(clause, ad, job, 'slot', 'job')}"
    return ""


def _refusals(
    job: classad2.ClassAd, model: ModelSlot, services: Collection[str], schemes: Collection[str]
) -> Iterator[str]:
    start, wishes = Clauses(model.ad, job), Clauses(job, model.ad)
    refusing = [clause for clause in start.failing() if not model.may_take(job, clause)]
    for clause in refusing:
        if "TARGET.SingularityImage" in clause and "TARGET.REQUIRED_OS" in clause:
            name = value(job, "SingularityImage") or value(job, "REQUIRED_OS")
            lack = "the nodes have no Apptainer" if "HasSingularity" in clause else "IMAGES lacks that"
            yield f"it asks for the image {name}, and {lack}"
        elif "TARGET.ContainerImage" in clause and "docker|oras" in clause:
            lack = "the nodes cannot run that" if value(model.ad, "HasDockerURL") is False else ""
            lack = lack if lack and model.node_type.registries else "REGISTRIES does not include that"
            yield f"it asks for the image {_shown(str(value(job, 'ContainerImage')))}, and {lack}"
        elif "TARGET.InteractiveJob" in clause and ("HasSshd" in clause or not model.node_type.ssh_to_job):
            yield f"it is interactive, and {'the slots have no sshd' if 'HasSshd' in clause else 'SSH_TO_JOB is false'}"
        elif "CondorHooksServices" not in clause and slot.CONFINEMENT not in clause:
            yield f"START requires {_with_values(clause, model.ad, job, 'slot', 'job')}"
    if model.node_type.workload.slots_on_bridge:
        for clause in start.failing(slot.SPLITTABLE):
            yield f"a split slot requires {_with_values(clause, model.ad, job, 'slot', 'job')}"
    if model.node_type.workload.exports:
        for clause in start.failing(batches.EXPORTABLE):
            yield f"an export requires {_with_values(clause, model.ad, job, 'slot', 'job')}"
    if any(slot.CONFINEMENT in clause for clause in refusing):
        yield f"the nodes cannot confine jobs, and UNCONFINED_OWNERS does not name {value(job, 'Owner')}"
    for name in _missing_services(job, model.ad):
        if name.lower() not in map(str.lower, services):
            yield f"its WantServices has {name}, and the site has {', '.join(services) or 'no services'}"
    yield from _too_large(job, model)
    for clause in wishes.failing():
        needs_storage = re.search(r'(?i)"(scp|sftp|roots?)".*HasFileTransferPluginMethods', clause)
        if needs_storage and model.node_type.workload.slots_on_bridge and needs_storage[1].lower() not in schemes:
            url = f"{'an' if needs_storage[1][0] in 'sS' else 'a'} {needs_storage[1]}:// URL"
            yield f"it has a file with {url}, and the site's STORAGE {'has none' if schemes else 'is not set'}"
        elif model.may_satisfy(job, clause):
            continue
        elif re.search(r"(?i)\bArch\b", clause) and not re.search(r"\|\|", clause):
            yield f"it requires {_shown(clause)}, and NODE_ARCH is {value(model.ad, 'Arch')}"
        else:
            yield f"it requires {_with_values(clause, job, model.ad, 'job', 'slot')}"


def _too_large(job: classad2.ClassAd, model: ModelSlot) -> Iterator[str]:
    node_type, size = model.node_type, model.request(job)
    knobs = ("CPUS" if node_type.cpus else "NODE_CPUS", "MEMORY" if node_type.memory else "NODE_MEMORY", "NODE_GPUS")
    rooms = room_for(size, model.size, model.reserved)
    for need, has, room, planned, unit, knob in zip(size, model.size, rooms, node_type.slot, _UNITS, knobs):
        asks = f"it needs {need} {unit[:-1] if need == 1 else unit}"
        asks += ", as a startd rounds it" * (unit == _UNITS[1] and value(job, "RequestMemory") != need)
        if need > has:
            yield f"{asks}, and {f'{knob} is' if has == planned else 'a node has'} {has}"
        elif need > room:
            yield f"{asks}, and GPU_RESERVED_CPUS leaves {room} to a job without GPUs"
    seconds = model.run_time(job)
    if seconds is None:
        declared = _values("CondorHooksRunTime", model.ad, job, "slot", "job")
        yield ", and ".join(["RUN_TIME gives no number for it", *(text for text in declared if " has no " not in text)])
    elif seconds > model.longest:
        lifetime, longest = format_duration(node_type.lifetime), format_duration(model.longest)
        yield f"it declares a run time of {format_duration(seconds)}, and a LIFETIME of {lifetime} leaves {longest}"


def _missing_services(job: classad2.ClassAd, ad: classad2.ClassAd) -> list[str]:
    if "CondorHooksServices" not in ad:  # a connected node has the network instead
        return []
    wanted = value(job, "WantServices") if "WantServices" in job else None
    lists = (value(ad, "CondorHooksDefaultServices") if wanted is None else wanted, value(ad, "CondorHooksServices"))
    needed, working = (re.findall(r"[^\s,]+", str(names or "")) for names in lists)
    return [name for name in needed if name.lower() not in map(str.lower, working)]


def _with_values(clause: str, own: classad2.ClassAd, target: classad2.ClassAd, whose: str, others: str) -> str:
    return ", and ".join([_shown(clause), *_values(clause, own, target, whose, others)[:_MAX_VALUES]])


def _values(clause: str, own: classad2.ClassAd, target: classad2.ClassAd, whose: str, others: str) -> list[str]:
    """What a clause of `own` finds in both ads."""
    clauses, found = Clauses(own, target), []
    for reference in [*clauses.references(clause), *clauses.own_references(clause)]:
        scope, _, name = reference.rpartition(".")
        is_own = scope.upper() == "MY" or (not scope and name in own)
        if not name.isidentifier() or name == clause or scope.upper() not in ("", "MY", "TARGET"):
            continue
        text = clauses.shown_value(reference)
        if PLACEHOLDER_NAME in text:
            found.append("the bridge cannot ask for a particular node")
        elif text == "undefined":
            found.append(f"the {whose if is_own else others} has no {name}")
        else:
            found.append(f"the {whose if is_own else others}'s {name} is {_shown(text)}")
    return [*dict.fromkeys(found)]


def _shown(text: str) -> str:
    text = readable(text)
    return text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "..."
