"""A connected node's GPUs, which the agent surveys and describes to the startd."""

import os

from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.gpus.probe import HEARTBEATS_PER_SURVEY, GpuMonitor
from condor_hooks.common.files import write_atomically
from condor_hooks.common.text import bytes_of
from condor_hooks.protocol import gpu_slot
from condor_hooks.protocol.gpus import Survey
from condor_hooks.protocol.messages import StartdSettings


class NodeGpus:
    def __init__(self, context: NodeContext, settings: StartdSettings) -> None:
        interval = HEARTBEATS_PER_SURVEY * context.settings.heartbeat_interval
        self._monitor = GpuMonitor(context.settings.gpus, interval, os.path.join(context.scratch, "driver.lock"))
        self._settings = settings
        self._file = os.path.join(context.scratch, "address", "gpus.conf")  # Starters can read this folder.
        self._written = b""

    @property
    def survey(self) -> Survey:
        return self._monitor.survey

    def update(self) -> bool:
        """Returns whether the startd's configuration has changed. Raises OSError."""
        survey, prefix = self._monitor.poll(), self._settings.gpu_prefix
        if prefix is None:
            return False
        text = bytes_of(gpu_slot.configuration(survey, prefix, self._settings.gpu_reserved_cpus or 0))
        if text == self._written:
            return False
        write_atomically(self._file, [text])
        self._written = text
        return True
