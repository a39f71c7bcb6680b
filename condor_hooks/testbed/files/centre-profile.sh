# The centre's part of every login shell.
echo "Welcome to the Demo Supercomputing Centre. Next maintenance: 2030 01 15"
module use /apps/modulefiles
module load slurm
