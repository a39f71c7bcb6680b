#!/bin/sh
# STARTER_REMOTE_CMD. Python does the work, and this shell does the waiting, in a fraction of the memory.
#   hook submit_wait_stageout DIR ID JOB_AD STATUS_AD SANDBOX
#   hook remove DIR ID
own=@node@/hooks/$(id -u)
stop=$own/stop.$PPID # no other starter's call may pass for our own's

if [ "$1" = remove ]; then
    # The first call asks the job to stop, and the second kills it. The starter blocks until we return.
    [ -e "$stop.1" ] && true >"$stop.2"
    true >"$stop.1"
    echo wake 1<>"$own/bell" &
    exit 0
fi

# The starter's last argument is a folder that the job can choose. Our working directory is not.
sandbox=$(pwd -P)
exec 3<>"$own/bell"

# Returns once the supervisor has taken a request for our starter.
ask() {
    request=@node@/evictions/$PPID$1
    until true >"$request"; do sleep 5; done
    while [ -e "$request" ]; do sleep 0.2; done
}

# A hook cannot give a job back. The supervisor tells our starter to shut down, which then calls remove.
requeue() {
    ask "$1"
    until [ -e "$stop.1" ]; do read -r _ <&3 || sleep 0.2; done # Thousands of hooks may wait here at once.
    exit 0
}

# Returns if the startd has not held the job within a minute.
hold() {
    ask .hold
    for _ in $(seq 300); do
        [ -e "$stop.1" ] && requeue # The shadow is gone, so the starter must not try to return files.
        sleep 0.2
    done
}

python_step() {
    @python@ -IS @node@/step.py "$own" "$sandbox" @socket@ "$PPID" "$@" 2>"$own/errors" 3<&-
}

step() {
    python_step
    status=$?
    case $status in
    0) exit 0 ;;
    75) return ;; # go on waiting
    76) requeue ;;
    77) requeue .graceful ;; # which takes the checkpoint along
    78) hold ;;
    137)
        python_step "The job's hook on the bridge was killed, as when the bridge is out of memory"
        [ $? = 77 ] && requeue .graceful
        requeue
        ;;
    esac
    # The starter takes the hold reason from this file.
    reason=$(tail -n 1 "$own/errors")
    rm -rf .worker_stdout # The job may have one of its own.
    printf %s "${reason:-The condor-hooks starter hook ended with status $status}" >.worker_stdout
    exit "$status"
}

# The starter does not tell us of a suspension. The attribute is among the first of the slot's ad.
suspension_has_changed() {
    [ -e "$own/slot" ] || return
    while read -r name _ value && [ "$name" != Activity ]; do :; done <"$own/slot"
    if [ -e "$own/suspended" ]; then [ "$value" != '"Suspended"' ]; else [ "$value" = '"Suspended"' ]; fi
}

has_new_credential() {
    for credential in "$own"/credential.*; do
        [ "$credential" -nt "$own/sent" ] && return
    done
}

# The daemon's lines: "ad TEXT" replaces .job.ad.out, "out TEXT" and "err TEXT" extend what
# condor_tail shows, and "wake" says that there is work for Python. A bare "out" comes every few seconds.
step
while read -r verb text <&3; do
    case $verb in
    out | err)
        if [ "$text" ]; then
            printf %b "$text" >>"$own/$verb"
        elif suspension_has_changed || has_new_credential; then
            step
        fi
        ;;
    ad)
        printf %b "$text" >"$own/ad"
        has_new_credential && step
        ;;
    *) step ;;
    esac
done
requeue
