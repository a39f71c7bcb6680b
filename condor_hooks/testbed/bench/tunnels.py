"""How long a node is without its squid when both of its tunnels are killed or frozen at once."""

from __future__ import annotations

import time
from collections.abc import Iterator

from condor_hooks.protocol.tunnel import TUNNEL_NAMES
from condor_hooks.testbed.bench import Figure
from condor_hooks.testbed.boot import NODES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import Pool
from condor_hooks.testbed.services import TUNNELS, let_nodes_log_in, sshd_on

_ROUNDS = 5
_READ = "http_proxy=http://127.0.0.1:3128 timeout 0.5 busybox wget -qO- http://conditions/ping"


def run(pool: Pool) -> Iterator[Figure]:
    let_nodes_log_in(pool.login)
    with sshd_on([pool.rig[name] for name in NODES], pool.bridge):
        for via in ("login", "node"):
            pool.configure(**TUNNELS, TUNNEL_VIA=via)
            for word, signal in (("killed", "KILL"), ("frozen", "STOP")):
                longest = max(_outage(pool, signal) for _ in range(_ROUNDS))
                yield Figure(f"via {via}, {word}: longest of {_ROUNDS} outages", longest, "s", at_most=10)


def _outage(pool: Pool, signal: str) -> float:
    """Strike the login host's side of every connection that carries a tunnel."""
    login, node = pool.login, pool.rig[NODES[0]]

    def is_read() -> bool:
        return node.attempt("sh", "-c", _READ).stdout == "pong\n"

    def logins() -> int:
        return sum(pool.bridge_log().count(f"DEMO.{lane}: connected") for lane in TUNNEL_NAMES)

    def all_up() -> bool:
        return is_read() and all(slot.get("CondorHooksTunnels") == "primary,backup" for slot in pool.slots())

    wait_for("the tunnels", all_up)
    time.sleep(3)  # for the second tunnel, after the last round
    before = logins()
    control = login.shell("ps -o ppid= -C sftp-server").split()
    struck = [pid for pid in login.pids("^sshd-session: hpcuser(@notty)?$") if str(pid) not in control]
    began = time.monotonic()
    login.kill(signal, struck)
    wait_for("a read", is_read, every=0.05)
    seconds = time.monotonic() - began
    login.kill("KILL", struck)
    wait_for("both links to be replaced", lambda: logins() >= before + 2)
    return seconds
