# On a Cray this script runs on a service node. On a cluster it runs on the first of the nodes.
command -v aprun >/dev/null && exec aprun -n "$NODES" -N 1 -cc none "$@"
[ "$NODES" = 1 ] && exec "$@"
exec mpiexec -f "$COBALT_NODEFILE" -n "$NODES" -ppn 1 "$@"
