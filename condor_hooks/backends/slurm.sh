# srun reads the job's task layout, and whatever the account's profile has set, from these variables, and would
# give the agent only one task's share. SLURM_MEM_PER_NODE and its relatives stay, since they say what the job holds.
layout='CPUS_PER|CPU_BIND|DISTRIBUTION|EXACT|EXCLUSIVE|GPUS=|GPUS_PER|GPU_BIND|GRES|HINT|MEM_BIND|NTASKS|TRES'
others='CLUSTERS|LABELIO|OVERCOMMIT|SIGNAL|STD(ERR|IN|OUT)MODE|TIMELIMIT'
unset $(env | grep -E "^(SLURM_($layout|$others)|SRUN_(CPUS_PER|ERROR|INPUT|OUTPUT|TRES))" | sed 's/=.*//') SLURM_NPROCS
# A step gets the GPUs that the job's options name, which may be those of one task.
[ "${SLURM_GPUS_ON_NODE:-$GPUS}" -lt "$GPUS" ] && GPUS=$SLURM_GPUS_ON_NODE
[ "$GPUS" = 0 ] || set -- --gres="gpu:$GPUS" "$@"
# With all of each node's cores. The loss of one node leaves the others running.
exec srun --nodes="$NODES" --ntasks="$NODES" --ntasks-per-node=1 --whole \
    --cpu-bind=none --mpi=none --export=ALL --kill-on-bad-exit=0 --wait=0 --no-kill "$@"
