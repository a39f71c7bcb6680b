# pbsdsh starts a task for each line of the node file, which has one for each chunk.
[ "$NODES" = 1 ] && exec "$@"
exec pbsdsh -- "$@"
