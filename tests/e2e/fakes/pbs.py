"""PBS's commands, after src/cmds of OpenPBS. The server has one queue, and the cgroups hook."""

import getopt
import getpass
import os
import re
import shlex
import sys
import time

import backstage

SERVER, QUEUE = "pbs-01.testbed.test", "workq"
STATES = {"PD": "Q", "CF": "Q", "R": "R", "S": "S", "CG": "E"}
BAD_VALUE, BAD_STATE, UNKNOWN_QUEUE, UNKNOWN_JOB, FINISHED = 15014, 15016, 15018, 15001, 15139
UNKNOWN_RESOURCE, OVER_LIMIT, NOT_FOR_SELECT, NOT_WITH_SELECT = 15035, 15036, 15108, 15109
CHUNK_RESOURCES = {"ncpus", "ngpus", "mem", "mpiprocs", "ompthreads", "system"}
JOB_RESOURCES = {"select", "place", "walltime", "filesystems"}
DEFAULT_MEMORY_MB = 256
# The mom keeps the output in its spool, and copies it over the file that -o names once the job has ended.
JOB = """export PBS_JOBID=$ID.{server} PBS_ENVIRONMENT=PBS_BATCH
export PBS_NODEFILE=/tmp/pbs.$ID.nodes PBS_SPOOL=/tmp/pbs.$ID.OU
for host in $HOSTS; do yes $host | head -{mpiprocs}; done >$PBS_NODEFILE
trap 'wait' TERM
"$@" {command} >>$PBS_SPOOL 2>&1 &
wait
cp $PBS_SPOOL {output}; rm -f $PBS_SPOOL $PBS_NODEFILE"""


def refuse(status, text):
    print(text, file=sys.stderr)
    sys.exit(status % 256)


def parse(program, arguments, letters):
    try:
        return getopt.getopt(arguments, letters)
    except getopt.GetoptError as error:
        refuse(2, f"{program}: invalid option -- '{error.opt}'\nusage: {program} ...")


def connect(program):
    if backstage.setting("down"):
        refuse(-1, f"Connection refused\n{program}: cannot connect to server {SERVER} (errno=15010)")


def megabytes(size):
    found = re.fullmatch(r"(\d+)([kmg]?)b", size.lower()) or refuse(
        BAD_VALUE, "qsub: Illegal attribute or resource value"
    )
    return int(found[1]) << {"": 0, "k": 10, "m": 20, "g": 30}[found[2]] >> 20


def qsub(arguments):
    remove = "R:" if backstage.setting("version") >= 18 else ""
    pairs, (script,) = parse("qsub", arguments, f"a:A:c:C:e:fhIj:J:k:l:m:M:N:o:p:P:q:r:{remove}S:u:v:VW:Xz")
    options = dict(pairs)
    resources = dict(item.split("=", 1) for option, value in pairs if option == "-l" for item in value.split(","))
    if not os.path.isfile(script):
        refuse(1, "qsub: script file:: No such file or directory")
    connect("qsub")
    if options.get("-q", QUEUE) != QUEUE:
        refuse(UNKNOWN_QUEUE, "qsub: Unknown queue")
    count, *items = resources["select"].split(":")
    chunk = dict(item.split("=", 1) for item in items)
    for name in {*resources, *chunk} - CHUNK_RESOURCES - JOB_RESOURCES:
        refuse(UNKNOWN_RESOURCE, f"qsub: Unknown resource: {name}")
    for name in CHUNK_RESOURCES & {*resources}:
        refuse(NOT_WITH_SELECT, f'qsub: "-lresource=" cannot be used with "select" or "place", resource is: {name}')
    for name in JOB_RESOURCES & {*chunk}:
        refuse(NOT_FOR_SELECT, f'qsub: Resource invalid in "select" specification: {name}')
    seconds = sum(int(part) * 60**place for place, part in enumerate(reversed(resources["walltime"].split(":"))))
    if seconds > 60 * backstage.setting("max_minutes"):
        refuse(OVER_LIMIT, "qsub: Job violates queue and/or server resource limits")

    memory, gpus = megabytes(chunk.get("mem", f"{DEFAULT_MEMORY_MB}mb")), int(chunk.get("ngpus", 0))
    request = {**resources, "nodect": int(count), "ncpus": int(chunk.get("ncpus", 1)), "ngpus": gpus}
    request["output"] = options["-o"]
    # The server takes what no node can hold, and the scheduler then says so.
    request["never"] = all(node.memory_mb < memory for node in backstage.nodes().values())
    behind = ["--hold"] if request["never"] else [f"--mem={memory}", *([f"--gres=gpu:{gpus}"] if gpus else [])]
    command, output = shlex.join([options["-S"], script]), shlex.quote(options["-o"])
    text = JOB.format(server=SERVER, mpiprocs=chunk.get("mpiprocs", 1), command=command, output=output)
    print(f"{backstage.submit(options['-N'], count, seconds, text, request, behind)}.{SERVER}")


