"""What both stand-ins ask of Slurm."""

import os
import shlex
import subprocess

# The job keeps Slurm's variables under other names, for the launcher alone.
_HIDE = 'for name in ${!SLURM_*}; do export "BEHIND_$name=${!name}"; unset "$name"; done; exec "$@"'


def submit(name, nodes, seconds, log, argv, variable, suffix=""):
    wrapped = f"export {variable}=${{SLURM_JOB_ID}}{suffix}; exec " + shlex.join(["bash", "-c", _HIDE, "-", *argv])
    options = [f"--job-name={name}", f"--nodes={nodes}", f"--time=0:{seconds}", f"--output={log}", f"--wrap={wrapped}"]
    return subprocess.check_output(["sbatch", "--parsable", "--exclusive", *options], text=True).strip()


def jobs():
    """Each job's number, with its name and whether it is PD, R or neither."""
    listed = subprocess.check_output(["squeue", "--me", "-h", "-t", "all", "-o", "%i %j %t"], text=True)
    return {number: (name, state) for number, name, state in map(str.split, listed.splitlines())}


def cancel(number):
    subprocess.run(["scancel", number], check=True)


def launch(argv):
    os.environ.update({name[7:]: value for name, value in os.environ.items() if name.startswith("BEHIND_")})
    os.execvp("srun", ["srun", "--ntasks-per-node=1", "--whole", "bash", "-c", _HIDE, "-", *argv])
