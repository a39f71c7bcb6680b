import getopt
import getpass
import os
import sys

import backstage

STATES = {"PD": "queued", "CF": "starting", "R": "running", "CG": "exiting"}


def qsub(arguments):
    pairs, (script,) = getopt.getopt(arguments, "A:e:n:o:q:t:", ["cwd=", "debuglog=", "jobname=", "mode="])
    options = dict(pairs)
    if not os.access(script, os.X_OK) or options["--mode"] != "script":
        sys.exit(f"command {script} is not executable")
    print('Job routed to queue "default".')
    seconds = 60 * int(options["-t"])
    print(backstage.submit(options["--jobname"], options["-n"], seconds, options["-o"], [script], "COBALT_JOBID"))


def qstat(arguments):
    options = dict(getopt.getopt(arguments, "lu:", ["header="])[0])
    first, *others = header = options["--header"].split(":")
    for number, (name, state) in backstage.jobs().items():
        if state in STATES and "-l" in options and options["-u"] == getpass.getuser():
            fields = {"JobID": number, "JobName": name, "State": STATES[state]}
            print(f"{first}: {fields[first]}")
            print(*(f"    {field:{max(map(len, header)) + 1}}: {fields[field]}\n" for field in others), sep="")


def qdel(arguments):
    for number in arguments:
        backstage.cancel(number)


def aprun(arguments):
    options = dict(zip(arguments[:6:2], arguments[1:6:2]))
    if options != {"-n": os.environ["BEHIND_SLURM_JOB_NUM_NODES"], "-N": "1", "-cc": "none"}:
        sys.exit("aprun: claim exceeds reservation's resources")
    backstage.launch(arguments[6:])


globals()[sys.argv[1]](sys.argv[2:])
