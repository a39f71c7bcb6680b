"""Lumberjack on the testbed: its site, and results that are made up in place of an allocation's."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path

from condor_hooks.common import codec
from condor_hooks.protocol import batch
from condor_hooks.protocol.archive import Archive, Member
from condor_hooks.testbed.host import Host
from condor_hooks.testbed.pool import Pool

EXPORT = "T3_DEMO_EXPORT"
NODE = (f"SITE_NAME={EXPORT}", "NODE_CPUS=8", "NODE_MEMORY=12000", "EXPORT_RUN_TIME=1s")


def configure(pool: Pool, /, **site_knobs: object) -> None:
    pool.configure(pool.bridge.path("/opt/testbed/lumberjack.conf").read_text(), **site_knobs)


def export(ap: Host, folder: str, *more: str) -> str:
    """By hand. Returns the batch's name."""
    said = ap.run("condor-hooks", "lumberjack", "export", folder, *NODE, *more, timeout=900)
    return str(re.findall(r"The batch (\w+)", said)[0])


def completed(job: str, code: int = 0) -> batch.Result:
    now = time.time()
    numbers = {"ExitBySignal": 0, "ExitCode": code, "JobCurrentStartDate": now - 1, "CompletionDate": now}
    return batch.Result(job, batch.COMPLETED, numbers, "cn1")


def write_bundle(folder: Path, name: str, results: Iterable[tuple[batch.Result, dict[str, bytes]]]) -> Path:
    """Each result has its files, by their names below its own folder. They are those of the batch's first part."""
    listed, members = [], {}
    for result, files in results:
        listed.append(result)
        for file, content in files.items():
            path = Path(result.id, file)
            members.update({str(parent): Member(str(parent), 0o755, 0, None) for parent in [*path.parents][-2::-1]})
            members[str(path)] = Member(str(path), 0o644, len(content), content)
    archive = Archive(codec.seal(batch.Results(listed)), members.values())
    data, target = b"".join(archive.chunks()), folder / batch.folder(name) / batch.RESULTS
    target.mkdir(exist_ok=True)
    (path := target / batch.bundle_name(batch.Bundle(0, archive.blob), secrets.token_hex(8))).write_bytes(data)
    return path
