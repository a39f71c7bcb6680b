"""Which idle jobs would match a node type's slot, by ClassAd matching against a slot that may not exist yet."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import classad2

from condor_hooks.condor.ads import evaluate, parse_ad
from condor_hooks.condor.clauses import REQUIREMENTS, Clauses
from condor_hooks.condor.file_lists import MAY_READ, READ_PROBLEM
from condor_hooks.protocol.messages import Resources, usable
from condor_hooks.provision import batches, slot
from condor_hooks.provision.demand import JobShape, SlotKind, gpu_reserve, longest_job, room_for
from condor_hooks.provision.settings import BY_SITE_NAME, NodeType

_REQUESTS = ("RequestCpus", "RequestMemory", "RequestGPUs")
_MEMORY_QUANTUM = 128  # to which a startd rounds a request up
# A name in START without MY. or TARGET. is taken to be a job's, unless it is one of these or in the STARTD_CONFIG.
_OF_SLOTS = re.compile(
    r"(?i)OpSys.+|Microarch|has_.+|Has[A-Z].+|Utsname.+|Condor(Version|Platform|Hooks.+)|Cpu(Family|Model|Cache).*"
    r"|(Total|Detected).+|AvailableGPUs|GPUs_.+|CUDA.+|.+_(CUDA_SUPPORTED_RUNTIMES|NVIDIA_DRIVER_VERSION)"
)
# HTCondor 25 gives every job a requirement on disk that is an error on a slot without a version.
_OLDEST_VERSION = "$CondorVersion: 23.9.0 2024-08-08 $"
PLACEHOLDER_NAME = "unallocated.invalid"
# The job's run time, or else which side refuses. It is one expression, as the bindings' cost lies in each call.
_UNWELCOME, _UNSATISFIED = "unwelcome", "unsatisfied"
_VERDICT = (
    f'(Requirements && true) =!= true ? "{_UNWELCOME}" : '
    f'(TARGET.Requirements && true) =!= true ? "{_UNSATISFIED}" : CondorHooksRunTime'
)


def slot_size(node_type: NodeType, sample: str) -> Resources:
    """The size that the knobs set, or else that of the real slot whose ad is `sample`, or else the planned one."""
    real, planned = _sample_size(sample), node_type.slot
    return Resources(
        node_type.cpus or real.cpus or planned.cpus,
        node_type.memory >> 20 or real.memory_mb or planned.memory_mb,
        real.gpus or planned.gpus,
    )


@functools.lru_cache(maxsize=64)
def _sample_size(sample: str) -> Resources:
    ad = parse_ad(sample)
    return Resources(*(_whole(ad.get(f"TotalSlot{name}")) for name in ("Cpus", "Memory", "GPUs")))


class ModelSlot:
    """The ad that an empty slot of a node type would have. `sample` is a real slot's ad, or empty if none has run.

    `services` holds the attributes in which a split slot would now describe the site's services. A sample that is
    `outdated` shows which jobs match, but not which do not.
    """

    def __init__(
        self,
        site: str,
        node_type: NodeType,
        site_name: str,
        sample: str,
        now: float,
        services: Mapping[str, str],
        outdated: bool = False,
    ) -> None:
        self.kind, self.node_type = SlotKind(node_type.id, site_name), node_type
        self.size = slot_size(node_type, sample)
        self.longest, self.reserved = longest_job(node_type.lifetime), gpu_reserve(node_type, self.size)
        self._room_without_gpus = room_for(Resources(0, 0), self.size, self.reserved)
        self.keeps_gpus = bool(node_type.node_gpus and node_type.gpu_reserved_cpus)
        self.spares_gpus = bool(node_type.max_allocations and not node_type.node_gpus)
        # START's other clauses are left out: the query selects jobs that can be split, and `pack` checks run times.
        sessions = f"({slot.NOT_INTERACTIVE} || MY.HasSshd =!= false)" if node_type.ssh_to_job else slot.NOT_INTERACTIVE
        own = node_type.start
        if node_type.workload.exports:
            own = batches.opted_in(site_name) + ("" if own == BY_SITE_NAME else f" && ({own})")
        start = f"{slot.confined_or_named(node_type)} && {sessions} && ({own})"
        if node_type.workload.slots_on_bridge:
            start = f"{slot.has_image(node_type)} && {start}"
        published = {**slot.attributes(site, node_type, site_name), "Requirements": start}
        if services and node_type.workload.slots_on_bridge:
            clauses = {"CondorHooksServices": slot.SERVED, READ_PROBLEM: MAY_READ}
            published.update(services)
            published["Requirements"] = " && ".join([*(clauses[name] for name in clauses if name in services), start])
        ad = self.ad = self._empty_slot(sample, published, now)
        # What the knobs alone say of a slot, for as long as no real one has said the rest.
        self._planned = self._empty_slot("", published, now) if outdated or not sample else None
        self._configured = {*re.findall(r"\w+", slot.own_configuration(node_type).lower())}
        ad.setdefault("CondorVersion", _OLDEST_VERSION)
        self._verdict, self._run_time = classad2.ExprTree(_VERDICT), ad.lookup("CondorHooksRunTime")
        references = [*ad.externalRefs(ad.lookup("Requirements")), *ad.externalRefs(self._run_time)]
        self.job_attributes = {
            "Requirements",
            "RequiresGPU",
            *_REQUESTS,
            *(name.rpartition(".")[2] for name in references),
        }

    def match(self, job: classad2.ClassAd) -> Match | None:
        """None if the job is no reason to start such a slot."""
        verdict = evaluate(self._verdict, self.ad, job)
        if verdict is classad2.Value.Error:  # The bindings of HTCondor 23 give up on all of it for one part.
            verdict = _UNSATISFIED if Clauses(self.ad, job).holds(REQUIREMENTS) else _UNWELCOME
        refusal = verdict if isinstance(verdict, str) else None
        welcome = refusal != _UNWELCOME
        if not (welcome or self.may_take(job)):
            return None
        size, seconds = self.request(job), _seconds(verdict) if refusal is None else self.run_time(job)
        fits = all(map(operator.le, size, self.size if size.gpus else self._room_without_gpus))
        if not fits or seconds is None or seconds > self.longest or (size.gpus and self.can_spare_gpus(job)):
            return None
        satisfied = refusal is None or Clauses(job, self.ad).holds(REQUIREMENTS)
        if not (satisfied or self.may_satisfy(job)):
            return None
        return Match(self, size, seconds, certain=welcome and satisfied)

    def request(self, job: classad2.ClassAd) -> Resources:
        """What a startd would give the job."""
        cpus, memory, gpus = (self._evaluate(job, name) for name in _REQUESTS)
        quanta = math.ceil(_whole(memory) / _MEMORY_QUANTUM)
        return Resources(max(_whole(cpus), 1), max(quanta, 1) * _MEMORY_QUANTUM, _whole(gpus))

    def run_time(self, job: classad2.ClassAd) -> int | None:
        """The seconds that the job declares, or None if what it declares is no number."""
        return _seconds(evaluate(self._run_time, self.ad, job))

    def can_spare_gpus(self, job: classad2.ClassAd) -> bool:
        """Whether the job uses GPUs only if some are free."""
        return self._evaluate(job, "RequiresGPU") in (0, "0")

    def may_take(self, job: classad2.ClassAd, clause: str = REQUIREMENTS) -> bool:
        """Whether the slot's requirements, or this clause of them, may be true of a real slot."""
        if self._planned is None:
            return False

        def is_unknown(reference: str) -> bool:
            scope, _, name = reference.lower().rpartition(".")
            if scope or name in job:
                return scope == "my"
            return name in self._configured or bool(_OF_SLOTS.fullmatch(reference))

        return Clauses(self._planned, job).could_hold(clause, is_unknown)

    def may_satisfy(self, job: classad2.ClassAd, clause: str = REQUIREMENTS) -> bool:
        """The same for the job's requirements. A real slot may have any attribute that the planned one lacks."""
        if (planned := self._planned) is None:
            return False

        def is_unknown(reference: str) -> bool:
            return not reference.upper().startswith("MY.") and re.sub(r"(?i)^TARGET[.]", "", reference) not in planned

        return "Requirements" in job and Clauses(job, planned).could_hold(clause, is_unknown)

    def _empty_slot(self, sample: str, published: Mapping[str, str], now: float) -> classad2.ClassAd:
        ad = parse_ad(sample)
        if not sample:
            ad.update(Arch=self.node_type.node_arch, OpSys="LINUX", HasFileTransfer=True, PartitionableSlot=True)
        ad.update(dict.fromkeys(("Name", "Machine", "CondorHooksNode", "FileSystemDomain"), PLACEHOLDER_NAME))
        for names, value in zip(("Cpus TotalCpus", "Memory TotalMemory", "GPUs TotalGPUs"), self.size):
            ad.update(dict.fromkeys(names.split(), value))
        gpus = [name for name in ad if name.startswith("GPUs_") and isinstance(ad.get(name), classad2.ClassAd)]
        if gpus:  # the real slot lists only those that were free
            ad["AvailableGPUs"] = classad2.ExprTree("{" + ", ".join(gpus) + "}")
        dies = int(now + usable(self.node_type.lifetime))
        ad.update(Disk=_whole(ad.get("TotalSlotDisk")) or 1 << 50, CondorHooksReady=True, GLIDEIN_ToDie=dies)
        ad["GLIDEIN_ToRetire"] = dies - int(self.node_type.drain_period)
        for name, text in published.items():
            ad[name] = classad2.ExprTree(text.encode("utf-8", "surrogateescape").decode("latin-1"))
        return ad

    def _evaluate(self, job: classad2.ClassAd, name: str) -> Any:
        """Most requests are plain numbers, and reading one is far cheaper than evaluating it."""
        try:
            plain = job[name]
        except KeyError:
            return None
        except Exception:  # The bindings cannot convert every literal.
            return classad2.Value.Error
        return plain if type(plain) is int else evaluate(job.lookup(name), job, self.ad)


