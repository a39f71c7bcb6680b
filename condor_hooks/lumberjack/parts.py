"""The work on one owner's part of a batch.

Root asks the schedd, since a user can make her own condor_q say anything. The rest is done as the owner.
"""

from __future__ import annotations

import os
import pwd
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from condor_hooks.common import codec
from condor_hooks.common.disk import padded
from condor_hooks.common.errors import Damaged, Error, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.condor.jobad import Ad
from condor_hooks.lumberjack import calls, endings, events, outputs, schedd
from condor_hooks.lumberjack.inputs import Packer
from condor_hooks.lumberjack.owners import do_as, run_as
from condor_hooks.lumberjack.records import Ending, Journal, Packed, Unpacked
from condor_hooks.lumberjack.urls import Plugins
from condor_hooks.protocol import archive, batch


@dataclass(frozen=True)
class Part:
    batch: str
    created: float
    number: int
    account: pwd.struct_passwd
    folder: str  # an empty one that belongs to the owner
    plugin_paths: Sequence[str]

    def pause(self, jobs: Collection[str], condition: str, site_name: str) -> int:
        """HTCondor pauses whole clusters. These jobs join the batch if they still meet the condition."""
        clusters, name = {*map(schedd.cluster_of, jobs)}, self.account.pw_name
        stale = schedd.once_in_a_batch(name)
        do_as(self.account, lambda: schedd.export(clusters, stale, self.folder))
        taken = [job for job in schedd.without_batch(clusters, name, condition) if job in jobs]
        do_as(self.account, lambda: schedd.assign(taken, self.batch, site_name))
        return len(taken)

    def pack(self) -> Packed:
        """Writes the part's size and bytes to the caller."""
        jobs = schedd.ads(self._wanted)

        def write() -> Packed:
            packer = Packer(Plugins(self.plugin_paths, self.folder), self.folder)
            part = packer.pack(jobs)
            sys.stdout.buffer.write(calls.MARK + codec.dumps(calls.Reply(size=part.size)) + b"\n")
            for chunk in padded(packer.chunks(part), part.size):
                sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
            return Packed(part.blob if packer.is_whole else None, self._journal(packer.holds))

        return run_as(self.account, Packed, write)

    def receive(self, bundles: Sequence[str]) -> tuple[Journal, list[str]]:
        """Reads their bytes from the caller, and puts the wanted jobs' files in place. Names those that are damaged."""
        unpacked = run_as(self.account, Unpacked, lambda: self._unpack(bundles))
        results = {result.id: (result, name) for name, listed in unpacked.results.items() for result in listed}
        jobs, plugins = schedd.ads(self._wanted, results), Plugins(self.plugin_paths, self.folder)

        def deliver(job: Ad) -> Ending:
            result, bundle = results[schedd.job_id(job)]
            try:
                if result.status != batch.REMOVED:
                    outputs.deliver(job, os.path.join(self.folder, bundle, result.id), plugins)
            except (Error, OSError) as error:
                return endings.after_failed_transfer(job, error, False, result)
            return endings.of_result(job, result)

        return run_as(self.account, Journal, lambda: self._journal([*map(deliver, jobs)])), unpacked.damaged

    def withdrawn(self) -> Journal:
        jobs = schedd.ads(f"{self._ours} && {schedd.withdrawn(self.created)}")
        return run_as(self.account, Journal, lambda: self._journal([*map(endings.of_withdrawn, jobs)]))

    def finish(self, journal: Journal) -> list[calls.JobRun]:
        """Tell the schedd and the logs. After a crash at any step, this can be done again."""
        paused = schedd.accounts(self._ours)
        waiting = [ending for ending in journal.endings if ending.job in paused]
        results = {ending.job: ending.attributes for ending in waiting if not ending.is_withdrawn}
        withdrawn = {ending.job: ending.attributes for ending in waiting if ending.is_withdrawn}
        do_as(self.account, lambda: self._tell_schedd(results, withdrawn))
        paused = schedd.accounts(self._ours)  # One that was held or removed meanwhile has not taken its result.
        ended = [ending for ending in journal.endings if ending.job not in paused]
        do_as(self.account, lambda: events.write(ended, journal.log_sizes))
        return [ending.run for ending in ended if ending.run]

    @property
    def _ours(self) -> str:
        return schedd.in_batch(self.batch, self.account.pw_name)

    @property
    def _wanted(self) -> str:
        return f"{self._ours} && !{schedd.withdrawn(self.created)}"

    # As the owner.

    def _unpack(self, bundles: Sequence[str]) -> Unpacked:
        """The jobs of a bundle that is refused stay paused until their batch ends."""
        unpacked = Unpacked({}, [])
        for name in bundles:
            bundle, folder = batch.parse_bundle_name(name), os.path.join(self.folder, name)
            assert bundle is not None
            os.mkdir(folder)
            try:
                manifest = archive.extract(sys.stdin.buffer.read, bundle.blob, folder, bundle.blob.size)
                unpacked.results[name] = [*filter(endings.is_possible, codec.unseal(batch.Results, manifest).jobs)]
            except Refused as error:
                unpacked.damaged.extend([name] * isinstance(error, Damaged))
                remove_tree(folder)
        return unpacked

    def _tell_schedd(self, results: Mapping[str, dict[str, str]], withdrawn: Mapping[str, dict[str, str]]) -> None:
        if results:
            schedd.import_results(results, self.folder)
        schedd.set_attributes(withdrawn)
        schedd.release([*withdrawn])

    def _journal(self, found: list[Ending]) -> Journal:
        return Journal(self.number, found, events.log_sizes(found))
