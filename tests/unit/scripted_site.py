"""A provisioner with a scripted login host, for what a real Slurm cannot be made to do."""

import contextlib
import errno
import subprocess

import samples

from condor_hooks.backends.batch import BatchBackend
from condor_hooks.backends.slurm import Slurm
from condor_hooks.common import disk
from condor_hooks.protocol.messages import Resources
from condor_hooks.provision.budget import Budget
from condor_hooks.provision.demand import Demand, JobShape, SlotKind
from condor_hooks.provision.loop import Provisioner
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import NodeCapacity, NodeSummary
from condor_hooks.provision.recovery import recover
from condor_hooks.provision.tracker import ProvisionerSettings
from condor_hooks.ssh import LinkDown

JOB = JobShape(Resources(48, 1024), 0, frozenset([SlotKind("DEFAULT", "MN")]))


class Site:
    """The login host, the nodes and the queues. Each idle job needs a whole node."""

    def __init__(self, folder, idle=0, **knobs):
        self.queue, self.cancelled, self.seen, self.evicted, self.withdrawn = {}, [], {}, [], []
        self.squeue = self.sbatch = None  # (status, text) in place of the truth
        self.unfit, self.cancels_it = "", True
        self.queues_it, self.idle, self.unseen, self.slot_samples = True, idle, [], {}
        self.clock, self.allocations, self.charges, self.operator = samples.Clock(), {}, {}, OperatorFiles(folder, "MN")
        self.knobs, self.readings = samples.site(**knobs), {}
        self.restart()

    def restart(self):
        settings = ProvisionerSettings("MN", self.knobs.limits, self.knobs.types, poll_interval=10, start_timeout=60)
        backend = BatchBackend(Slurm(), self, self, "/d")
        backend.prefix = "ours-"
        budget = Budget(self.knobs.limits.terms, self.knobs.types, self.charges, self.readings)
        self.provisioner = Provisioner(
            settings, backend, self, self, self.operator, self.allocations, budget, self.clock
        )

    def cycle(self, times=1):
        """Returns the last cycle's problem."""
        for _ in range(times):
            self.clock.now += 10
            self.seen = {name: one._replace(idle_for=one.idle_for + 10) for name, one in self.seen.items()}
            problem = self.provisioner.step()
        return problem

    def recover(self, status):
        return recover(status, status.budget_period, self.knobs.types, self.allocations, self.charges, self.readings)

    @property
    def note(self):
        return self.operator.status().notes["DEFAULT"]

    def start_all(self, busy=False):
        room = NodeCapacity(Resources(48, 96000), Resources(48 * busy))
        for name in self.allocations:
            if self.queue.get(f"ours-{name}") == "PENDING":
                self.queue[f"ours-{name}"] = "RUNNING"
                self.seen[name] = NodeSummary([room], 1, 1, True, busy, busy, 0, self.clock.now, self.clock.now + 86340)

    each, absent = staticmethod(disk.each), frozenset()

    def lstat(self, path):
        if self.absent is None:
            raise LinkDown("it does not answer")
        if path in self.absent:
            raise FileNotFoundError(errno.ENOENT, "No existe")

    def run(self, argv):
        status, text = 0, ""
        if argv[0] == "sbatch":
            if self.queues_it:
                self.queue[next(word for word in argv if word.startswith("--job-name=")).split("=")[1]] = "PENDING"
            status, text = self.sbatch or (0, f"Submitted batch job {len(self.queue)}\n")
        elif argv[0] == "squeue":
            lines = (f"allocation:{n}:{state}:{name}:end\n" for n, (name, state) in enumerate(self.queue.items(), 1))
            status, text = self.squeue or (0, "".join(lines))
        elif argv[0] == "scancel":
            self.cancelled.append(argv[1])
            if self.cancels_it:
                self.queue[[*self.queue][int(argv[1]) - 1]] = "CANCELLED"
        elif argv[0] == "tail":
            text = "python3: not found"
        return subprocess.CompletedProcess(argv, status, text, "")

    def link_problem(self):
        return ""

    def slot_problem(self, workload):
        return self.unfit

    def summaries(self):
        return self.seen

    def files(self, name, allocation):
        return {}

    def session(self):
        return contextlib.nullcontext(self)

    def write_files(self, files):
        self.withdrawn += [path.partition("/")[0] for path in files if path.endswith("/withdrawn")]
        return {}

    def release(self, name):
        self.evicted.append(name)
        self.seen.pop(name, None)
        return True

    def slots(self):
        return {"DEFAULT": Resources(48, 96000)}

    def look(self, now, held, running):
        return Demand({JOB: self.idle} if self.idle else {}, self.unseen)
