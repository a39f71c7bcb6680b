"""The ways in which a running job reaches the site's storage: condor-hooks-stage, and xrootd."""

import socket
from typing import Callable, List

from condor_hooks.agent.jobs.queue_client import QueueClient
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.jobs.stage_server import StageServer
from condor_hooks.agent.jobs.staging_area import StagingArea
from condor_hooks.agent.xrootd.endpoint import Endpoint
from condor_hooks.protocol.messages import Job


class DataAccess:
    def __init__(self, job: Job, sandbox: Sandbox, staging: StagingArea, wake: Callable[[], object]) -> None:
        self.queue = QueueClient(staging, job.routes.algorithm if job.routes else "", wake)
        self.stages = StageServer(self.queue if job.routes else None, sandbox)
        self.xrootd = Endpoint(job.xrootd or (), self.queue, sandbox.incoming, sandbox.hosts_file)

    @property
    def sockets(self) -> List[socket.socket]:
        return self.xrootd.sockets

    def close(self) -> None:
        self.stages.close()
        self.xrootd.close()
