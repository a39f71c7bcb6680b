[ "$NODES" = 1 ] && exec "$@"
# What a task prints goes to PBS's spool, whatever the output of pbsdsh is.
set -- /bin/sh -c 'exec "$@" >>"$0" 2>&1' "$LOG" "$@"
# pbsdsh starts a task for each line of the node file, which has one for each of a chunk's mpiprocs.
[ "$(wc -l <"${PBS_NODEFILE:-/dev/null}")" -le "$NODES" ] && exec pbsdsh -- "$@"
for line in $(awk '!seen[$0]++ { print NR - 1 }' "$PBS_NODEFILE"); do
    pbsdsh -n "$line" -- "$@" &
done
wait
