#!/bin/sh
# usage: starter.sh NODE_FOLDER SANDBOX. A hook knows its starter by its parent's pid, so this shell makes all calls.
# It runs the hook, calls `remove` for each line that it reads, and ends with the hook's exit status.
"$1/hook.sh" submit_wait_stageout "$1" 1 .job.ad .job.ad.out "$2" </dev/null >/dev/null &
hook=$!
echo $hook
while read -r _; do "$1/hook.sh" remove "$1" 1 </dev/null; done
wait $hook