def show(name, value):
    """A long value goes on after a tab, even within a word."""
    line = f"    {name} = {value}"
    print(line[:79], *(line[start : start + 71] for start in range(79, len(line), 71)), sep="\n\t")


def show_job(number, job):
    state, request = STATES.get(job.state, "F"), job.request
    print(f"Job Id: {number}.{SERVER}")
    show("Job_Name", job.name)
    show("Job_Owner", f"{getpass.getuser()}@login")
    show("job_state", state)
    show("queue", QUEUE)
    show("Output_Path", f"login:{request['output']}")
    if job.hosts:
        show("exec_host", "+".join(f"{host}/0*{request['ncpus']}" for host in job.hosts))
        show("exec_vnode", "+".join(f"({host}:ncpus={request['ncpus']})" for host in job.hosts))
    for name in ("ncpus", "ngpus"):
        show(f"Resource_List.{name}", request[name] * request["nodect"])
    for name in ("nodect", "place", "select", "walltime"):
        show(f"Resource_List.{name}", request.get(name, "free"))
    if job.hosts:
        show("stime", time.ctime(job.start))
    show("substate", {"Q": 10, "R": 42, "S": 43, "E": 51}.get(state, 91 if job.state == "CA" else 92))
    show("Variable_List", 'PBS_O_LANG=C,PS1="\\u@\\h",BASH_FUNC_module%%=() {\n\n job_state = F\n}')
    if request["never"]:
        show("comment", "Can Never Run: Insufficient amount of resource: mem")
    elif state == "Q":
        show("comment", "Not Running: Insufficient amount of resource: ncpus (R: 8 A: 0 T: 16), and it cannot backfill")
        show("estimated.start_time", time.ctime(job.start) if job.start else "UNKNOWN")
    print()


def show_table(jobs, wide):
    def cut(text, width):
        return f"{text if len(text) <= width else text[: width - 1] + '*':{width}}"

    widths = (30, 15, 15, 15) if wide else (15, 8, 8, 10)
    if jobs:
        print(f"\n{SERVER}: \n{'':{sum(widths) + 19}}Req'd  Req'd   Elap")
        print(*map(cut, ("Job ID", "Username", "Queue", "Jobname"), widths), "SessID NDS TSK Memory Time  S Time")
        print(*("-" * width for width in widths), "------ --- --- ------ ----- - -----")
    for number, job in jobs.items():
        texts = f"{number}.{SERVER}", getpass.getuser(), QUEUE, job.name
        print(*map(cut, texts, widths), f"   --  {job.request['nodect']:3}   8    --  08:00 {STATES[job.state]}   -- ")


