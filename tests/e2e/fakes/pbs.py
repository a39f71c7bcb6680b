import getopt
import getpass
import re
import sys

import backstage

SERVER = "pbs-01.testbed.test"
STATES = {"PD": "Q", "CF": "Q", "R": "R", "CG": "E"}


def qsub(arguments):
    pairs, (script,) = getopt.getopt(arguments, "A:j:l:m:M:N:o:q:r:S:")
    options = dict(pairs)
    resources = dict(value.split("=", 1) for option, value in pairs if option == "-l")
    chunks = re.fullmatch(r"(\d+)(:\w+=\w+)+", resources["select"])
    hours, minutes, seconds = map(int, resources["walltime"].split(":"))
    if chunks is None or options.get("-q", "workq") != "workq":
        sys.exit("qsub: Unknown queue" if chunks else "qsub: Illegal attribute or resource value")
    walltime, argv = 3600 * hours + 60 * minutes + seconds, [options["-S"], script]
    number = backstage.submit(options["-N"], chunks.group(1), walltime, options["-o"], argv, "PBS_JOBID", f".{SERVER}")
    print(f"{number}.{SERVER}")


def qstat(arguments):
    pairs, ids = getopt.getopt(arguments, "fwu:")
    jobs = backstage.jobs()
    if "-f" not in dict(pairs):
        rows = [(number, name, STATES[state]) for number, (name, state) in jobs.items() if state in STATES]
        if rows and dict(pairs)["-u"] == getpass.getuser():
            print(f"\n{SERVER}:\nJob ID   Username Queue Jobname SessID NDS TSK Memory Time S Time\n------ --------")
            for number, name, state in rows:
                print(
                    f"{f'{number}.{SERVER}':30.30} {getpass.getuser():15} workq {name[:14]}* -- 1 8 -- 08:00 {state} --"
                )
        return
    status = 0
    for number in (word.partition(".")[0] for word in ids):
        name, state = jobs.get(number, ("", ""))
        if state in STATES:
            print(f"Job Id: {number}.{SERVER}\n    Job_Name = {name}\n    Job_Owner = {getpass.getuser()}@login")
            print(f'    job_state = {STATES[state]}\n    Variable_List = PS1="\\u@\\h",\n\tPBS_O_LANG=C\n')
        else:
            status = 35 if name else 153
            print(f"qstat: {number}.{SERVER} {'Job has finished' if name else 'Unknown Job Id'}", file=sys.stderr)
    sys.exit(status)


def qdel(arguments):
    for word in arguments:
        backstage.cancel(word.removesuffix(f".{SERVER}"))


def pbsdsh(arguments):
    if arguments[0] != "--":
        sys.exit("pbsdsh: the double dash is required")
    backstage.launch(arguments[1:])


globals()[sys.argv[1]](sys.argv[2:])
