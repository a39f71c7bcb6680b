"""Cobalt's commands, after its src/clients/POSIX, and the aprun of a Cray."""

import getopt
import getpass
import os
import shlex
import sys
import time

import backstage

STATES = {"PD": "queued", "CF": "starting", "R": "running", "S": "running", "CG": "exiting"}
LONG = {"--nodecount": "-n", "--time": "-t", "--queue": "-q", "--output": "-o", "--error": "-e", "--project": "-A"}
VALUED = ["attrs", "cwd", "debuglog", "env", "jobname", "mode", "proccount", *(name[2:] for name in LONG)]
JOB = """export COBALT_JOBID=$ID COBALT_STARTTIME=$SLURM_JOB_START_TIME COBALT_ENDTIME=$SLURM_JOB_END_TIME
cd {folder} && exec "$@" {script} >>{output} 2>>{error}"""


def parse(program, arguments, letters, names):
    try:
        pairs, rest = getopt.getopt(arguments, letters, names)
    except getopt.GetoptError as error:
        print(f"{program}.py: error: no such option: {error.opt}", file=sys.stderr)
        sys.exit(2)
    if backstage.setting("down"):
        sys.exit("component error: Failed to connect to queue-manager: queue-manager\n")
    return {LONG.get(option, option): value for option, value in pairs}, rest


def qsub(arguments):
    options, (script,) = parse("qsub", arguments, "A:e:hM:n:o:O:q:t:", [f"{name}=" for name in VALUED])
    if not os.path.isfile(script):
        sys.exit(f"command {script} not found, or is not a file")
    if not os.access(script, os.X_OK):
        sys.exit(f"command {script} is not executable")
    if not 0 < int(options["-n"]) <= len(backstage.nodes()):
        sys.exit("node count out of realistic range")
    for folder in (os.path.dirname(options[name]) for name in ("-o", "-e", "--debuglog")):
        if not os.path.isdir(folder):
            sys.exit(f"directory {folder} does not exist")
    if options.get("-q", "default") != "default":
        sys.exit(f"<Fault 1001: \"Queue '{options['-q']}' does not exist\">")
    if int(options["-t"]) > backstage.setting("max_minutes"):
        sys.exit("<Fault 1001: \"Walltime greater than the 'default' queue max walltime\">")
    paths = {"folder": options["--cwd"], "script": script, "output": options["-o"], "error": options["-e"]}
    text = JOB.format(**{name: shlex.quote(path) for name, path in paths.items()})
    print('Job routed to queue "default".')
    print(
        backstage.submit(options["--jobname"], options["-n"], 60 * int(options["-t"]), text, {"nodes": options["-n"]})
    )


def qstat(arguments):
    options, numbers = parse("qstat", arguments, "flu:", ["header="])
    mine = options.get("-u", getpass.getuser()) == getpass.getuser()
    jobs = {number: job for number, job in backstage.jobs().items() if job.state in STATES and mine}
    if numbers or backstage.setting("unlisted"):
        jobs = {number: job for number, job in jobs.items() if number in numbers}
    if numbers and not jobs:
        sys.exit(1)
    header = options.get("--header") or os.environ.get("QSTAT_HEADER", "JobID:User:WallTime:Nodes:State:Location")
    names, rows = header.split(":"), []
    for number, job in jobs.items():
        fields = {"jobid": number.rjust(max(map(len, jobs))), "jobname": job.name, "state": STATES[job.state]}
        if job.state == "PD" and job.start:
            fields["est_start_time"] = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.start))
        rows.append([{**fields, **job.request}.get(name.lower(), "-") for name in names])
    for first, *others in rows if "-l" in options else ():
        print(f"{names[0]}: {first}")
        print(*(f"    {name:{max(map(len, names)) + 1}}: {value}\n" for name, value in zip(names[1:], others)), sep="")
    for row in () if "-l" in options else (names, *rows):
        print(*row, sep="  ")


def qdel(arguments):
    """It is content with an id that it does not know."""
    _, numbers = parse("qdel", arguments, "d", [])
    for number in (number for number, job in backstage.jobs().items() if number in numbers and job.state in STATES):
        backstage.cancel(number)
        print(f"      Deleted Jobs\nJobID  User\n==============\n{number}  {getpass.getuser()}")


def aprun(arguments):
    options = dict(zip(arguments[:6:2], arguments[1:6:2]))
    if options != {"-n": os.environ["BEHIND_SLURM_JOB_NUM_NODES"], "-N": "1", "-cc": "none"}:
        sys.exit("aprun: claim exceeds reservation's resources")
    backstage.launch(arguments[6:])


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2:])
