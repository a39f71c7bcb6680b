"""A node's end of its two tunnels. Jobs connect to fixed ports here, whatever happens further on."""

import contextlib
import os
import random
import re
import socket
import subprocess
import threading
import time
from typing import Callable, Dict, Iterator, List, Optional, Set, Tuple

from condor_hooks.agent import processes
from condor_hooks.agent.pipe import readable
from condor_hooks.agent.sandbox import native
from condor_hooks.common.files import remove_tree
from condor_hooks.protocol import tunnel
from condor_hooks.protocol.messages import TunnelEnd, Tunnels
from condor_hooks.protocol.tunnel import FRONTIER, LOOPBACK, TUNNEL_NAMES

_DENIED = re.compile(r"Permission denied \(|Too many authentication failures")
_LONGEST_DELAY = 30.0
_STEP = 0.1


class Unserved(Exception):
    """The tunnel works, and the bridge cannot reach the service."""


def start_thread(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


def probe(port: int, url: str, timeout: float) -> str:
    """What is wrong with the squid, as a job on this node would find it."""
    try:
        with socket.create_connection((LOOPBACK, port), timeout) as connection:
            return tunnel.ask_proxy(connection, url)
    except OSError as error:
        return "no tunnel reaches the squid (%s)" % error


class Logins:
    """From this node to the login host. They take turns, since a few refusals get an address blocked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._refusal = ("", "")  # the key of the orders under which it came, and its words

    @contextlib.contextmanager
    def forward(self, orders: Tunnels, hop: TunnelEnd, path: str) -> Iterator["subprocess.Popen[bytes]"]:
        """Have the hop's port appear at this socket."""
        seconds = max(1, round(orders.timeout / 3))
        fixed = ["BatchMode=yes", "ExitOnForwardFailure=yes", "ControlPath=none", "LogLevel=ERROR"]
        usual = ["ServerAliveInterval=%d" % seconds, "ServerAliveCountMax=2", "ConnectTimeout=%d" % (2 * seconds)]
        argv = ["ssh", "-N", "-L", "./%s:%s:%d" % (path, LOOPBACK, hop.port), *("-o" + option for option in fixed)]
        argv += [*map(native, orders.ssh_options), *("-o" + option for option in usual), "--", hop.host]
        with open(path + ".log", "w+", errors="replace") as log, contextlib.ExitStack() as ending:
            with self._lock:
                if self._refusal[0] == orders.key:
                    raise ConnectionError(self._refusal[1])
                remove_tree(path)
                ssh = subprocess.Popen(
                    argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=processes.quit_with_parent
                )
                ending.callback(ssh.wait)
                ending.callback(ssh.kill)
                deadline = time.monotonic() + 2 * orders.timeout
                while not os.path.exists(path):
                    if ssh.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise self._failure(orders, hop, " ".join(log.read().split()))
                    time.sleep(0.02)
            yield ssh

    def _failure(self, orders: Tunnels, hop: TunnelEnd, said: str) -> ConnectionError:
        failure = "ssh from the node to %s failed: %s" % (hop.host, said[-150:] or "it did not answer")
        if _DENIED.search(said):
            failure = "check TUNNEL_SSH_OPTIONS, then run condor_reconfig; " + failure
            self._refusal = orders.key, failure
        elif "Host key verification failed" in said:
            failure = "add the login host to the account's known_hosts, or check TUNNEL_SSH_OPTIONS; " + failure
        return ConnectionError(failure)


class Lane:
    """One tunnel. TCP connects through a dead chain, so it counts as up only while a pulse comes back."""

    def __init__(self, name: str, orders: Tunnels, logins: Logins) -> None:
        self.name, self.orders, self._logins = name, orders, logins
        self.problem = "it is being opened"
        self._hop = TunnelEnd("", 0)
        self._carried: Set[socket.socket] = set()
        self._calling: Set[socket.socket] = set()
        start_thread(self._run)

    def obey(self, orders: Tunnels) -> None:
        way, self.orders = self._way(), orders
        if self._way() != way:  # no answer will come from the old port
            for connection in list(self._calling):
                tunnel.hang_up(connection)

    def call(self, service: str, timeout: float) -> socket.socket:
        hop = self._hop
        connection = socket.socket(socket.AF_UNIX if hop.host else socket.AF_INET)
        self._calling.add(connection)
        try:
            connection.settimeout(timeout)
            connection.connect(self.name if hop.host else (LOOPBACK, hop.port))
            tunnel.send_line(connection, "%s %s" % (self.orders.key, service))
            answer = tunnel.read_line(connection)
            if answer != tunnel.OK:
                raise Unserved(answer)
        except BaseException:
            connection.close()
            raise
        finally:
            self._calling.discard(connection)
        return connection

    def carry(self, job: socket.socket, bridge: socket.socket) -> None:
        self._carried.add(job)
        try:
            tunnel.splice(job, bridge)
        finally:
            self._carried.discard(job)

    def _run(self) -> None:
        delay = _STEP
        while True:
            way, was_up = self._way(), False
            hop = way[1]
            try:
                if hop is None:
                    raise ConnectionError(self.orders.closed.get(self.name, ""))
                self._hop = hop
                with contextlib.ExitStack() as held:
                    ssh = held.enter_context(self._logins.forward(self.orders, hop, self.name)) if hop.host else None
                    was_up = self._use(way, ssh)
            except OSError as error:
                self.problem = str(error)
            # All nodes lose a tunnel at the same moment, and sshd drops logins that come together.
            delay = _STEP if was_up or hop is None else min(2 * delay, _LONGEST_DELAY)
            if self._pause(way, delay * random.uniform(0.5, 1)):
                delay = _STEP

    def _use(self, way: Tuple[str, Optional[TunnelEnd]], ssh: "Optional[subprocess.Popen[bytes]]") -> bool:
        """Returns whether the tunnel was ever up. A login that works is kept while the bridge's part is missing."""
        was_up = False
        while self._way() == way and (ssh is None or ssh.poll() is None):
            try:
                self._pulse(way)
            except (OSError, Unserved) as error:
                fell, silent = not self.problem, isinstance(error, socket.timeout)
                self.problem = (
                    "it is silent" if silent else "its port on the %s is closed" % ("login host" if ssh else "node")
                )
                was_up |= fell
                for job in list(self._carried):  # or they would wait for ever
                    tunnel.hang_up(job)
                if fell and silent:
                    break
                self._pause(way, self.orders.timeout / 10)
        return was_up

    def _pulse(self, way: Tuple[str, Optional[TunnelEnd]]) -> None:
        interval = self.orders.timeout / 5
        with self.call(tunnel.PULSE, self.orders.timeout - interval) as connection:
            while self._way() == way:
                connection.sendall(b".")
                if not connection.recv(1):
                    break
                self.problem = ""
                if readable([connection], interval):
                    break
        raise ConnectionError

    def _way(self) -> Tuple[str, Optional[TunnelEnd]]:
        orders = self.orders
        return orders.key, orders.hops.get(self.name)

    def _pause(self, way: Tuple[str, Optional[TunnelEnd]], seconds: float) -> bool:
        """Returns whether the bridge has given another way meanwhile."""
        deadline = time.monotonic() + seconds
        while self._way() == way and time.monotonic() < deadline:
            time.sleep(_STEP)
        return self._way() != way


class NodeTunnels:
    """The working directory is for its sockets, whose paths must be short."""

    def __init__(self, orders: Tunnels, probe_interval: float) -> None:
        self._orders, self._probe_interval, logins = orders, probe_interval, Logins()
        self._lanes = [Lane(name, orders, logins) for name in TUNNEL_NAMES]
        self._unbound: Dict[int, str] = {}
        self._squid, self._doubts = "the squid has yet to be tried", 0
        self._doubted = threading.Event()
        for service, port in orders.ports.items():
            start_thread(self._listen, service, port, self._lanes)
        if FRONTIER in orders.ports:
            start_thread(self._listen, FRONTIER, orders.ports[FRONTIER] + 1, self._lanes[::-1])
            start_thread(self._watch_squid)

    def obey(self, orders: Tunnels, doubts: int) -> None:
        """Their ports are those of the first. When `doubts` changes, the squid is tried at once."""
        if doubts != self._doubts:
            self._doubted.set()
        self._orders, self._doubts = orders, doubts
        for lane in self._lanes:
            lane.obey(orders)

    def problems(self) -> Dict[str, str]:
        reasons = [lane.problem for lane in self._lanes]
        down = "both tunnels are down: " + " / ".join(sorted(set(reasons))) if all(reasons) else ""
        found = {service: self._unbound.get(port) or down for service, port in self._orders.ports.items()}
        if FRONTIER in found:
            found[FRONTIER] = found[FRONTIER] or self._unbound.get(self._orders.ports[FRONTIER] + 1) or self._squid
        return found

    def _listen(self, service: str, port: int, lanes: List[Lane]) -> None:
        knob = "FRONTIER_PORT" if service == FRONTIER else "FORWARDS"
        while True:
            try:
                with socket.socket() as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    listener.bind((LOOPBACK, port))
                    listener.listen(1024)
                    self._unbound.pop(port, None)
                    while True:
                        start_thread(self._serve, service, listener.accept()[0], lanes)
            except (OSError, RuntimeError) as error:  # the latter for want of a thread
                self._unbound[port] = "the node cannot listen on port %d (%s): check %s" % (port, error, knob)
                time.sleep(1)

    def _serve(self, service: str, job: socket.socket, lanes: List[Lane]) -> None:
        """A connection that finds no tunnel up waits for as long as replacing one takes."""
        timeout = self._orders.timeout
        deadline = time.monotonic() + 2 * timeout
        with job, contextlib.suppress(Unserved):
            job.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while time.monotonic() < deadline:
                for lane in (lane for lane in lanes if not lane.problem):
                    with contextlib.suppress(OSError), lane.call(service, timeout * 0.6) as bridge:
                        lane.carry(job, bridge)
                        return
                time.sleep(_STEP)

    def _watch_squid(self) -> None:
        while True:
            self._doubted.clear()
            for lane in (lane for lane in self._lanes if not lane.problem):
                self._squid = self._ask_squid(lane)
                if not self._squid:
                    break
            soon = min(self._probe_interval, self._orders.timeout / 5)
            self._doubted.wait(soon if self._squid else self._probe_interval)

    def _ask_squid(self, lane: Lane) -> str:
        try:
            with lane.call(FRONTIER, 2 * self._orders.timeout) as connection:
                return tunnel.ask_proxy(connection, self._orders.probe_url)
        except Unserved as error:
            return str(error)
        except OSError as error:
            return "the squid does not answer (%s)" % error
