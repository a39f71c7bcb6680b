"""Reads the idle jobs from a pool's schedds, and remembers what each node type's slot really looks like."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import classad2

from condor_hooks.common.errors import Error
from condor_hooks.condor.pool import Pool, parse_ads
from condor_hooks.gpu import ads as gpu_ads
from condor_hooks.protocol.messages import Resources
from condor_hooks.provision import matching, slot
from condor_hooks.provision.demand import Demand, SlotKind
from condor_hooks.provision.matching import ModelSlot
from condor_hooks.provision.records import SlotSample
from condor_hooks.provision.settings import DEMAND, NodeType

_FORGET_SCHEDD = 900  # as a collector does
_NAMED = 3  # of the schedds that cannot be read
_REFRESH_SPECIMEN, _FORGET_SPECIMEN = 600, 7 * 86400
# A node whose driver has failed does not show what the others have.
_GPUS_WORK = f'{gpu_ads.HEALTHY} =!= ""'
_NO_SLOT_UNIVERSES = "JobUniverse != 7 && JobUniverse != 9 && JobUniverse != 12"  # scheduler, grid and local


@dataclass(frozen=True)
class DemandQuery:
    """Which jobs count, and how often they are counted."""

    pool: Pool
    schedds: Sequence[str]  # if empty, all that the collector lists
    constraint: str
    min_idle_time: float
    interval: float


class ScheddQueues:
    def __init__(
        self,
        site: str,
        node_types: Mapping[str, NodeType],
        survey: DemandQuery,
        has_storage: bool,
        services: Callable[[], Mapping[str, str]],
    ) -> None:
        self._services = services
        self._site, self._node_types, self._survey, self._has_storage = site, node_types, survey, has_storage
        self.specimens: dict[str, SlotSample] = {}
        self._heard: dict[str, float] = {}  # when each schedd last answered, or was first known
        self._now = 0.0

    def slots(self) -> dict[str, Resources]:
        return {name: self._model(SlotKind(name, one.site_name)).size for name, one in self._node_types.items()}

    def look(self, now: float, held: set[SlotKind], running: set[str]) -> Demand | None:
        followed = any(one.policy == DEMAND for one in self._node_types.values())
        if not followed or 0 <= now - self._now < self._survey.interval:
            return None
        self._now = now
        for name in running & self._node_types.keys():
            self._learn(self._node_types[name])
        kinds = {SlotKind(name, one.site_name) for name, one in self._node_types.items()}
        models = [self._model(kind) for kind in sorted(kinds | held) if kind.node_type in self._node_types]
        schedds, unseen = self._schedds()
        autoclusters = []
        left_out: list[str] = []
        with ThreadPoolExecutor(8) as threads:
            for name, answer in [(name, threads.submit(self._read, name, models)) for name in schedds]:
                try:
                    autoclusters += answer.result()
                    self._heard[name] = now
                except Error as error:
                    # One that stays out of reach must not keep allocations in the batch queue for ever.
                    recent = now - self._heard.setdefault(name, now) < _FORGET_SCHEDD
                    (unseen if recent else left_out).append(f"the schedd {name} cannot be read: {error}")
        if len(left_out) == len(schedds):
            unseen, left_out = unseen + left_out, []
        return Demand(matching.count(autoclusters), unseen[:_NAMED], left_out[:_NAMED])

    def _schedds(self) -> tuple[list[str], list[str]]:
        """A collector that has just restarted lists none, so those of late count as well."""
        if self._survey.schedds:
            return [*self._survey.schedds], []
        known = {name for name, when in self._heard.items() if self._now - when < _FORGET_SCHEDD}
        try:
            listed = {*self._survey.pool.schedds()}
        except Error as error:
            return [], [f"the collector cannot be read: {error}"]
        self._heard = {name: when for name, when in self._heard.items() if name in listed | known}
        return sorted(listed | known), [] if listed | known else ["the collector lists no schedd"]

    def _read(self, schedd: str, models: Sequence[ModelSlot]) -> list[tuple[classad2.ClassAd, Sequence[ModelSlot]]]:
        """Whether a job can be split depends on its file names, which would make each job its own autocluster."""
        survey, splittable = self._survey, slot.splittable().replace("TARGET.", "MY.")
        idle = f"JobStatus == 1 && time() - EnteredCurrentStatus >= {survey.min_idle_time:g} && ({survey.constraint})"
        direct = [model for model in models if not self._node_types[model.kind.node_type].workload.slots_on_bridge]
        others = f"{_NO_SLOT_UNIVERSES} && ({splittable}) =!= true"
        found: list[tuple[classad2.ClassAd, Sequence[ModelSlot]]] = []
        for clause, takers in ((splittable, models), (others, direct)):
            if takers:
                attributes = {name for model in takers for name in model.job_attributes}
                found += [(ad, takers) for ad in survey.pool.autoclusters(schedd, f"{idle} && {clause}", attributes)]
        return found

    def _learn(self, node_type: NodeType) -> None:
        known = self.specimens.get(node_type.id)
        if known is None or known.knobs != self._digest(node_type) or self._now - known.time > _REFRESH_SPECIMEN:
            ours = f'CondorHooksSite == "{self._site}" && CondorHooksNodeType == "{node_type.id}"'
            with contextlib.suppress(Error):
                ad = self._survey.pool.slot(f"PartitionableSlot && CondorHooksReady && {_GPUS_WORK} && {ours}")
                if parse_ads(ad):
                    self.specimens[node_type.id] = SlotSample(self._digest(node_type), self._now, ad)

    def _model(self, kind: SlotKind) -> ModelSlot:
        node_type, known = self._node_types[kind.node_type], self.specimens.get(kind.node_type)
        if known is not None and (known.knobs != self._digest(node_type) or self._now - known.time > _FORGET_SPECIMEN):
            known = None
        return ModelSlot(self._site, node_type, kind.site_name, known.ad if known else "", self._now, self._services())

    def _digest(self, one: NodeType) -> str:
        """Of the knobs that decide what a slot looks like."""
        where = one.partition, one.clusters, one.submit_options, one.node_cpus, one.node_memory, one.node_arch
        how = one.connected, one.condor_dir, one.startd_image, one.container_runtime, one.startd_config
        what = one.node_gpus, one.cpus, one.memory, one.slot_attrs, self._has_storage
        gpus = (one.gpu_prefix, one.gpu_trials) if one.node_gpus else ()
        return hashlib.sha256(repr((where, how, (*what, *gpus))).encode()).hexdigest()
