"""An attempt's archives on the shared filesystem: its input, its renewed credentials and its output."""

import functools
import logging
import os
from typing import Callable, List, Optional, Tuple, TypeVar

from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.errors import JobError, NodeError
from condor_hooks.agent.jobs import output_urls, packing
from condor_hooks.agent.jobs.agent_link import AgentLink
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.jobs.staging_area import StagingArea
from condor_hooks.agent.rendezvous import LATE_HEARTBEATS
from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.common.retry import retry
from condor_hooks.protocol import layout
from condor_hooks.protocol.archive import Archive
from condor_hooks.protocol.messages import Blob, Job

T = TypeVar("T")
log = logging.getLogger(__name__)


class Archives:
    def __init__(
        self, context: NodeContext, attempt: str, sandbox: Sandbox, staging: StagingArea, link: AgentLink
    ) -> None:
        self._context, self._attempt, self._link = context, attempt, link
        self._sandbox, self._staging = sandbox, staging
        self._heartbeat = context.settings.heartbeat_interval
        self._credentials_serial = 0
        self.output_path = context.shared(context.node.output(attempt))

    def receive_input(self) -> Job:
        path = self._context.shared(self._context.node.input(self._attempt))

        def unpack() -> Job:
            with open(path, "rb") as source:
                return self._sandbox.unpack(
                    lambda size: self._link.unless_abandoned(source.read(size)), self._link.order.input
                )

        try:
            job = retry(unpack, (FileNotFoundError, Damaged), LATE_HEARTBEATS * self._heartbeat, self._link.wait)
        except (FileNotFoundError, Damaged) as error:
            raise NodeError("The job's input did not arrive whole: %s" % error) from None
        except Refused as error:
            raise JobError("The job's input was refused: %s" % error) from None
        remove_tree(path)
        return job

    def refresh_credentials(self) -> None:
        blob, serial = self._link.order.credentials, self._link.order.credentials_serial
        if blob is not None and serial != self._credentials_serial:
            path = self._context.shared(self._context.node.credentials(self._attempt, serial))
            try:
                with open(path, "rb") as source:
                    self._sandbox.refresh_credentials(source.read, blob)
            except (OSError, Refused) as error:
                log.info("attempt %s: no new credentials yet: %s", self._attempt, error)
                return
            self._credentials_serial = serial
            remove_tree(path)

    def send_output(self, job: Job) -> Tuple[Blob, Optional[List[str]]]:
        """Put what is bound for URLs into the staging area, and the rest into the output archive.

        Returns the archive's blob, and the numbers of the folders in the staging area.
        """
        found, changes = self._sandbox.output(job)
        members, files_by_host = output_urls.divert(job, found)
        stages = {}
        for diverted in files_by_host:
            number, algorithm = self._staging.next_number(), job.routes.algorithm if job.routes else ""
            files = [(name, os.fsencode(self._sandbox.locate(self._sandbox.path(name))), url) for name, url in diverted]
            stages[number] = self._write_shared(
                functools.partial(self._staging.put, number, files, algorithm, self._link.wait)
            )
        output = packing.archive(job, changes._replace(stages=stages or None), members)
        staged = [*stages, self._staging.next_number()] if stages else None
        if staged:
            self.output_path = self._context.shared(layout.staged_archive(self._attempt, staged[-1]))
            self._write_shared(lambda: os.makedirs(os.path.dirname(self.output_path), exist_ok=True))
        return self.write_archive(self.output_path, output), staged

    def write_archive(self, path: str, archive: Archive) -> Blob:
        self._write_shared(lambda: write_atomically(path, map(self._link.unless_abandoned, archive.chunks())))
        return archive.blob

    def _write_shared(self, write: Callable[[], T]) -> T:
        """A full filesystem is waited out for as long as the lease, because the job's work is worth more."""
        try:
            return retry(write, (OSError, Damaged), self._context.settings.lease, self._link.wait, self._heartbeat)
        except (OSError, Damaged) as error:
            raise NodeError("Cannot write the job's output to the shared filesystem: %s" % error) from None
