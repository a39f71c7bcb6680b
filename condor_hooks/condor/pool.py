"""A pool's collector and schedds, through HTCondor's own tools.

The Python bindings are not used for queries: they share one configuration among all pools, and have no timeout.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import classad2

from condor_hooks.condor.ads import parse_ads
from condor_hooks.condor.job_id import JobId
from condor_hooks.condor.tools import tool

# Reading needs no identity unless the other side insists.
_ANONYMOUS = {f"SEC_CLIENT_{need}": "OPTIONAL" for need in ("AUTHENTICATION", "ENCRYPTION", "INTEGRITY")}
_MAX_IDS = 200  # in one constraint


class JobPlace(NamedTuple):
    is_idle: bool
    slot: str  # empty if it has none


@dataclass(frozen=True)
class Pool:
    collector: str  # empty for this host's own
    token_directory: str = ""

    def advertising_knobs(self) -> dict[str, str]:
        """The knobs for a tool that writes to this pool. They keep this host's own tokens from a foreign collector."""
        if not self.collector:
            return {}
        folder = self.token_directory or "/nonexistent"
        return {"COLLECTOR_HOST": self.collector, "SEC_TOKEN_SYSTEM_DIRECTORY": folder, "SEC_TOKEN_DIRECTORY": folder}

    def schedds(self) -> list[str]:
        return self._read("condor_status", "-schedd", "-af", "Name").split()

    def slot(self, constraint: str) -> str:
        """The ad of one matching slot as text, which is empty if none matches."""
        return self._read("condor_status", "-long", "-limit", "1", "-constraint", constraint).strip()

    def slots(self, constraint: str) -> list[classad2.ClassAd]:
        return parse_ads(self._read("condor_status", "-long", "-constraint", constraint))

    def any_ads(self, constraint: str, attributes: Collection[str]) -> list[classad2.ClassAd]:
        query = ["-any", "-long", "-attributes", ",".join(attributes), "-constraint", constraint]
        return parse_ads(self._read("condor_status", *query))

    def slot_values(self, constraint: str, *attributes: str) -> list[list[str]]:
        """These attributes of each matching slot. A slot is left out if one of them is not a single word."""
        lines = self._read("condor_status", "-constraint", constraint, "-af", *attributes).splitlines()
        return [words for words in map(str.split, lines) if len(words) == len(attributes)]

    def held_jobs(self, schedd: str) -> set[str]:
        """Their GlobalJobIds."""
        query = ["-allusers", "-name", schedd, "-constraint", "JobStatus == 5", "-af", "GlobalJobId"]
        return {*self._read("condor_q", *query).split()}

    def queued_jobs(self, schedd: str, ids: Collection[str]) -> set[str]:
        """Those of these GlobalJobIds whose jobs are neither removed nor complete."""
        return {*self._lines_of_jobs(schedd, ids, "JobStatus != 3 && JobStatus != 4", "GlobalJobId")}

    def job_places(self, schedd: str, ids: Collection[str]) -> dict[str, JobPlace]:
        """Of those that are not held either."""
        active = "JobStatus != 3 && JobStatus != 4 && JobStatus != 5"
        rows = map(str.split, self._lines_of_jobs(schedd, ids, active, "GlobalJobId", "JobStatus", "RemoteHost"))
        return {row[0]: JobPlace(row[1] == "1", "" if row[2] == "undefined" else row[2]) for row in rows if row[2:]}

    def _lines_of_jobs(self, schedd: str, ids: Collection[str], constraint: str, *attributes: str) -> Iterator[str]:
        ids = sorted(ids)
        for start in range(0, len(ids), _MAX_IDS):
            among = f"stringListMember(GlobalJobId, {classad2.quote(','.join(ids[start : start + _MAX_IDS]))})"
            query = ["-constraint", f"{among} && {constraint}", "-af", *attributes]
            yield from self._read("condor_q", "-allusers", "-name", schedd, *query).splitlines()

    def job(self, schedd: str, job: JobId) -> classad2.ClassAd | None:
        """Of a cluster, this is an idle job if there is one."""
        query = ["condor_q", "-allusers", "-name", schedd, "-long", "-limit", "1", "-constraint"]
        named = f"ClusterId == {job.cluster}" + (f" && ProcId == {job.proc}" if job.proc else "")
        named += f" && QDate == {job.date}" if job.date else ""
        for constraint in [named] if job.proc else [f"{named} && JobStatus == 1", named]:
            if ads := parse_ads(self._read(*query, constraint)):
                return ads[0]
        return None

    def jobs(self, schedd: str, constraint: str, limit: int) -> list[classad2.ClassAd]:
        """Without a name, the schedd is this host's."""
        query = ["-allusers", *(["-name", schedd] if schedd else []), "-long", "-limit", str(limit)]
        return parse_ads(self._read("condor_q", *query, "-constraint", constraint))

    def autoclusters(self, schedd: str, constraint: str, attributes: Collection[str]) -> list[classad2.ClassAd]:
        """One ad, with a JobCount, for all jobs that agree in these attributes and in those that they refer to.

        The schedd's own autoclusters cannot be used: they have only the attributes that existing slots refer to.
        """
        # The schedd applies the constraint to the jobs, and again to the ads that it has made of them.
        either = f"GlobalJobId is undefined || ({constraint})"
        query = ["-allusers", "-name", schedd, "-group-by", "-long", "-attributes", ",".join(sorted(attributes))]
        return parse_ads(self._read("condor_q", *query, "-constraint", either))

    def _read(self, *argv: str) -> str:
        knobs = {**_ANONYMOUS, **({"SEC_TOKEN_DIRECTORY": self.token_directory} if self.token_directory else {})}
        if self.collector:
            knobs["COLLECTOR_HOST"] = self.collector
        return tool(*argv, knobs=knobs)
