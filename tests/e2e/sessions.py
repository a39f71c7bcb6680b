"""What a user does with condor_ssh_to_job, on any kind of slot."""

import contextlib

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE
from condor_hooks.testbed.terminal import Terminal

WAITS = "echo ready >ready; until [ -e go ]; do sleep 0.2; done"


def ssh(job, *words, options=(), stdin="", user="alice"):
    return job.ap.attempt("condor_ssh_to_job", *options, job.id, *words, user=user, stdin=stdin)


def start(pool, commands="", **options):
    """A job that runs until a session makes the file `go`."""
    job = pool.submit(WAITS, commands, **options)
    job.wait(EXECUTE)
    wait_for("a session", lambda: (done := ssh(job, "cat ready")).stdout or print(done.stderr))
    return job


def at_terminal(host, *command):
    return contextlib.closing(Terminal(host.argv(["env", "TERM=vt100", *command], "alice")))


def check_a_terminal(job):
    with at_terminal(job.ap, "condor_ssh_to_job", job.id) as terminal:
        terminal.expect(r"Welcome to slot1_\d+@(?s:.*)[$>] ")
        terminal.type("echo $TERM; busybox stty size; busybox tty\r")
        terminal.expect(r"vt100\s+24 80\s+/dev/\S+\s")
        terminal.resize(31, 99)
        terminal.type("until busybox stty size | busybox grep 99; do :; done; sh -c 'echo sl''eeps; exec sleep 700'\r")
        terminal.expect(r"31 99\s+sleeps")
        terminal.type("\x03")
        terminal.expect(r"[$>] ")
        terminal.type("exit 7\r")
        assert terminal.process.wait(60) == 7


def check_file_copies(job, with_rsync=True):
    script = f"""cd "$(mktemp -d)"; mkdir -p up/sub; head -c 3M /dev/urandom >"up/sub/a b"; chmod 750 up/sub/*
        condor_ssh_to_job -ssh scp {job.id} -rp up remote:by_scp
        printf '%s\\n' 'rename by_scp moved' 'get -rp moved down' 'ls -l moved/sub' >batch
        condor_ssh_to_job -ssh "sftp -b batch" {job.id}
        cmp up/sub/* down/sub/*; stat -c %a down/sub/*"""
    if with_rsync:
        script += f"\nrsync -a -e condor_ssh_to_job {job.id}:moved/ again; cmp up/sub/* again/sub/*"
    listed, mode = job.ap.shell(script, user="alice").splitlines()[-2:]
    assert (listed[:10], " 3145728 " in listed, listed[-3:], mode) == ("-rwxr-x---", True, "a b", "750")


def check_a_session_in_the_image(pool, image, name):
    commands = f"container_image = {image}\ntransfer_container = false\nenvironment = A=x y"
    job = start(pool, commands, files={"job.sh": f"#!/bin/sh\necho own >/tmp/own; {WAITS}\n"})
    assert ssh(job, 'cat /which /tmp/own; echo "$A"').stdout == f"{name}\nown\nx y\n"
    check_a_terminal(job)
    check_file_copies(job, with_rsync=False)
    ssh(job, ": >go")
    job.wait()
