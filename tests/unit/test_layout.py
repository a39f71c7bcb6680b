"""The shape of the package: what may import what, and which libraries each role loads."""

import argparse
import ast
import graphlib
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import condor_hooks
from condor_hooks import cli

PACKAGE = Path(condor_hooks.__file__).parent
# Each package may import `common` and those that it names here.
MAY_IMPORT = {
    "common": set(),
    "protocol": set(),
    "status": set(),
    "agent": {"protocol"},
    "condor": set(),
    "ssh": set(),
    "images": {"condor"},
    "backends": {"data", "protocol", "ssh"},
    "provision": {"backends", "condor", "gpu", "images", "protocol", "ssh"},
    "transfer": {"condor", "data", "protocol", "ssh"},
    "reporting": {"condor"},
    "gpu": {"agent", "condor", "protocol", "reporting"},
    "routing": {"condor"},
    "xrootd": {"condor"},
    "services": {"condor", "protocol", "ssh", "status"},
    "data": {"condor", "protocol", "ssh", "status"},
    "config": {"backends", "condor", "data", "images", "protocol", "provision", "services", "ssh", "transfer"},
    "lumberjack": {"agent", "condor", "config", "data", "protocol", "provision", "ssh", "transfer"},
    "hook": {"condor", "data", "images", "protocol", "transfer"},
    "slots": {"condor", "config", "gpu", "hook", "protocol", "provision", "services"},
    "bridge": {
        "backends",
        "condor",
        "config",
        "data",
        "hook",
        "images",
        "lumberjack",
        "protocol",
        "provision",
        "services",
        "slots",
        "ssh",
        "status",
    },
    "workloads": {"backends", "bridge", "condor", "config", "data", "gpu", "lumberjack", "protocol", "provision"},
    "admin": {"backends", "condor", "config", "provision", "services", "workloads", "ssh", "status"},
    "monitoring": {"admin", "condor", "config", "provision", "status"},
    "accounting": {"admin", "bridge", "condor", "config", "protocol", "provision", "status"},
    "install": {"condor", "config", "slots"},
}
MAY_IMPORT["check"] = {*MAY_IMPORT}
MAY_IMPORT["testbed"] = {*MAY_IMPORT}
MAY_IMPORT["cli"] = {*MAY_IMPORT}

# Newer versions of classad2 import htcondor2 themselves.
BINDINGS = {"classad2", "htcondor2"}
LIBRARIES = {*BINDINGS, "jinja2", "matplotlib", "kubernetes", "prometheus_client", "pyotp", "requests", "XRootD"}
# The modules that each role's process imports when it starts, and the libraries that those may load.
ROLES = {
    "hook": ("hook.steps", {"classad2"}),
    "split slot's plugin": ("hook.plugin", {"classad2"}),
    "scp plugin": ("cli.transfer transfer.plugin", {"classad2"}),
    "GPU script": ("cli.gpus gpu.cron", set()),
    "routes": ("cli.routes", {"classad2"}),
    "supervisor": ("cli.bridge slots.supervisor", {"classad2"}),
    "bridge daemon": ("cli.bridge bridge.daemon workloads.registry", {"classad2"}),
    "monitor": ("cli.observe monitoring.daemon", {"classad2"}),
    "monitor with metrics": ("monitoring.exporter", {"classad2", "prometheus_client"}),
    "redirector": ("cli.xrootd xrootd.daemon", set()),
    "report": ("cli.report", set()),
    "report as a page": ("cli.report reporting.page", {"jinja2"}),
    "--help": (" ".join(f"cli.{module}" for module in cli.COMMANDS), {"classad2"}),
}
NAMED_TUPLE = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}  # These are public.
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
    if "files" not in path.relative_to(PACKAGE).parts  # the testbed's scripts for its hosts
}


def imports(tree):
    """The dotted name of all that is imported, also within functions, under the name that it is bound to."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def is_for_types(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def own_imports(module, annotations=True):
    """Without `annotations`, what is imported only for the type checker is left out."""
    body = [node for node in TREES[module].body if annotations or not is_for_types(node)]
    names = (name for node in body for _, name in imports(node) if name.startswith("condor_hooks."))
    return {name if name in TREES else name.rpartition(".")[0] for name in names}


def test_every_package_has_a_row():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == {*MAY_IMPORT}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    modules = [module for module in TREES if module.split(".")[1:2] == [part]]
    assert modules
    imported = {name.split(".")[1] for module in modules for name in own_imports(module) if "." in name}
    assert imported <= {part, "common", *MAY_IMPORT[part]}


def test_neither_the_packages_nor_the_modules_import_each_other_in_a_cycle():
    for graph in (MAY_IMPORT, {module: own_imports(module, annotations=False) for module in TREES}):
        assert {*graphlib.TopologicalSorter(graph).static_order()} == {*graph}


def test_the_libraries_here_are_those_that_the_package_declares():
    declared = re.findall(r"(?m)^ +([\w-]+)>=", (PACKAGE.parent / "setup.cfg").read_text().partition("\ntest =")[0])
    assert {name.replace("-", "_") for name in declared} == {"htcondor", *map(str.lower, LIBRARIES - BINDINGS)}


@pytest.mark.parametrize("role", ROLES)
def test_a_role_loads_only_its_own_libraries(role):
    modules, allowed = ROLES[role]
    script = (
        "".join(f"import condor_hooks.{module}\n" for module in modules.split()) + "import sys; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert LIBRARIES & {*loaded} <= allowed


@pytest.mark.parametrize("module", cli.COMMANDS)
def test_each_command_is_listed_with_the_module_that_registers_it(module):
    commands = argparse.ArgumentParser().add_subparsers()
    importlib.import_module(f"condor_hooks.cli.{module}").register(commands)
    assert {*commands.choices} == {*cli.COMMANDS[module]}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names_of_libraries(tree):
    """Those that a module imports, reaches through another object, or inherits."""
    bound = dict(imports(tree))
    theirs = {alias: name for alias, name in bound.items() if name.partition(".")[0] in LIBRARIES}
    yield from (name for name in theirs.values() if any(map(is_private, name.split("."))))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in NAMED_TUPLE:
            owner = ast.unparse(node.value)
            is_standard = owner in bound and owner not in theirs
            if owner not in ("self", "cls") and not is_standard and node.attr not in defined_in(tree):
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            for head, dot, rest in (ast.unparse(base).partition(".") for base in node.bases):
                if head in theirs:
                    used = {getattr(part, "attr", getattr(part, "name", "")) or "" for part in ast.walk(node)}
                    yield from filter(is_private, used & {*dir(pkgutil.resolve_name(theirs[head] + dot + rest))})


def defined_in(tree):
    methods = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return methods | {node.attr for node in attributes if ast.unparse(node.value) == "self"}


def test_no_private_name_of_a_library_is_used():
    assert [(module, name) for module, tree in TREES.items() for name in private_names_of_libraries(tree)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from requests._internal_utils import to_native_string",
        "import requests\nrequests.Response()._content",
        "import jinja2\nclass Page(jinja2.Template):\n    def _from_namespace(self): pass",
    ],
)
def test_each_way_of_using_a_private_name_is_noticed(source):
    assert [*private_names_of_libraries(ast.parse(source))]
