"""A node's end of its two tunnels. Jobs connect to fixed ports here, whatever happens further on."""

import contextlib
import os
import random
import re
import socket
import subprocess
import threading
import time
from typing import Callable, Dict, Iterator, List, Optional, Set

from condor_hooks.agent import processes
from condor_hooks.agent.pipe import readable
from condor_hooks.agent.services.peers import PeerFinder
from condor_hooks.common.backoff import backoff
from condor_hooks.common.files import read_end, remove_tree
from condor_hooks.common.text import native
from condor_hooks.protocol import tunnel as wire
from condor_hooks.protocol.messages import TunnelEnd, Tunnels
from condor_hooks.protocol.tunnel import FRONTIER, LOOPBACK, TUNNEL_NAMES

STREAM_SOCKET = "streams"  # In the agent's folder, where no job finds it.
_DENIED = re.compile(r"Permission denied \(|Too many authentication failures")
_LONGEST_DELAY = 30.0
_STEP = 0.1


class ServiceUnreachable(Exception):
    """The tunnel works, and the bridge cannot reach the service."""


def start_thread(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


def squid_problem(port: int, url: str, timeout: float) -> str:
    """What is wrong with the squid, as a job on this node would find it."""
    try:
        with socket.socket() as connection:  # create_connection would import a codec, anew for each job.
            connection.settimeout(timeout)
            connection.connect((LOOPBACK, port))
            return wire.ask_proxy(connection, url)
    except OSError as error:
        return "no tunnel reaches the squid (%s)" % error


class SshForwarder:
    """Logs in from this node to the login host, one login at a time, since a few refusals get an address blocked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._refusal = ("", "")  # The key of the orders under which a login was refused, and the problem.

    @contextlib.contextmanager
    def forward(self, orders: Tunnels, end: TunnelEnd, path: str) -> Iterator["subprocess.Popen[bytes]"]:
        """Make the port at the tunnel's end appear at this Unix socket."""
        seconds = max(1, round(orders.timeout / 3))
        fixed = ["BatchMode=yes", "ExitOnForwardFailure=yes", "ControlPath=none", "LogLevel=ERROR"]
        usual = ["ServerAliveInterval=%d" % seconds, "ServerAliveCountMax=2", "ConnectTimeout=%d" % (2 * seconds)]
        argv = ["ssh", "-N", "-L", "./%s:%s:%d" % (path, LOOPBACK, end.port), *("-o" + option for option in fixed)]
        argv += [*map(native, orders.ssh_options), *("-o" + option for option in usual), "--", end.host]
        with open(path + ".log", "wb") as log, contextlib.ExitStack() as ending:
            with self._lock:
                if self._refusal[0] == orders.key:
                    raise ConnectionError(self._refusal[1])
                remove_tree(path)
                ssh = subprocess.Popen(
                    argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=processes.quit_with_parent
                )
                ending.callback(ssh.wait)
                ending.callback(ssh.kill)
                if not processes.wait_for_file(path, ssh, 2 * orders.timeout):
                    raise self._login_error(orders, end, " ".join(read_end(log.name).split()))
            yield ssh

    def _login_error(self, orders: Tunnels, end: TunnelEnd, stderr: str) -> ConnectionError:
        problem = "ssh from the node to %s failed: %s" % (end.host, stderr[-150:] or "it did not answer")
        if _DENIED.search(stderr):
            problem = "check TUNNEL_SSH_OPTIONS, then run condor_reconfig; " + problem
            self._refusal = orders.key, problem
        elif "Host key verification failed" in stderr:
            problem = "add the login host to the account's known_hosts, or check TUNNEL_SSH_OPTIONS; " + problem
        return ConnectionError(problem)


class Tunnel:
    """A connection succeeds even if a later hop is dead, so a tunnel is up only while the bridge answers pings."""

    def __init__(self, name: str, orders: Tunnels, forwarder: SshForwarder) -> None:
        self.name, self.orders, self._forwarder = name, orders, forwarder
        self.problem = "it is being opened"
        self._end = TunnelEnd("", 0)
        self._relayed: Set[socket.socket] = set()
        self._connecting: Set[socket.socket] = set()
        self._moved = threading.Event()  # It is set when the bridge has given the tunnel another end or key.
        start_thread(self._run)

    def apply_orders(self, orders: Tunnels) -> None:
        before, self.orders = self.orders, orders
        if (orders.key, orders.hops.get(self.name)) != (before.key, before.hops.get(self.name)):
            self._moved.set()
            for connection in list(self._connecting):  # No answer will come from the old port.
                wire.hang_up(connection)

    def connect(self, service: str, timeout: float) -> socket.socket:
        end = self._end
        passwords = wire.passwords(self.orders.key, end.salt or "")
        connection = socket.socket(socket.AF_UNIX if end.host else socket.AF_INET)
        self._connecting.add(connection)
        try:
            connection.settimeout(timeout)
            connection.connect(self.name if end.host else (LOOPBACK, end.port))
            wire.send_line(connection, "%s %s" % (passwords.node, service))
            answer = wire.read_line(connection)
            if answer != passwords.bridge:
                raise ServiceUnreachable(answer)
        except BaseException:
            connection.close()
            raise
        finally:
            self._connecting.discard(connection)
        return connection

    def relay(self, job: socket.socket, bridge: socket.socket) -> None:
        self._relayed.add(bridge)
        try:
            wire.splice(job, bridge)
        finally:
            self._relayed.discard(bridge)

    def _run(self) -> None:
        failures = 1
        while True:
            self._moved.clear()
            end, was_up = self.orders.hops.get(self.name), False
            try:
                if end is None:
                    raise ConnectionError(self.orders.closed.get(self.name, ""))
                self._end = end
                with contextlib.ExitStack() as held:
                    ssh = held.enter_context(self._forwarder.forward(self.orders, end, self.name)) if end.host else None
                    was_up = self._use(ssh)
            except OSError as error:
                self.problem = str(error)
            # All nodes lose a tunnel at the same moment, and sshd drops logins that come together.
            failures = 1 if was_up or end is None else failures + 1
            if self._moved.wait(backoff(failures, _STEP, _LONGEST_DELAY) * random.uniform(0.5, 1)):
                failures = 1

    def _use(self, ssh: "Optional[subprocess.Popen[bytes]]") -> bool:
        """Returns whether the tunnel was ever up. A login that works is kept while the bridge's part is missing."""
        was_up = False
        while not self._moved.is_set() and (ssh is None or ssh.poll() is None):
            try:
                self._keep_pinging()
            except (OSError, ServiceUnreachable) as error:
                went_down, silent = not self.problem, isinstance(error, socket.timeout)
                host = "login host" if ssh else "node"
                self.problem = "it is silent" if silent else "its port on the %s is closed" % host
                was_up |= went_down
                for connection in list(self._relayed):  # Their jobs would otherwise wait for ever.
                    wire.hang_up(connection)
                if went_down and silent:
                    break
                self._moved.wait(self.orders.timeout / 10)
        return was_up

    def _keep_pinging(self) -> None:
        interval = self.orders.timeout / 5
        with self.connect(wire.PULSE, self.orders.timeout - interval) as connection:
            while not self._moved.is_set():
                connection.sendall(b".")
                if not connection.recv(1):
                    break
                self.problem = ""
                if readable([connection], interval):
                    break
        raise ConnectionError


class NodeTunnels:
    """Listens on the services' ports, for the account's own processes alone.

    Its Unix sockets are in the working directory, to keep their paths short.
    """

    def __init__(self, orders: Tunnels, probe_interval: float) -> None:
        self._orders, self._probe_interval, forwarder = orders, probe_interval, SshForwarder()
        self._tunnels = [Tunnel(name, orders, forwarder) for name in TUNNEL_NAMES]
        self._listen_problems: Dict[int, str] = {}
        self._squid_problem, self._rechecks = "the squid has yet to be tried", 0
        self._recheck = threading.Event()
        for service, port in orders.ports.items():
            start_thread(self._listen, service, port, self._tunnels)
        if FRONTIER in orders.ports:
            start_thread(self._listen, FRONTIER, orders.ports[FRONTIER] + 1, self._tunnels[::-1])
            start_thread(self._watch_squid)

    def apply_orders(self, orders: Tunnels, rechecks: int) -> None:
        """The ports must be those of the first orders. When `rechecks` changes, the squid is tried at once."""
        if rechecks != self._rechecks:
            self._recheck.set()
        self._orders, self._rechecks = orders, rechecks
        for tunnel in self._tunnels:
            tunnel.apply_orders(orders)

    def problems(self) -> Dict[str, str]:
        reasons = [tunnel.problem for tunnel in self._tunnels]
        down = "both tunnels are down: " + " / ".join(sorted(set(reasons))) if all(reasons) else ""
        found = {service: self._listen_problems.get(port) or down for service, port in self._orders.ports.items()}
        if FRONTIER in found:
            found[FRONTIER] = (
                found[FRONTIER] or self._listen_problems.get(self._orders.ports[FRONTIER] + 1) or self._squid_problem
            )
        return found

    def _listen(self, service: str, port: int, tunnels: List[Tunnel]) -> None:
        knob = "FRONTIER_PORT" if service == FRONTIER else "FORWARDS"
        while True:
            try:
                with socket.socket() as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    listener.bind((LOOPBACK, port))
                    listener.listen(1024)
                    peers = PeerFinder()
                    self._listen_problems.pop(port, None)
                    while True:
                        client = listener.accept()[0]
                        wire.reset_on_close(client)
                        if peers.uid(client) == os.geteuid():
                            start_thread(self._serve, service, client, tunnels)
                        else:
                            client.close()
            except (OSError, RuntimeError) as error:  # RuntimeError means that no thread could start.
                self._listen_problems[port] = "the node cannot listen on port %d (%s): check %s" % (port, error, knob)
                time.sleep(1)

    def _serve(self, service: str, job: socket.socket, tunnels: List[Tunnel]) -> None:
        """A connection that finds no tunnel up waits for as long as replacing one takes."""
        timeout = self._orders.timeout
        deadline = time.monotonic() + 2 * timeout
        with job, contextlib.suppress(ServiceUnreachable):
            job.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while time.monotonic() < deadline:
                for tunnel in (tunnel for tunnel in tunnels if not tunnel.problem):
                    with contextlib.suppress(OSError), tunnel.connect(service, timeout * 0.6) as bridge:
                        tunnel.relay(job, bridge)
                        return
                time.sleep(_STEP)

    def serve_streams(self, path: str) -> None:
        """Unlike a job, a stream does not wait for a tunnel, since it has the shared filesystem."""
        remove_tree(path)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen(128)
            while True:
                start_thread(self._serve_stream, listener.accept()[0])

    def _serve_stream(self, runner: socket.socket) -> None:
        with runner, contextlib.suppress(OSError, ServiceUnreachable):
            for tunnel in [tunnel for tunnel in self._tunnels if not tunnel.problem][:1]:
                with tunnel.connect(wire.STREAM, self._orders.timeout) as bridge:
                    if bridge.family == socket.AF_INET:
                        bridge.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    tunnel.relay(runner, bridge)

    def _watch_squid(self) -> None:
        while True:
            self._recheck.clear()
            for tunnel in (tunnel for tunnel in self._tunnels if not tunnel.problem):
                self._squid_problem = self._ask_squid(tunnel)
                if not self._squid_problem:
                    break
            soon = min(self._probe_interval, self._orders.timeout / 5)
            self._recheck.wait(soon if self._squid_problem else self._probe_interval)

    def _ask_squid(self, tunnel: Tunnel) -> str:
        try:
            with tunnel.connect(FRONTIER, 2 * self._orders.timeout) as connection:
                return wire.ask_proxy(connection, self._orders.probe_url, framed=True)
        except ServiceUnreachable as error:
            return str(error)
        except OSError as error:
            return "the squid does not answer (%s)" % error
