# Runs the prologue, which is the first argument, on the login host, and leaves no process or file of it behind.
folder=$(mktemp -d) && mkdir "$folder/scratch" && cd "$folder/scratch" || exit
export _CONDOR_SCRATCH_DIR=$PWD TMPDIR=$PWD TEMP=$PWD TMP=$PWD CONDOR_HOOKS_SELF_TEST=1
# timeout makes a process group of its own.
timeout -s KILL 60 bash -ec "$1" PROLOGUE </dev/null >/dev/null 2>../errors &
wait $! 2>/dev/null
status=$?
kill -KILL -- -$! 2>/dev/null
echo "prologue:$status:$(tail -c 2000 ../errors)"
cd / && rm -rf "$folder"
