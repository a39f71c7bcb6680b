#!/bin/sh
# Finds HTCondor and Python, which may be in a container that only this script sees, and goes on to a program of the agent.
#
# usage: startd.sh PROGRAM FOLDER CONDOR_DIR
set -eu
program=$1 folder=$2 release=$3
fail() { echo "$1" >&2; exit 1; }

startd=$(PATH=${release:+$release/sbin:$release/usr/sbin:}$PATH:/usr/sbin; command -v condor_startd) ||
    fail "condor_startd is not on the node: set CONDOR_DIR or STARTD_IMAGE"
case $startd in "$release"/*) ;; *) fail "condor_startd is not in $release/sbin: correct CONDOR_DIR" ;; esac
release=$(cd -P "${startd%/*}" && cd .. && pwd)
python=$(command -v python3) || fail "python3 is not on the PATH of the node or its STARTD_IMAGE"
exec "$python" -IS "$folder/lib" "$program" "$folder" "$release"
