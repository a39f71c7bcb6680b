"""Reads the idle jobs from a pool's schedds, and remembers what each node type's slot really looks like."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from condor_hooks.common.errors import Error
from condor_hooks.condor.ads import parse_ad
from condor_hooks.condor.pool import Pool
from condor_hooks.protocol import gpu_ads
from condor_hooks.protocol.messages import Resources
from condor_hooks.provision import batches, matching, slot
from condor_hooks.provision.demand import Demand, SlotKind
from condor_hooks.provision.matching import Autocluster, ModelSlot
from condor_hooks.provision.records import Allocation, SlotSample
from condor_hooks.provision.settings import DEMAND, NodeType
from condor_hooks.provision.sharing import Division, Earlier, Offers, no_offers, patience

_FORGET_SCHEDD = 900  # as a collector does
_NAMED = 3  # Only this many unreadable schedds are named.
_REFRESH_SAMPLE, _FORGET_SAMPLE = 600, 7 * 86400
_SAMPLED = 20  # A sample is sought in this many allocations.
# A node whose driver has failed does not show what the others have.
_GPUS_WORK = f'{gpu_ads.HEALTHY} =!= ""'
_IDLE_FOR = "time() - EnteredCurrentStatus"
_NO_SLOT_UNIVERSES = "JobUniverse != 7 && JobUniverse != 9 && JobUniverse != 12"  # scheduler, grid and local


@dataclass(frozen=True)
class DemandQuery:
    """Which jobs count, and how often they are counted."""

    pool: Pool
    schedds: Sequence[str]  # if empty, all that the collector lists
    constraint: str
    min_idle_time: float
    interval: float
    export_schedd: str = ""  # the one whose jobs can go into batches
    max_job_wait: float = 0.0


class ScheddQueues:
    def __init__(
        self,
        site: str,
        node_types: Mapping[str, NodeType],
        query: DemandQuery,
        storage: object,
        services: Callable[[], Mapping[str, str]],
        earlier: Offers = no_offers,
    ) -> None:
        """`storage` changes with what the slots say of the site's storage."""
        self._services, self.earlier = services, earlier
        self._site, self._node_types, self._query, self._storage = site, node_types, query, storage
        self.slot_samples: dict[str, SlotSample] = {}
        self._last_answer: dict[str, float] = {}  # when each schedd last answered, or was first known
        self._now = 0.0

    def slots(self) -> dict[str, Resources]:
        samples = {name: self._sample(node_type, self._now) for name, node_type in self._node_types.items()}
        return {name: matching.slot_size(self._node_types[name], sample) for name, sample in samples.items()}

    def look(self, now: float, held: set[SlotKind], running: Mapping[str, Allocation]) -> Demand | None:
        followed = any(node_type.policy == DEMAND for node_type in self._node_types.values())
        if not followed or 0 <= now - self._now < self._query.interval:
            return None
        self._now = now
        for name in {allocation.node_type for allocation in running.values()} & self._node_types.keys():
            self._refresh_sample(self._node_types[name], running)
        kinds = {SlotKind(name, node_type.site_name) for name, node_type in self._node_types.items()}
        models = [self.model(kind, now) for kind in sorted(kinds | held) if kind.node_type in self._node_types]
        schedds, unseen = self._schedds()
        autoclusters, earlier, division = [], self.earlier(now), Division()
        left_out: list[str] = []
        with ThreadPoolExecutor(8) as threads:
            for name, answer in [(name, threads.submit(self._read, name, models, earlier)) for name in schedds]:
                try:
                    autoclusters += [one for one, others in answer.result() if division.keeps(one, others)]
                    self._last_answer[name] = now
                except Error as error:
                    # A schedd that stays out of reach must not keep allocations in the batch queue for ever.
                    recent = now - self._last_answer.setdefault(name, now) < _FORGET_SCHEDD
                    (unseen if recent else left_out).append(f"the schedd {name} cannot be read: {error}")
        if len(left_out) == len(schedds):
            unseen, left_out = unseen + left_out, []
        jobs = matching.count(autoclusters)
        return Demand(jobs, unseen[:_NAMED], left_out[:_NAMED], [*division.notes()], self._services())

    def model(self, kind: SlotKind, now: float) -> ModelSlot:
        node_type = self._node_types[kind.node_type]
        sample = self._sample(node_type, now)
        outdated = bool(sample) and self.slot_samples[node_type.id].setup != slot.setup(node_type)
        return ModelSlot(self._site, node_type, kind.site_name, sample, now, self._services(), outdated)

    def _schedds(self) -> tuple[list[str], list[str]]:
        """The schedds, and why some may be missing. Recent ones are kept, since a restarted collector lists none."""
        if self._query.schedds:
            return [*self._query.schedds], []
        known = {name for name, when in self._last_answer.items() if self._now - when < _FORGET_SCHEDD}
        try:
            listed = {*self._query.pool.schedds()}
        except Error as error:
            return [], [f"the collector cannot be read: {error}"]
        self._last_answer = {name: when for name, when in self._last_answer.items() if name in listed | known}
        return sorted(listed | known), [] if listed | known else ["the collector lists no schedd"]

    def _read(
        self, schedd: str, models: Sequence[ModelSlot], earlier: Sequence[Earlier]
    ) -> list[tuple[Autocluster, Sequence[Earlier]]]:
        """Whether a job can be split depends on its file names, so the schedd tests that before it groups the jobs."""
        query, splittable = self._query, slot.SPLITTABLE.replace("TARGET.", "MY.")
        idle = f"JobStatus == 1 && {_IDLE_FOR} >= {query.min_idle_time:g} && ({query.constraint})"
        idle += f" && {batches.NOT_PAUSED}"
        exporting = [model for model in models if model.node_type.workload.exports]
        models = [model for model in models if model not in exporting]
        direct = [model for model in models if not model.node_type.workload.slots_on_bridge]
        earlier_direct = [other for other in earlier if not other.model.node_type.workload.slots_on_bridge]
        groups: list[tuple[str, Sequence[ModelSlot], Sequence[Earlier]]] = [
            (splittable, models, earlier),
            (f"{_NO_SLOT_UNIVERSES} && ({splittable}) =!= true", direct, earlier_direct),
            (batches.EXPORTABLE.replace("TARGET.", "MY."), exporting if schedd == query.export_schedd else [], []),
        ]
        found: list[tuple[Autocluster, Sequence[Earlier]]] = []
        for clause, own, others in (group for group in groups if group[1]):
            attributes = {name for model in (*own, *(one.model for one in others)) for name in model.job_attributes}
            shared_for = patience(query.max_job_wait) if others else 0
            for age, below in _ages({query.max_job_wait, shared_for} - {0}):
                ads = query.pool.autoclusters(schedd, f"{idle}{age} && {clause}", attributes)
                may_wait, takers = below <= query.max_job_wait, others if below <= shared_for else []
                found += [(Autocluster(ad, own, may_wait), takers) for ad in ads]
        return found

    def _refresh_sample(self, node_type: NodeType, running: Mapping[str, Allocation]) -> None:
        """A node keeps the settings with which it was submitted, so one with today's is preferred."""
        today = slot.setup(node_type)
        current = [name for name, allocation in running.items() if allocation.setup == today][-_SAMPLED:]
        knobs, setup, known = self._digest(node_type), today if current else None, self.slot_samples.get(node_type.id)
        is_recent = known is not None and self._now - known.time <= _REFRESH_SAMPLE
        if known and is_recent and known.knobs == knobs and setup in (None, known.setup):
            return
        ours = f'CondorHooksSite == "{self._site}" && CondorHooksNodeType == "{node_type.id}"'
        if current:
            ours += f' && stringListMember(CondorHooksAllocation, "{",".join(current)}")'
        with contextlib.suppress(Error):
            ad = self._query.pool.slot(f"PartitionableSlot && CondorHooksReady && {_GPUS_WORK} && {ours}")
            if parse_ad(ad):
                self.slot_samples[node_type.id] = SlotSample(knobs, self._now, ad, setup)

    def _sample(self, node_type: NodeType, now: float) -> str:
        """The ad of a real slot of this type, unless it is too old or the knobs have changed since."""
        known = self.slot_samples.get(node_type.id)
        if known is None or known.knobs != self._digest(node_type) or now - known.time > _FORGET_SAMPLE:
            return ""
        return known.ad

    def _digest(self, knobs: NodeType) -> str:
        """A hash of the knobs that shape a slot. It is stored with each sample, so its input must not change."""
        queue = knobs.partition, knobs.clusters, knobs.submit_options
        where = *queue, knobs.node_cpus, knobs.node_memory, knobs.node_arch
        how = knobs.connected, knobs.condor_dir, knobs.startd_image, knobs.container_runtime, knobs.startd_config
        what = knobs.node_gpus, knobs.cpus, knobs.memory, knobs.slot_attrs, self._storage
        gpus = (knobs.gpu_prefix, knobs.gpu_trials) if knobs.node_gpus else ()
        pod = (knobs.pod,) if knobs.pod else ()
        return hashlib.sha256(repr((where, how, (*what, *gpus, *pod))).encode()).hexdigest()


def _ages(limits: Collection[float]) -> Iterator[tuple[str, float]]:
    """Clauses that divide the jobs at these times for which they have been idle, each with its upper end."""
    above = ""
    for limit in sorted(limits):
        yield f"{above} && {_IDLE_FOR} < {limit:.0f}", limit
        above = f" && {_IDLE_FOR} >= {limit:.0f}"
    yield above, math.inf
