"""Serves the latest metrics on loopback, and writes them for node_exporter."""

from __future__ import annotations

import contextlib
import http.server
import os
import time
from collections.abc import Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, MetricsHandler, generate_latest
from prometheus_client.core import Metric

from condor_hooks.common.daemon import start_thread
from condor_hooks.common.errors import Error
from condor_hooks.common.files import write_atomically
from condor_hooks.common.state_files import load_state, save_state
from condor_hooks.config.settings import PREFIX
from condor_hooks.monitoring import metrics
from condor_hooks.status.records import SiteStatus


class _Handler(MetricsHandler):
    timeout = 10


class Exporter:
    def __init__(self, record: Path) -> None:
        """`record` keeps the name of the metrics file, so that a later monitor can remove a file no longer wanted."""
        self._families: list[Metric] = []
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._server: http.server.HTTPServer | None = None
        self._record, self._file = record, load_state(record, lambda state: str(state["file"])) or ""

    def collect(self) -> list[Metric]:
        return self._families

    def export(self, statuses: Sequence[SiteStatus], port: int, file: str) -> None:
        """Export at this port and in this file, in place of the previous ones. Either may be left out."""
        self._families = metrics.families(statuses, time.time())
        if problems := [*filter(None, (self._serve(port), self._write(file)))]:
            raise Error("; ".join(problems))

    def _serve(self, port: int) -> str:
        if self._server is not None and self._server.server_port != port:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        if self._server is None and port:
            try:
                self._server = http.server.ThreadingHTTPServer(("127.0.0.1", port), _Handler.factory(self._registry))
            except OSError as error:
                return f"{PREFIX}METRICS_PORT = {port}: expected a free port above 1023: {error.strerror}"
            start_thread("the metrics' server", self._server.serve_forever)
        return ""

    def _write(self, file: str) -> str:
        if self._file != file:
            for former in filter(None, (self._file, str(self._record))):  # node_exporter would serve it for ever.
                with contextlib.suppress(OSError):
                    os.unlink(former)
            self._file = file
        with contextlib.suppress(OSError):  # The bridge daemon may not have made the record's folder yet.
            if file and not self._record.exists():
                save_state(self._record, file=file)
        try:
            if file:
                write_atomically(file, [generate_latest(self._registry)], 0o644)
        except OSError as error:
            return f"{PREFIX}METRICS_FILE = {file!r}: expected a file that HTCondor's user can write: {error.strerror}"
        return ""
