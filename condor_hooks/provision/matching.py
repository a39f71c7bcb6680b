"""Which idle jobs would match a node type's slot, by ClassAd matching against a slot that may not exist yet."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import classad2

from condor_hooks.condor.ads import parse_ad
from condor_hooks.protocol.messages import Resources, usable
from condor_hooks.provision import slot
from condor_hooks.provision.demand import JobShape, SlotKind, gpu_reserve, longest_job, room_for
from condor_hooks.provision.settings import NodeType

_REQUESTS = ("RequestCpus", "RequestMemory", "RequestGPUs")
_MEMORY_QUANTUM = 128  # to which a startd rounds a request up
# The attributes that are not known until a real slot has advertised them.
_UNKNOWN_IN_ADVANCE = re.compile(
    r"(?i)(TARGET\.)?(OpSys.+|Microarch|has_(avx|sse|ssse).*|Utsname.+|Condor(Version|Platform)|AvailableGPUs"
    r"|Has(Container|Singularity|SIF|SandboxImage|DockerURL|UserNamespaces|Job(Deferral|TransferPlugins)"
    r"|FileTransferPluginMethods|SelfCheckpointTransfers)"
    r"|GPUs_.+|CUDA.+|.+_(CUDA_SUPPORTED_RUNTIMES|NVIDIA_DRIVER_VERSION)|CondorHooks(GPUScore|Confinement))"
)
_COUNT_MATCHES = re.compile(r"(?i)countMatches\((MY\.)?RequireGPUs, ?(TARGET\.)?AvailableGPUs\)")
# HTCondor 25 gives every job a requirement on disk that is an error on a slot without a version.
_OLDEST_VERSION = "$CondorVersion: 23.9.0 2024-08-08 $"
_PLACEHOLDER_NAME = "unallocated.invalid"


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

    `services` holds the attributes in which a split slot would now describe the site's services.
    """

    def __init__(
        self, site: str, node_type: NodeType, site_name: str, sample: str, now: float, services: Mapping[str, str]
    ) -> None:
        self.kind, self.is_real = SlotKind(node_type.id, site_name), bool(sample)
        ad = self._ad = parse_ad(sample)
        self.size = slot_size(node_type, sample)
        self._longest, self._reserved = longest_job(node_type.lifetime), gpu_reserve(node_type, self.size)
        self.keeps_gpus = bool(node_type.node_gpus and node_type.gpu_reserved_cpus)
        self.spares_gpus = bool(node_type.max_allocations and not node_type.node_gpus)
        if not sample:
            ad.update(Arch=node_type.node_arch, OpSys="LINUX", HasFileTransfer=True, PartitionableSlot=True)
        ad.update(dict.fromkeys(("Name", "Machine", "CondorHooksNode", "FileSystemDomain"), _PLACEHOLDER_NAME))
        for names, value in zip(("Cpus TotalCpus", "Memory TotalMemory", "GPUs TotalGPUs"), self.size):
            ad.update(dict.fromkeys(names.split(), value))
        gpus = [name for name in ad if name.startswith("GPUs_") and isinstance(ad.get(name), classad2.ClassAd)]
        if gpus:  # the real slot lists only those that were free
            ad["AvailableGPUs"] = classad2.ExprTree("{" + ", ".join(gpus) + "}")
        dies = int(now + usable(node_type.lifetime))
        ad.update(Disk=_whole(ad.get("TotalSlotDisk")) or 1 << 50, CondorHooksReady=True, GLIDEIN_ToDie=dies)
        ad["GLIDEIN_ToRetire"] = dies - int(node_type.drain_period)
        # START's other clauses are left out: the query selects jobs that can be split, and `pack` checks run times.
        start = f"{slot.confined_or_named(node_type)} && ({node_type.start})"
        published = {**slot.attributes(site, node_type, site_name), "Requirements": start}
        if services and node_type.workload.slots_on_bridge:
            published.update(services, Requirements=f"{slot.SERVED} && {start}")
        for name, text in published.items():
            ad[name] = classad2.ExprTree(text.encode("utf-8", "surrogateescape").decode("latin-1"))
        self._unversioned = classad2.ClassAd()
        if not sample:
            self._unversioned.update(ad)
            ad.setdefault("CondorVersion", _OLDEST_VERSION)
        self._run_time = ad.lookup("CondorHooksRunTime")
        references = [*ad.externalRefs(ad.lookup("Requirements")), *ad.externalRefs(self._run_time)]
        self.job_attributes = {
            "Requirements",
            "RequiresGPU",
            *_REQUESTS,
            *(name.rpartition(".")[2] for name in references),
        }

    def request(self, job: classad2.ClassAd) -> tuple[Resources, float] | None:
        """The job's resources and run time on this slot, or None if the job is no reason to start such a slot."""
        if not job.matches(self._ad):  # This evaluates the slot's requirements, not the job's.
            return None
        cpus, memory, gpus = (self._evaluate(job, name) for name in _REQUESTS)
        quanta = math.ceil(_whole(memory) / _MEMORY_QUANTUM)
        size = Resources(max(_whole(cpus), 1), max(quanta, 1) * _MEMORY_QUANTUM, _whole(gpus))
        if size.gpus and self._evaluate(job, "RequiresGPU") in (0, "0"):  # It uses GPUs only if some are free.
            return None
        seconds = self._run_time.eval(self._ad, job)
        if type(seconds) not in (int, float) and seconds is not classad2.Value.Undefined:
            return None
        room = room_for(size, self.size, self._reserved)
        fits = all(need <= have for need, have in zip(size, room)) and _whole(seconds) <= self._longest
        return (size, _whole(seconds)) if fits else None

    def satisfies(self, job: classad2.ClassAd) -> bool:
        return bool(self._ad.matches(job))

    def may_satisfy(self, job: classad2.ClassAd) -> bool:
        """Whether the job's requirements depend on attributes that are unknown until a real slot has run."""
        if self.is_real or "Requirements" not in job:
            return False
        # Where the devices are unknown, countMatches is 0 and not undefined.
        text = _COUNT_MATCHES.sub("TARGET.AvailableGPUs", repr(job.lookup("Requirements")))
        requirements = classad2.ExprTree(text) if "AvailableGPUs" in text else job.lookup("Requirements")
        if requirements.eval(job, self._unversioned) is False:
            return False
        return any(map(_UNKNOWN_IN_ADVANCE.fullmatch, job.externalRefs(requirements)))

    def _evaluate(self, job: classad2.ClassAd, name: str) -> Any:
        return job.lookup(name).eval(job, self._ad) if name in job else None