class Match(NamedTuple):
    model: ModelSlot
    size: Resources
    run_time: float
    certain: bool  # or else only a real slot can tell


def matches(job: classad2.ClassAd, models: Iterable[ModelSlot]) -> list[Match]:
    """The slots that the job is a reason to start."""
    found: list[Match] = []
    for model in models:
        with contextlib.suppress(Exception):  # No user's expression may keep the other jobs from being counted.
            found += filter(None, [model.match(job)])
    # GPU nodes are dear. A job without GPUs brings one only if no other node would do, whatever the caps.
    if any(match.model.spares_gpus for match in found):
        return [match for match in found if match.size.gpus or not match.model.keeps_gpus]
    return found


class Autocluster(NamedTuple):
    job: classad2.ClassAd
    models: Sequence[ModelSlot]  # that could run it
    may_wait: bool = False


def job_count(autocluster: classad2.ClassAd) -> int:
    return _whole(autocluster.get("JobCount"))


def count(autoclusters: Iterable[Autocluster]) -> Mapping[JobShape, int]:
    """The number of idle jobs of each shape."""
    jobs: collections.Counter[JobShape] = collections.Counter()
    trials: dict[SlotKind, JobShape] = {}
    for job, models, may_wait in autoclusters:
        found = matches(job, models)
        for match in (match for match in found if not match.certain):
            trials.setdefault(match.model.kind, JobShape(match.size, match.run_time, frozenset([match.model.kind])))
        if certain := [match for match in found if match.certain]:
            kinds = frozenset(match.model.kind for match in certain)
            jobs[JobShape(certain[0].size, certain[0].run_time, kinds, may_wait)] += job_count(job)
    # Jobs that may match count as one job. That brings one allocation, whose real slot shows whether they do.
    jobs.update(shape for kind, shape in trials.items() if not any(kind in known.kinds for known in jobs))
    return jobs


def _seconds(declared: object) -> int | None:
    return _whole(declared) if type(declared) in (int, float) or declared is classad2.Value.Undefined else None


def _whole(value: object) -> int:
    if isinstance(value, (int, float)) and type(value) in (int, float) and 0 <= value < 2**60:
        return math.ceil(value)
    return 0
