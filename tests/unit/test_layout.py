"""The shape of the package."""

import ast
from pathlib import Path

import pytest

import condor_hooks

PACKAGE = Path(condor_hooks.__file__).parent
# Each package may import `common` and those that it names here.
MAY_IMPORT = {
    "common": set(),
    "protocol": set(),
    "status": set(),
    "agent": {"protocol"},
    "condor": set(),
    "ssh": set(),
    "backends": {"data", "protocol", "ssh"},
    "provision": {"backends", "condor", "gpu", "protocol", "ssh"},
    "transfer": {"condor", "data", "protocol", "ssh"},
    "reporting": {"condor"},
    "gpu": {"agent", "condor", "protocol", "reporting"},
    "routing": {"condor"},
    "xrootd": {"condor"},
    "services": {"condor", "protocol", "ssh", "status"},
    "data": {"condor", "protocol", "ssh", "status"},
    "config": {"backends", "condor", "data", "protocol", "provision", "services", "ssh", "transfer"},
    "hook": {"condor", "data", "protocol", "transfer"},
    "slots": {"condor", "config", "gpu", "hook", "protocol", "provision", "services"},
    "bridge": {
        "backends",
        "condor",
        "config",
        "data",
        "hook",
        "protocol",
        "provision",
        "services",
        "slots",
        "ssh",
        "status",
    },
    "workloads": {"bridge", "condor", "config", "gpu", "protocol", "provision"},
    "admin": {"backends", "condor", "config", "provision", "services", "workloads", "ssh", "status"},
    "monitoring": {"admin", "condor", "config", "protocol", "status"},
    "accounting": {"admin", "bridge", "condor", "config", "protocol", "provision", "status"},
    "install": {"condor", "config", "slots"},
}
MAY_IMPORT["check"] = {*MAY_IMPORT}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    nodes = [node for path in (PACKAGE / part).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules
    imported = {name.split(".")[1] for name in modules if name.startswith("condor_hooks.")}
    assert imported <= {part, "common", *MAY_IMPORT[part]}
