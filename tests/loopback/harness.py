"""The real bridge daemon, hook and agent, joined by a real sshd on loopback.

HTCondor is not here. The files in standins/, slots.py and starter.py play its part, and say what they leave out.
"""

import contextlib
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import processes
from jobs import GatedJob, Job
from processes import wait_for
from slots import Pool, read_slot_list
from starter import STANDINS

import condor_hooks

# Times are far shorter than a real site would want. A test that needs a timeout to pass shortens it further.
KNOBS = {
    "BATCH_SYSTEM": "local",
    "POLICY": "fixed",
    "ALLOCATIONS": 1,
    "MAX_ALLOCATIONS": 2,
    "NODE_CPUS": 4,
    "CPUS": 4,
    "NODE_MEMORY": 4000,
    "BATCH_POLL_INTERVAL": "0.5s",
    "QUEUE_POLL_INTERVAL": "0.1s",
    "MIN_IDLE_TIME": 0,
    "HEARTBEAT_INTERVAL": "1s",
    "HEARTBEAT_TIMEOUT": "60s",
    "LINK_TIMEOUT": "20s",
    "MIN_FREE_SPACE": "1MB",
}
_STARTED = "Configuration read"


class Bridge:
    """A bridge with one site, DEMO. Its nodes are called cn1, cn2 and so on, and have four cores each."""

    def __init__(self, folder, sshd, disks=None):
        self.folder, self.sshd, self._disks = folder, sshd, disks
        self.prefix = sshd.prefix = disks.prefix if disks else []
        for name in ("state", "shared", "scratch", "scratch/cn1", "storage", "log", "callers", "jobs"):
            (folder / name).mkdir()
        for name in ("state", "shared", "scratch/cn1") if disks else ():
            disks.mount(folder / name)
        self.state = self.view(folder / "state" / "bridge")  # the daemon's own files
        self.rendezvous = self.view(folder / "shared" / "bridge.DEMO")
        self.scratch, self.storage = self.view(folder / "scratch"), folder / "storage"
        self.storage_url = f"scp://{sshd.host}{self.storage}"
        self.environment = {
            "PATH": f"{STANDINS}:/usr/local/bin:/usr/bin:/bin",
            "PYTHONPATH": str(Path(condor_hooks.__file__).parent.parent),
            "CONDOR_CONFIG": "ONLY_ENV",
            processes.MARK: str(folder),
        }
        self.knobs = {
            **KNOBS,
            "LOGIN_HOSTS": sshd.host,
            "SSH_OPTIONS": " ".join(sshd.options),
            "DIRECTORY": folder / "shared",
            "SCRATCH": folder / "scratch" / "$NODE",
            # Tests steer their jobs through files in the first. The tests' Python may lie in a home.
            "BINDS": ", ".join([f"{folder}/jobs", *(f"{path}:{path}:ro" for path in (sys.prefix, sys.base_prefix))]),
            "PYTHON": self.node_python(),
            "CONDOR_HOOKS_SITES": "DEMO",
            "CONDOR_HOOKS_STATE_DIR": folder / "state",
            "CONDOR_HOOKS_BRIDGE_NAME": "bridge",
        }
        # With these, jobs can name URLs below `storage_url`, which are the files below `storage`.
        self.storage_knobs = {"STORAGE": self.storage_url, "STORAGE_OPTIONS": " ".join(sshd.options)}
        self.daemon, self.pool = None, Pool(self)
        self._running = contextlib.ExitStack()
        self._running.enter_context(processes.repeatedly(self.pool.step, 0.03))

    def view(self, path):
        """The name under which a test finds what the programs find under this one."""
        return self._disks.view(path) if self._disks else path

    def node_python(self, *lines):
        """A value for the knob PYTHON. These shell lines run before the agent."""
        path = self.sshd.bin / f"python-{secrets.token_hex(4)}"
        variables = f"export LOOPBACK_PYTHON={sys.executable} LOOPBACK_SCRATCH={self.folder / 'scratch'}"
        processes.write_program(path, "\n".join(["#!/bin/sh", variables, *lines, f'exec {STANDINS}/node.sh "$@"\n']))
        return path

    # The administrator's part.

    def write_knobs(self, **changes):
        """Change knobs on disk. A name is the site's unless it begins with CONDOR_HOOKS_, and None removes it."""
        self.knobs = {name: value for name, value in {**self.knobs, **changes}.items() if value is not None}
        lines = [f"LOG = {self.folder / 'log'}", f"CONDOR_IDS = {os.geteuid()}.{os.getegid()}"]
        lines += ["CONDOR_HOOKS_BRIDGE = condor-hooks", "DAEMON_LIST = CONDOR_HOOKS_SLOTS"]  # as the drop-in has them
        for name, value in self.knobs.items():
            name = name if name.startswith("CONDOR_HOOKS_") else f"CONDOR_HOOKS_SITE_DEMO_{name}"
            lines.append(f"{name} @=end\n{value}\n@end" if "\n" in str(value) else f"{name} = {value}")
        (self.folder / "condor_config").write_text("\n".join(lines) + "\n")

    def start(self, nodes=None, **knobs):
        """Start the daemon with these further knobs, and wait for so many ready slots, by default ALLOCATIONS."""
        with self._reading_knobs():
            self.spawn_daemon(**knobs)
        nodes = self.knobs["ALLOCATIONS"] if nodes is None else nodes
        if nodes:
            self.settle(nodes)
        return self

    def spawn_daemon(self, **knobs):
        """Start the daemon and wait for nothing. No master starts it again if it ends."""
        assert self.daemon is None or self.daemon.poll() is not None
        self.write_knobs(**knobs)
        environment = {**self.environment, "PYTHONPATH": f"{STANDINS}:{self.environment['PYTHONPATH']}"}
        with (self.folder / "log" / "stderr").open("a") as errors:
            argv = self.argv("daemon", "bridge")
            self.daemon = subprocess.Popen(argv, env=environment, stderr=errors, start_new_session=True)
        return self.daemon

    def configure(self, **changes):
        """Change knobs, and do what condor_reconfig does."""
        self.write_knobs(**changes)
        with self._reading_knobs():
            self.daemon.send_signal(signal.SIGHUP)

    def stop_daemon(self, number=signal.SIGTERM):
        """As under condor_master, the daemon's children end with it. Returns its exit status."""
        daemon, self.daemon = self.daemon, None
        daemon.send_signal(number)
        wait_for(lambda: not processes.is_alive(daemon.pid), "the daemon to end")
        os.killpg(daemon.pid, signal.SIGKILL)
        return daemon.wait()

    def kill_daemon(self):
        self.stop_daemon(signal.SIGKILL)

    def restart_daemon(self):
        """Kill the daemon and start another."""
        self.kill_daemon()
        self.start(nodes=0)

    def argv(self, *words):
        return [*self.prefix, sys.executable, "-m", "condor_hooks", *words]

    def attempt(self, *words, stdin=""):
        """Run a condor-hooks command, which may fail."""
        argv = self.argv(*words)
        return subprocess.run(argv, env=self.environment, input=stdin, capture_output=True, text=True, timeout=120)

    def run(self, *words, stdin=""):
        done = self.attempt(*words, stdin=stdin)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def check(self, *words, **changes):
        """Change knobs on disk, and return the lines of `condor-hooks check`, without the site's name."""
        self.write_knobs(**changes)
        self.folder.chmod(0o711)  # On a real bridge, other users need the way to STATE_DIR.
        done = self.attempt("check", *words)
        assert "Traceback" not in done.stderr and done.returncode == ("FAIL" in done.stderr), done.stderr
        return [" ".join(line.replace(" DEMO ", " ", 1).split()) for line in (done.stdout + done.stderr).splitlines()]

    # What can be seen.

    def log(self):
        path = self.folder / "log" / "CondorHooksBridgeLog"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_for_log(self, text, times=1):
        wait_for(lambda: self.log().count(text) >= times, f"{text!r} in the daemon's log")

    def status(self):
        return json.loads(self.run("status", "DEMO", "--json"))[0]

    def decisions(self, since=0.0):
        return [decision for decision in json.loads(self.run("decisions", "--json")) if decision["time"] >= since]

    def wait_for_note(self, text):
        """Wait until the provisioner's word on the first node type has this text."""
        return wait_for(lambda: text in (note := self.status()["node_types"][0]["note"]) and note, f"the note {text!r}")

    def cycles(self, count):
        """Wait until the provisioner has been through this many whole cycles."""
        for _ in range(count + 1):
            now = time.time()
            wait_for(lambda now=now: (self.state / "DEMO.status").stat().st_mtime > now, "a cycle")

    def outlast(self, seconds):
        """Wait until the daemon has been at work for this long."""
        until = time.time() + seconds
        wait_for(lambda: (self.state / "lock").stat().st_mtime >= until, "later steps", seconds + 60)

    def slots(self):
        return read_slot_list(self.state / "slots")

    def problems(self):
        """For each node, why its slot takes no jobs."""
        return {slot["node"]["host"]: slot["problem"] for slot in self.slots()}

    def wait_for_problem(self, text, node=None):
        """Wait until this node's slot, or else every slot, gives this reason."""

        def said():
            problems = [problem for host, problem in self.problems().items() if node in (None, host)]
            return problems and all(text in problem for problem in problems)

        wait_for(said, f"slots that say {text!r}")

    def settle(self, nodes):
        """Wait until exactly this many slots exist, and all are ready."""
        wait_for(lambda: [slot["problem"] for slot in self.slots()] == [""] * nodes, f"{nodes} ready slots")
        return self.slots()

    def allocations(self):
        """The batch ids of the allocations that run."""
        return sorted(map(str, self.remote_pids(r"^/bin/sh \S+/allocation.sh")))

    def remote_pids(self, pattern):
        """The processes on the login host and the nodes whose command line matches."""
        return processes.matching(processes.marked(self.sshd.folder), pattern)

    def node_pids(self, node):
        """A node's agent, followed by all that it has started."""
        parents, agents = processes.parents(), self.remote_pids(rf"agent\.pyz \S+ {node}$")
        first = [pid for pid in agents if parents.get(pid) not in agents]
        return [*first, *processes.with_descendants(first) - {*first}]

    def leftovers(self):
        """Files and processes that remain, on either side, of a site that holds no allocation."""
        lasting = re.compile(r"reports(/probe\..*)?|streams|(stage|software).*")
        names = [str(Path(folder, name).relative_to(self.rendezvous)) for folder, name in _walk(self.rendezvous)]
        found = [name for name in names if not lasting.fullmatch(name)]
        found += [*self.scratch.glob("*/*"), *self.pool.nodes, *self.remote_pids("agent.pyz|allocation.sh|job.sh")]
        return found

    # What users do, and what goes wrong.

    def submit(self, script, **options):
        return Job(self, script, **options)

    def gated(self, then="", **options):
        return GatedJob(self, then, **options)

    def connect(self, uid):
        """A connection to the daemon's socket, as from a process with this uid."""
        name = secrets.token_hex(4)
        (self.folder / "callers" / name).write_text(str(uid))
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(60)
        connection.bind(str(self.folder / name))
        connection.connect(str(self.state / "socket"))
        return connection

    def kill_agent(self, node="cn1"):
        processes.send(self.node_pids(node)[:1], signal.SIGKILL)

    def kill_node(self, node="cn1"):
        """All that runs there ends at once, with no chance to clean up."""
        pids = self.node_pids(node)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            processes.send(pids, number)

    def frozen_node(self, node="cn1"):
        """To the bridge, a death that the batch system does not notice. Afterwards the node goes on."""
        return processes.stopped(self.node_pids(node))

    def frozen_daemon(self):
        return processes.stopped([self.daemon.pid])

    def cut_link(self):
        return self._link(self.sshd.cut)

    def frozen_link(self):
        return self._link(self.sshd.freeze)

    def full_disk(self, name):
        """Fills "state", "shared" or "scratch/cn1". The test must ask for the fixture `small_disks`."""
        return self._disks.full(self.folder / name)

    def close(self):
        """End everything. The daemon must not have ended by itself, or logged a traceback."""
        died = self.daemon is not None and self.daemon.poll() is not None
        self._running.close()
        self.pool.kill_starters()
        if self.daemon is not None and not died:
            self.kill_daemon()
        for folder in (self.folder, self.sshd.folder):
            processes.kill_marked(folder)
        assert not (died or "Traceback" in self.log() + self.evidence()), self.evidence()

    def evidence(self):
        """The ends of all logs."""
        paths = [*(self.folder / "log").glob("[Cs]*"), *self.rendezvous.glob("*/log")]
        logs = [f"== {path}\n{path.read_text(errors='replace')[-20000:]}" for path in paths if path.is_file()]
        return "\n".join([*logs, *(f"job {job.id}: {job.events} {job.nodes}" for job in self.pool.jobs)])

    @contextlib.contextmanager
    def _link(self, spoil):
        spoil()
        try:
            yield
        finally:
            self.sshd.heal()

    @contextlib.contextmanager
    def _reading_knobs(self):
        before = self.log().count(_STARTED)
        yield
        wait_for(lambda: self.log().count(_STARTED) > before or self.daemon.poll() is not None, "the daemon")
        assert self.daemon.poll() is None, self.evidence()


def _walk(root):
    return [(folder, name) for folder, folders, files in os.walk(root) for name in (*folders, *files)]
