"""A job that matches several sites of one bridge is left to the first of them that can soon run it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import classad2

from condor_hooks.provision import matching
from condor_hooks.provision.demand import Demand
from condor_hooks.provision.matching import ModelSlot
from condor_hooks.provision.plan import Plan
from condor_hooks.provision.records import RUNNING, Offer, Situation

_LONG_WAIT = 3600


class Earlier(NamedTuple):
    """A node type that an earlier site offers."""

    site: str
    model: ModelSlot
    unplaced: int


Offers = Callable[[float], Sequence[Earlier]]  # at a time, in the order of the sites


def no_offers(now: float) -> Sequence[Earlier]:
    return ()


def patience(max_job_wait: float) -> float:
    """Once a job or an allocation has waited for so long, another site may well be sooner."""
    return max(_LONG_WAIT, max_job_wait)


def offer(situation: Situation, demand: Demand, plan: Plan, max_job_wait: float) -> Offer:
    awaited = (live.allocation for live in situation.held if not (live.nodes.seen or live.allocation.draining))
    is_slow = any(situation.now - allocation.submitted > patience(max_job_wait) for allocation in awaited)
    doubtful = {*situation.hindrances, *(situation.gaps or ())}
    is_open = situation.order == RUNNING and not (is_slow or demand.unseen or demand.left_out)
    unplaced = {name: jobs for name, jobs in plan.unplaced.items() if is_open and name not in doubtful}
    return Offer(situation.now, unplaced, {**demand.services})


def takers(job: classad2.ClassAd, earlier: Sequence[Earlier]) -> list[Earlier]:
    """Those that would surely run the job. None is asked to spend a GPU node on a job without GPUs."""
    found = matching.matches(job, [other.model for other in earlier])
    models = [match.model for match in found if match.certain and (match.size.gpus or not match.model.keeps_gpus)]
    return [other for other in earlier if other.model in models]


class Division:
    """Takes from one site's idle jobs those that earlier sites have room for."""

    def __init__(self) -> None:
        self._overflow: collections.Counter[Earlier] = collections.Counter()
        self._left_to: collections.Counter[str] = collections.Counter()

    def keeps(self, autocluster: matching.Autocluster, earlier: Sequence[Earlier]) -> bool:
        """Whether any job of this autocluster remains. Its JobCount is lowered to their number."""
        job, own, _ = autocluster
        if not (earlier and matching.matches(job, own) and (others := takers(job, earlier))):
            return True
        # The last site has counted only what those before it had no room for.
        last = min((other for other in others if other.site == others[-1].site), key=lambda other: other.unplaced)
        jobs = matching.job_count(job)
        kept = job["JobCount"] = min(jobs, last.unplaced - self._overflow[last])
        self._overflow[last] += kept
        self._left_to[others[0].site] += jobs - kept
        return bool(kept)

    def notes(self) -> Iterator[str]:
        for site, jobs in (+self._left_to).items():
            yield f"{jobs} more {'is' if jobs == 1 else 'are'} left to the earlier site {site}"
