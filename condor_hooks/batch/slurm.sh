#!/bin/sh
# Runs its arguments once on every node of the allocation, with all of that node's cores.
# The loss of one node leaves the others running.
exec srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole \
    --cpu-bind=none --mpi=none --export=ALL --kill-on-bad-exit=0 --wait=0 --no-kill "$@"
