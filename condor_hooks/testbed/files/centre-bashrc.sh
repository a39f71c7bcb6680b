# The HPC account's own profile. It is also read for commands and for SFTP, and does not keep quiet for them.
echo "Project demo has used 4711 of 100000 core-hours"
echo "warning: your home folder is 93% full" >&2
printf 'Last purge: 2026'
export SQUEUE_PARTITION=other SQUEUE_ACCOUNT=other SQUEUE_FORMAT='%j %i' SCANCEL_PARTITION=other
