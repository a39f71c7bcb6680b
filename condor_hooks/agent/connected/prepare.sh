#!/bin/sh
# HOOK_PREPARE_JOB_BEFORE_TRANSFER. Nothing of the job's has arrived or run yet, so the starter's wrapper can
# believe the ads that this shows it. The wrapper answers once it has read them.
#
# usage: prepare.sh FOLDER SITE_HOOK [ARGUMENT]...
folder=$1 site_hook=$2
shift 2

show_ads() {
    cd "$_CONDOR_SCRATCH_DIR" && cat >"$folder/starter/job.ad" && cp .machine.ad "$folder/starter/machine.ad" || return
    # The startd writes this file outside the confinement, and so must not write it where the job can put links.
    if [ -d ../htcondor ]; then ln -s "$folder/htcondor/.update.ad" ../htcondor/; else ln -s "$folder/.update.ad" .; fi
    echo prepared >"$folder/events" && read -r answer <"$folder/answers" && echo "$answer"
}

refusal=$(show_ads) || refusal="The node cannot write to its scratch space"
if [ -n "$refusal" ]; then
    # From 300 up, the job goes back to the queue and is not held.
    printf 'HookStatusCode = 300\nHookStatusMessage = "%s"\n' "$refusal"
elif [ -n "$site_hook" ]; then
    exec "$site_hook" "$@" <"$folder/starter/job.ad"
fi
