#!/bin/sh
# STARTER_REMOTE_CMD. Python does the work, and this shell does the waiting, in a fraction of the memory.
#   hook submit_wait_stageout DIR ID JOB_AD STATUS_AD SANDBOX
#   hook remove DIR ID
own=@hooks@/$(id -u)

if [ "$1" = remove ]; then
    # The first call asks the job to stop, and the second kills it. The starter blocks until we return.
    echo >>"$own/stops"
    echo wake 1<>"$own/bell" &
    exit 0
fi

sandbox=$6
exec 3<>"$own/bell"

step() {
    @python@ -IS @launcher@ "$own" "$sandbox" @socket@ 2>"$own/errors" 3<&-
    status=$?
    [ $status = 75 ] && return # go on waiting
    if [ $status != 0 ]; then
        # The starter takes the hold reason from this file.
        reason=$(tail -n 1 "$own/errors")
        printf %s "${reason:-The condor-hooks starter hook ended with status $status}" >"$sandbox/.worker_stdout"
    fi
    exit $status
}

# The daemon's lines: "ad TEXT" replaces .job.ad.out, "out TEXT" and "err TEXT" extend what
# condor_tail shows, and "wake" says that there is work for Python.
step
while read -r verb text <&3; do
    case $verb in
    out | err) printf %b "$text" >>"$own/$verb" ;;
    ad)
        printf %b "$text" >"$own/ad"
        for credential in "$own"/credential.*; do
            [ "$credential" -nt "$own/sent" ] && step
        done
        ;;
    *) step ;;
    esac
done
echo "The condor-hooks starter hook lost its pipe" >"$sandbox/.worker_stdout"
exit 1