def qstat(arguments):
    version = backstage.setting("version")
    pairs, names = parse("qstat", arguments, "ainpqrstwxu:fGHJMQEBW:T1" + ("F:D:" if version >= 18 else ""))
    options = dict(pairs)
    if "-w" in options and version in (18, 19) and not options.keys() & {"-a", "-n", "-s", "-T", "-f"}:
        refuse(2, "qstat: option w can be used only with option a, n, T, s or f\nusage: qstat ...")
    connect("qstat")
    if "-B" in options:
        print(f"Server: {SERVER}\n    server_state = Active\n    default_queue = {QUEUE}\n")
    elif "-Q" in options:
        if names != [QUEUE]:
            refuse(UNKNOWN_QUEUE, f"qstat: Unknown queue {names[0]}")
        limit = "{:02}:{:02}:00".format(*divmod(backstage.setting("max_minutes"), 60))
        print(f"Queue: {QUEUE}\n    queue_type = Execution\n    resources_max.walltime = {limit}\n")
    elif "-x" in options and not backstage.setting("history"):
        refuse(0, "qstat: PBS is not configured to maintain job history")
    elif names:
        sys.exit(each_job("qstat", names, show_job, "-x" in options))
    elif options.get("-u", getpass.getuser()) == getpass.getuser() and not backstage.setting("unlisted"):
        show_table({number: job for number, job in backstage.jobs().items() if job.state in STATES}, "-w" in options)


def each_job(program, names, act, finished=False):
    """Returns the exit status, which is that of the last failure."""
    jobs, status = backstage.jobs(), 0
    for number in (name.removesuffix(f".{SERVER}") for name in names):
        if number in jobs and (finished or jobs[number].state in STATES):
            status = act(number, jobs[number]) or status
        elif number in jobs and backstage.setting("history"):
            advice = ", use -x or -H to obtain historical job information" if program == "qstat" else ""
            status = FINISHED
            print(f"{program}: {number}.{SERVER} Job has finished{advice}", file=sys.stderr)
        else:
            status = UNKNOWN_JOB
            print(f"{program}: Unknown Job Id {number}.{SERVER}", file=sys.stderr)
    return status % 256


def qdel(arguments):
    def delete(number, job):
        if STATES[job.state] != "E":
            return backstage.cancel(number)
        print(f"qdel: Request invalid for state of job {number}.{SERVER}", file=sys.stderr)
        return BAD_STATE

    _, names = parse("qdel", arguments, "W:x")
    connect("qdel")
    sys.exit(each_job("qdel", names, delete))


def pbsnodes(arguments):
    pairs, names = parse("pbsnodes", arguments, "acC:dD:F:HjlLoqrs:Sv")
    connect("pbsnodes")
    for host, node in backstage.nodes().items():
        if ("-a", "") in pairs or host in names:
            has = {"host": host, "mem": f"{node.memory_mb << 10}kb", "ncpus": node.cpus, "ngpus": node.gpus}
            print(f"{host}\n     Mom = {host}.testbed.test\n     ntype = PBS\n     state = free")
            print(*(f"     resources_available.{name} = {value}\n" for name, value in has.items()), sep="")


def pbs_rstat(arguments):
    parse("pbs_rstat", arguments, "fFBS")
    connect("pbs_rstat")
    for number, (name, reservation) in enumerate(backstage.reservations().items(), 1):
        start, end = (time.strftime("%a %b %d %H:%M:%S %Y", time.localtime(edge)) for edge in reservation[:2])
        print(f"Resv ID: M{number}.{SERVER}\nReserve_Name = {name}\nreserve_state = RESV_CONFIRMED")
        print(f"reserve_start = {start}\nreserve_end = {end}\nqueue = M{number}")
        print(f"resv_nodes = {'+'.join(f'({host}:ncpus=8)' for host in reservation.hosts)}\n")


def pbsdsh(arguments):
    """Its getopt permutes, so without the double dash it takes the program's options for its own."""
    pairs, argv = getopt.gnu_getopt(arguments, "c:n:svo")
    if "PBS_ENVIRONMENT" not in os.environ:
        refuse(1, "pbsdsh: not executing under PBS")
    with open(os.environ["PBS_NODEFILE"]) as file:
        hosts = file.read().split()
    spool = os.open(os.environ["PBS_SPOOL"], os.O_WRONLY | os.O_APPEND)
    os.dup2(spool, 1)
    os.dup2(spool, 2)
    backstage.launch(argv, [hosts[int(value)] for option, value in pairs if option == "-n"] or hosts)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2:])
