"""Which knobs real nodes have passed their self-test with, under the daemon or in `condor-hooks check --node`."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TypeVar

from condor_hooks.bridge import store
from condor_hooks.bridge.self_tests import self_test
from condor_hooks.common.errors import Error
from condor_hooks.common.files import read_end, write_atomically
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.protocol.messages import SelfTestResult
from condor_hooks.provision.settings import NodeType

T = TypeVar("T")


def add(bridge: Bridge, site: Site, node_type: NodeType) -> None:
    write_atomically(str(_path(bridge, site, node_type)), [self_test(site, node_type).key.encode()])


def exists(bridge: Bridge, site: Site, node_type: NodeType) -> bool:
    passed = stored(bridge, site, "passed", SelfTestResult).get(node_type.id)
    return self_test(site, node_type).key in (read_end(str(_path(bridge, site, node_type))), passed and passed.key)


def stored(bridge: Bridge, site: Site, kind: str, record: type[T]) -> dict[str, T]:
    """A copy of one of the daemon's tables. It is empty if the daemon has never run, or its database is damaged."""
    with contextlib.suppress(Error):
        if (bridge.daemon_dir / store.FILE).exists():
            return {**store.Store(bridge.daemon_dir / store.FILE, create=False).table(f"{site.id}.{kind}", record)}
    return {}


def _path(bridge: Bridge, site: Site, node_type: NodeType) -> Path:
    return bridge.daemon_dir / "checks" / f"{site.id}.{node_type.id}.passed"
