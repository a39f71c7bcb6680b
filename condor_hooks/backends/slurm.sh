# With all of each node's cores. The loss of one node leaves the others running.
exec srun --nodes="$NODES" --ntasks="$NODES" --ntasks-per-node=1 --whole \
    --cpu-bind=none --mpi=none --export=ALL --kill-on-bad-exit=0 --wait=0 --no-kill "$@"
