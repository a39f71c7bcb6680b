#!/bin/sh
# The site's PYTHON. The back end `local` has one host, so each agent is given the first free name of cn1, cn2 and so on.
number=1
until exec 9>"$LOOPBACK_FOLDER/cn$number.lock" && flock --nonblock 9; do number=$((number + 1)); done
export NODE=cn$number
mkdir -p "$LOOPBACK_SCRATCH/$NODE"
exec "$LOOPBACK_PYTHON" "$@" "$NODE"
