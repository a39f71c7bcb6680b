"""The work on one owner's part of a batch. Each method runs in a child of its own, as that owner."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged, Error, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.lumberjack import calls, endings, events, outputs, schedd
from condor_hooks.lumberjack.inputs import Packer
from condor_hooks.lumberjack.records import Ending, Finished, Journal, Packed
from condor_hooks.lumberjack.urls import Plugins
from condor_hooks.protocol import archive, batch

_WITHDRAWN = f"(JobStatus == {batch.HELD} || JobStatus == {batch.REMOVED})"


@dataclass(frozen=True)
class Part:
    batch: str
    number: int
    account: str
    folder: str  # an empty one that belongs to the owner
    plugin_paths: Sequence[str]

    @property
    def _ours(self) -> str:
        return schedd.in_batch(self.batch, self.account)

    def pause(self, jobs: Collection[str], condition: str, site_name: str) -> int:
        """HTCondor pauses whole clusters. These jobs stay paused if they meet the condition, and the rest go on."""
        clusters = {*map(schedd.cluster_of, jobs)}
        schedd.export(clusters, self.account, self.folder)
        taken = [job for job in schedd.without_batch(clusters, self.account, condition) if job in jobs]
        schedd.assign(taken, self.batch, site_name)
        return len(taken)

    def release_others(self, clusters: Collection[int]) -> int:
        schedd.release(jobs := schedd.without_batch({*clusters}, self.account))
        return len(jobs)

    def release(self) -> int:
        schedd.release(jobs := [*schedd.accounts(f"{self._ours} && !{_WITHDRAWN}")])
        return len(jobs)

    def pack(self) -> Packed:
        """Writes the part's size and bytes to the caller."""
        packer = Packer(Plugins(self.plugin_paths, self.folder), self.folder)
        part = packer.pack(schedd.ads(self._ours))
        sys.stdout.buffer.write(calls.MARK + codec.dumps(calls.Reply(size=part.size)) + b"\n")
        sys.stdout.buffer.writelines(part.chunks())
        sys.stdout.buffer.flush()
        return Packed(part.blob, self._journal(packer.holds))

    def receive(self, bundles: Sequence[str]) -> Journal:
        """Reads their bytes from the caller, and puts the files of the jobs that are still wanted in place."""
        results: dict[str, tuple[batch.Result, str]] = {}
        damaged = []
        for name in bundles:
            bundle, folder = batch.parse_bundle_name(name), os.path.join(self.folder, name)
            assert bundle is not None
            os.mkdir(folder)
            try:
                manifest = archive.extract(sys.stdin.buffer.read, bundle.blob, folder, bundle.blob.size)
                listed = codec.unseal(batch.Results, manifest).jobs
            except Refused as error:  # Its jobs stay paused until their batch ends.
                damaged += [name] * isinstance(error, Damaged)
                remove_tree(folder)
            else:
                results.update((result.id, (result, folder)) for result in listed if endings.is_possible(result))
        plugins, found = Plugins(self.plugin_paths, self.folder), []
        for job in schedd.ads(f"{self._ours} && !{_WITHDRAWN}", results):
            result, folder = results[schedd.job_id(job)]
            try:
                if result.status != batch.REMOVED:
                    outputs.deliver(job, os.path.join(folder, result.id), plugins)
                found.append(endings.of_result(job, result))
            except (Error, OSError) as error:
                found.append(endings.after_failed_transfer(job, error, False, result))
        return self._journal(found)._replace(damaged=damaged)

    def withdrawn(self) -> Journal:
        return self._journal([*map(endings.of_withdrawn, schedd.ads(f"{self._ours} && {_WITHDRAWN}"))])

    def finish(self, journal: Journal) -> Finished:
        """Tell the schedd and the logs. After a crash at any step, this can be done again."""
        paused = schedd.accounts(self._ours)
        waiting = [ending for ending in journal.endings if ending.job in paused]
        if results := {ending.job: ending.attributes for ending in waiting if ending.attributes}:
            schedd.import_results(results, self.folder)
        schedd.release([ending.job for ending in waiting if not ending.attributes])
        paused = schedd.accounts(self._ours)  # One that was held or removed meanwhile has not taken its result.
        ended = [ending for ending in journal.endings if ending.job not in paused]
        events.write(ended, journal.log_sizes)
        return Finished([ending.run for ending in ended if ending.run])

    def _journal(self, found: list[Ending]) -> Journal:
        return Journal(self.number, found, events.log_sizes(found))
