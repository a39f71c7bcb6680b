#!/bin/bash
# sbatch, squeue and scancel for the scale benchmark: every allocation runs at once, and is a file.
cd /run/synthetic-queue || exit
case ${0##*/} in
sbatch)
    for option; do [[ $option == --job-name=* ]] && name=${option#*=}; done
    id=$((16#${name##*-}))
    echo "allocation:$id:RUNNING:$name:end" >"$id"
    echo "$id"
    ;;
squeue)
    for option; do [[ $option == --jobs=* ]] && id=${option#*=}; done
    find "${id:-.}" -type f -exec cat {} + 2>/dev/null || { echo "Invalid job id specified" >&2; [ -z "$id" ]; }
    ;;
scancel) rm -f "$@" ;;
esac
