"""Shows a job's node and phase in its ad in the schedd.

Each change is a transaction there, so a phase is shown only once it has lasted or the hook goes to sleep in it.
A short job therefore causes none.
"""

from __future__ import annotations

import contextlib
import os
import time

from condor_hooks.common.text import quoted
from condor_hooks.hook.sandbox import Sandbox

# A shadow takes no other names from a starter than Chirp*, unless the job says so.
NODE, PHASE = "ChirpCondorHooksNode", "ChirpCondorHooksPhase"
_LASTING = 2.0


class Phase:
    def __init__(self, folder: str, sandbox: Sandbox) -> None:
        self._folder, self._sandbox = folder, sandbox
        self._name, self._due = "", 0.0

    def enter(self, name: str) -> None:
        self._name, self._due = name, time.monotonic() + _LASTING

    def show_if_lasting(self) -> None:
        if time.monotonic() >= self._due:
            self.show()

    def show(self) -> None:
        """If that fails, as while the shadow is away, the hook's next step tries again."""
        name, self._name, path = self._name, "", os.path.join(self._folder, "phase")
        if not name:
            return
        with contextlib.suppress(OSError), open(path, "a+") as file:
            file.seek(0)
            shown = file.read()
            if name != shown and self._send(name, with_node=not shown):
                file.truncate(0)
                file.write(name)

    def _send(self, name: str, with_node: bool) -> bool:
        from condor_hooks.condor.jobad import Ad
        from condor_hooks.hook import chirp

        job, machine = (Ad.read(os.path.join(self._folder, file)) for file in (".job.ad", ".machine.ad"))
        texts = {NODE: machine.text("CondorHooksNode") or "", PHASE: name} if with_node else {PHASE: name}
        # Nobody is left to clear them when a bridge or a starter dies, so they lapse with this run by themselves.
        # NumShadowStarts would not do: it also counts a reconnection.
        this_run = f"JobStatus =?= 2 && JobCurrentStartDate =?= {job.number('JobCurrentStartDate') or 0}"
        values = {attribute: f"{this_run} ? {quoted(text)} : undefined" for attribute, text in texts.items()}
        return chirp.send(self._sandbox.chirp_config, [chirp.assignment(*pair) for pair in values.items()])
