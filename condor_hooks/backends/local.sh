# This shell stays, because the listing finds the allocation by its command line.
exec </dev/null >>"$LOG" 2>&1
"$@" &
trap 'kill $!; wait' TERM
wait
