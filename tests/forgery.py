"""Reports and output archives as any job in the HPC account could write them, from docs/protocol.md alone."""

import io
import json
import tarfile
import zlib

_NODE = {
    "cpus": 8,
    "memory_mb": 12000,
    "disk_kb": 1 << 20,
    "arch": "x86_64",
    "kernel": "6",
    "os_id": "debian",
    "os_version": "13",
    "os_name": "Debian",
    "cpu_flags": [],
    "containers": False,
}


def sealed(body):
    return f"condor-hooks 1 {len(body)} {zlib.crc32(body.encode()):08x}\n{body}"


def report(orders_seen=0, **attempts):
    return {"description": _NODE, "orders_seen": orders_seen, "attempts": attempts}


def success(attempt, archive, size=None, chirps=None):
    """The text of a report which says that the job has exited with 0, and has this output."""
    progress = {"outcome": {"kind": "exited", "output": {"size": size or len(archive), "crc32": zlib.crc32(archive)}}}
    progress["chirps"] = {name: {"expression": text, "delayed": False} for name, text in (chirps or {}).items()}
    return sealed(json.dumps(report(1 << 60, **{attempt: progress})))


def archive_with(*members):
    """Each member is a name, and the fields of its tar header if it is not a plain file."""
    buffer, content = io.BytesIO(), sealed(json.dumps({"removed": []})).encode()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, fields in ((".condor_hooks", {}), ("_condor_stdout", {}), ("_condor_stderr", {}), *members):
            member = tarfile.TarInfo(name)
            member.size = 0 if fields else len(content)
            for field, value in fields.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