class _Match(NamedTuple):
    model: ModelSlot
    size: Resources
    run_time: float
    certain: bool  # or else only a real slot can tell


def _matches(job: classad2.ClassAd, models: Iterable[ModelSlot]) -> list[_Match]:
    matches = []
    for model in models:
        with contextlib.suppress(Exception):  # a user's expression can yield what the bindings cannot convert
            request = model.request(job)
            if request is not None and ((certain := model.satisfies(job)) or model.may_satisfy(job)):
                matches.append(_Match(model, *request, certain))
    return matches


def count(autoclusters: Iterable[tuple[classad2.ClassAd, Iterable[ModelSlot]]]) -> Mapping[JobShape, int]:
    """The number of idle jobs of each shape. Each autocluster comes with the slots that could run it."""
    jobs: collections.Counter[JobShape] = collections.Counter()
    trials: dict[SlotKind, JobShape] = {}
    for job, models in autoclusters:
        matches = _matches(job, models)
        # GPU nodes are dear. A job without GPUs brings one only if no other node would do, whatever the caps.
        if any(match.model.spares_gpus for match in matches):
            matches = [match for match in matches if match.size.gpus or not match.model.keeps_gpus]
        for match in (match for match in matches if not match.certain):
            trials.setdefault(match.model.kind, JobShape(match.size, match.run_time, frozenset([match.model.kind])))
        if certain := [match for match in matches if match.certain]:
            kinds = frozenset(match.model.kind for match in certain)
            jobs[JobShape(certain[0].size, certain[0].run_time, kinds)] += _whole(job.get("JobCount"))
    # Jobs that may match count as one job. That brings one allocation, whose real slot shows whether they do.
    jobs.update(shape for kind, shape in trials.items() if not any(kind in known.kinds for known in jobs))
    return jobs


def _whole(value: object) -> int:
    if isinstance(value, (int, float)) and type(value) in (int, float) and 0 <= value < 2**60:
        return math.ceil(value)
    return 0
