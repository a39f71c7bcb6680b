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
squeue) find . -type f -exec cat {} + ;;
scancel) rm -f "$@" ;;
esac
