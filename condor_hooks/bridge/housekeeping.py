"""Reads a site's disk quota, tidies its cache, and rotates the logs that other programs write."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from condor_hooks.common.files import write_atomically
from condor_hooks.common.text import printable
from condor_hooks.config.settings import Site
from condor_hooks.data import quota
from condor_hooks.protocol import layout
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Shell
from condor_hooks.status.statistics import DiskUsage

log = logging.getLogger(__name__)
_PATIENCE = 100  # below the link's own, after which it would leave the login host


class Housekeeping:
    def __init__(
        self,
        site: Site,
        shell: Shell,
        root: str,
        links: Path,
        link_problem: Callable[[], str],
        tidy_cache: Callable[[], None],
    ) -> None:
        self._site, self._shell, self._root, self._links, self._link_problem = site, shell, root, links, link_problem
        self._tidy_cache = tidy_cache
        self.disk: DiskUsage | None = None

    def run(self, max_log: int) -> None:
        while True:
            while self._link_problem():  # housekeeping is no reason to log in
                time.sleep(1)
            with contextlib.suppress(LinkDown):
                self.measure()
                self._tidy_cache()
                if max_log:
                    self.rotate(max_log)
            time.sleep(self._site.quota_interval)

    def measure(self) -> None:
        disk = disk_usage(self._site, self._shell, self._root)
        if disk.problem and (self.disk is None or self.disk.problem != disk.problem):
            log.warning("%s: %s", self._site.id, disk.problem)
        self.disk = disk

    def rotate(self, most: int) -> None:
        """Their writers keep them open, so they are copied and truncated.

        One that does not append goes on at its old offset, after a hole. So blocks count, and not the length.
        """
        for path in self._links.rglob(f"{self._site.id}.*log"):
            with contextlib.suppress(OSError), path.open("r+b") as written:
                if (status := os.fstat(written.fileno())).st_blocks * 512 > most:
                    written.seek(max(0, status.st_size - most))
                    write_atomically(f"{path}.old", [written.read(most)])
                    written.truncate(0)
        # By name, since the folders of busy allocations are slow to list.
        names = re.findall(r"^[0-9a-f]{8}$", self._shell.run(["ls", "-1a", self._root]).stdout, re.MULTILINE)
        for start in range(0, len(names), 200):
            logs = [f"{self._root}/{name}/{layout.LOG}" for name in names[start : start + 200]]
            listed = self._shell.run(["du", "-k", os.devnull, *logs]).stdout  # A banner may run into the first line.
            sizes = re.findall(r"^(\d{1,20})\t(.*)$", listed, re.MULTILINE)
            for large in (name for kb, name in sizes if int(kb) << 10 > most and name in logs):
                self._shell.run(["timeout", str(_PATIENCE), "cp", "--sparse=always", large, f"{large}.old"])
                self._shell.run(["truncate", "-c", "-s", "0", large])


def disk_usage(site: Site, shell: Shell, folder: str) -> DiskUsage:
    command = site.quota_command
    done = shell.run(["timeout", str(_PATIENCE), *command] if command else ["df", "-Pk", folder])
    found = quota.parse(done.stdout)  # whatever the exit code: `quota` fails for a user who is over
    if found is not None:
        return DiskUsage(*found._replace(limit_bytes=min(filter(None, (found.limit_bytes, site.quota)), default=0)))
    said = printable(" ".join((done.stderr or done.stdout).split())[-200:])
    problem = f"{'QUOTA_COMMAND' if command else 'df'} exited {done.returncode} and printed no figures: {said!r}"
    return DiskUsage(None, None, None, None, problem)
