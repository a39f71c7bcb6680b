"""What both stand-ins ask of Slurm."""

import json
import os
import re
import shlex
import subprocess
from collections import namedtuple

SETTINGS = {
    "version": 19,  # of PBS
    "history": False,  # PBS's job_history_enable
    "down": False,  # the server
    "unlisted": False,  # A job is shown only to whoever names its id.
    "max_minutes": 2880,  # of the one queue
}
# `state` is Slurm's short one, `start` a time or 0, and `request` whatever the stand-in has noted at submission.
Job = namedtuple("Job", "name state hosts start request")
Node = namedtuple("Node", "cpus memory_mb gpus")
Reservation = namedtuple("Reservation", "start end hosts")

# The job keeps Slurm's variables under other names, for the launcher alone.
_HIDE = 'for name in ${!SLURM_*}; do export "BEHIND_$name=${!name}"; unset "$name"; done; exec "$@"'
_PATH = "/usr/local/bin:/usr/bin:/bin"


def setting(name):
    with open(os.path.join(os.path.dirname(__file__), "settings.json")) as file:
        return json.load(file).get(name, SETTINGS[name])


def submit(name, nodes, seconds, script, request, options=()):
    """Neither system passes the submitter's environment to a job. `script` is for bash, with $ID and $HOSTS."""
    script = f"ID=$SLURM_JOB_ID; HOSTS=$(scontrol show hostnames); set -- bash -c {shlex.quote(_HIDE)} -\n{script}"
    ours = [f"--job-name={name}", f"--nodes={nodes}", f"--time=0:{seconds}", f"--comment={json.dumps(request)}"]
    command = ["sbatch", "--parsable", "--exclusive", "--output=/dev/null", *ours, *options]
    return _slurm(*command, stdin=f"#!/bin/bash\n{script}\n").strip()


def jobs():
    rows = [
        row.split("|") for row in _slurm("squeue", "--me", "-h", "-t", "all", "-o", "%i|%j|%t|%N|%S|%k").splitlines()
    ]
    return {
        number: Job(name, state, _hosts(hosts), int(start) if start.isdigit() else 0, json.loads(request))
        for number, name, state, hosts, start, request in rows
        if request.startswith("{")
    }


def nodes():
    rows = map(str.split, _slurm("sinfo", "-h", "-N", "-p", "main", "-o", "%N %c %m %G").splitlines())
    return {
        host: Node(int(cpus), int(memory), int(gres[4:]) if "gpu" in gres else 0) for host, cpus, memory, gres in rows
    }


def reservations():
    pattern = r"ReservationName=(\S+) StartTime=(\d+) EndTime=(\d+) \S+ Nodes=(\S+)"
    found = re.findall(pattern, _slurm("scontrol", "-o", "show", "reservation"))
    return {name: Reservation(int(start), int(end), _hosts(hosts)) for name, start, end, hosts in found}


def cancel(number):
    _slurm("scancel", number)


def launch(argv, hosts=None):
    """Start a command on each node of this job, or once for each time that a node is named."""
    os.environ.update({name[7:]: value for name, value in os.environ.items() if name.startswith("BEHIND_")})
    srun = ["/usr/bin/srun", "--overlap", "--ntasks-per-node=1", "--whole", "--cpu-bind=none"]
    places = [["--nodes=1", "--ntasks=1", f"--nodelist={host}"] for host in hosts] if hosts else [[]]
    for task in [subprocess.Popen([*srun, *place, "bash", "-c", _HIDE, "-", *argv]) for place in places]:
        task.wait()


def _hosts(hostlist):
    found = re.fullmatch(r"cn\[(\d)[-,](\d)\]", hostlist)
    return [f"cn{n}" for n in range(int(found[1]), int(found[2]) + 1)] if found else hostlist.split()


def _slurm(program, *arguments, stdin=""):
    environment = {"PATH": _PATH, "HOME": os.environ["HOME"], "SLURM_TIME_FORMAT": "%s"}
    return subprocess.check_output([f"/usr/bin/{program}", *arguments], input=stdin, text=True, env=environment)
