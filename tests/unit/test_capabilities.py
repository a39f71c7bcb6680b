"""What the bridge keeps from an agent, and what the agent's bundle holds."""

import ast
import io
import subprocess
import sys
import zipfile

import pytest

from condor_hooks.protocol import capabilities
from condor_hooks.protocol.capabilities import RELEASE_AGENT, understood
from condor_hooks.protocol.messages import Blob, Order, Orders, ServiceOrders, TransferResult
from condor_hooks.workloads import bundle

ORDER = Order(Blob(1, 2), True, Blob(3, 4), 5, {"0": TransferResult()})
ORDERS = Orders({"a": ORDER}, True, "it is paused", True, ServiceOrders("run", None, None))
WITHOUT = {
    capabilities.CREDENTIALS: ORDERS._replace(attempts={"a": ORDER._replace(credentials=None, credentials_serial=0)}),
    capabilities.URL_TRANSFERS: ORDERS._replace(attempts={"a": ORDER._replace(verdicts=None)}),
    capabilities.DRAIN: ORDERS._replace(problem="", drain=False),
    capabilities.SERVICES: ORDERS._replace(services=None),
}


@pytest.mark.parametrize("lacking", WITHOUT)
def test_an_agent_gets_all_orders_except_those_for_which_it_lacks_the_capability(lacking):
    agent = RELEASE_AGENT._replace(capabilities=[*{*RELEASE_AGENT.capabilities} - {lacking}])
    assert understood(ORDERS, agent) == WITHOUT[lacking]


def test_a_capability_that_the_bridge_does_not_know_changes_nothing():
    assert understood(ORDERS, RELEASE_AGENT._replace(capabilities=[*RELEASE_AGENT.capabilities, "later"])) == ORDERS


def test_the_agent_needs_only_its_bundle_and_has_the_syntax_of_python_3_6(tmp_path):
    (tmp_path / "agent.pyz").write_bytes(bundle.AGENT)
    files = zipfile.ZipFile(io.BytesIO(bundle.AGENT))
    sources = [name for name in files.namelist() if name.startswith("condor_hooks/agent/") and name.endswith(".py")]
    modules = ", ".join(name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in sources)
    code = f"import sys; sys.path.insert(0, 'agent.pyz'); import {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-IS", "-c", code], cwd=tmp_path, text=True).split()
    used = {f"{module.replace('.', '/')}.py" for module in loaded} & {*files.namelist()}
    assert "condor_hooks/common/codec.py" in used and "__future__" not in loaded
    for name in used:
        ast.parse(files.read(name), name, feature_version=(3, 6))
