"""Turns a node's description into a startd's knobs and attributes. An unconfined job may have forged it."""

from __future__ import annotations

import re

from condor_hooks.common.text import plain, quoted
from condor_hooks.protocol.messages import UNCONFINED, Description
from condor_hooks.provision.slot import CONFINEMENT

_ARCHES = {"x86_64": "X86_64"}
_SYSTEMS = {
    "almalinux": "AlmaLinux",
    "amzn": "AmazonLinux",
    "centos": "CentOS",
    "opensuse-leap": "openSUSE",
    "rhel": "RedHat",
    "sles": "SLES",
}
_FLAGS = ("ssse3", "sse4_1", "sse4_2", "avx", "avx2", "avx512f", "avx512dq", "avx512_vnni")
_LEVELS = {"x86_64-v4": "avx512dq", "x86_64-v3": "avx2", "x86_64-v2": "sse4_2"}
# What the startd would otherwise fill in from the bridge.
_UNKNOWN = ("CpuFamily", "CpuModelNumber", "CpuCacheSize", "UtsnameVersion", "HasRotationalScratch")
# What the bridge's starter could do, and a split slot cannot.
_LACKING = ("HasEncryptExecuteDirectory", "HasJobNetworking", "HasMPI", "HasTDP", "HasTransferInputRemaps", "HasVM")


def knobs(node: Description) -> dict[str, object]:
    name = _word(_SYSTEMS.get(node.os_id, node.os_id.capitalize()))
    major, minor = (int(number[:2]) for number in [*re.findall(r"[0-9]+", node.os_version), "0", "0"][:2])
    return {
        "NUM_CPUS": node.cpus,
        "DETECTED_CORES": node.cpus,
        "DETECTED_MEMORY": node.memory_mb,
        "MEMORY": node.memory_mb,
        "DISK": max(node.disk_kb, 1),
        "ARCH": _word(_ARCHES.get(node.arch, node.arch)),
        "OPSYS": "LINUX",
        "OPSYSNAME": name,
        "OPSYSSHORTNAME": name,
        "OPSYSLONGNAME": plain(node.os_name).strip() or name,
        "OPSYSMAJORVER": major,
        "OPSYSVER": 100 * major + minor,
        "OPSYSANDVER": f"{name}{major or ''}",
    }


def attributes(host: str, node: Description) -> dict[str, object]:
    level = next((level for level, flag in _LEVELS.items() if flag in node.cpu_flags), "x86_64-v1")
    return {
        **dict.fromkeys(_UNKNOWN, "undefined"),
        **{f"has_{flag}": "true" if flag in node.cpu_flags else "undefined" for flag in _FLAGS},
        "Microarch": quoted(level) if node.arch == "x86_64" else "undefined",
        CONFINEMENT: quoted(_word(node.confinement or UNCONFINED)),
        "Machine": quoted(host),
        "UtsnameNodename": quoted(host),
        "UtsnameMachine": quoted(node.arch),
        "UtsnameRelease": quoted(node.kernel),
        **dict.fromkeys(("HasContainer", "HasSingularity", "HasSIF", "HasSandboxImage"), node.containers),
        **dict.fromkeys(("HasDocker", "HasJava", "HasSshd", "HasJobTransferPlugins"), False),
        **dict.fromkeys(_LACKING, False),
        "HasUserNamespaces": node.confinement == "namespaces",
        "HasCommonFilesTransfer": 0,  # The access point then sends them with each job.
    }


def _word(text: str) -> str:
    return re.sub(r"\W", "", text, flags=re.ASCII) or "Unknown"
