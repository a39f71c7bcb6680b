#!/bin/sh
# Finds HTCondor, which may be in a container that only this script sees, and executes its startd.
#
# usage: startd.sh FOLDER CONDOR_DIR
set -eu
folder=$1 release=$2
fail() { echo "$1" >&2; exit 1; }

startd=$(PATH=${release:+$release/sbin:$release/usr/sbin:}$PATH:/usr/sbin; command -v condor_startd) ||
    fail "condor_startd is not on the node: set CONDOR_DIR or STARTD_IMAGE"
case $startd in "$release"/*) ;; *) fail "condor_startd is not in $release/sbin: correct CONDOR_DIR" ;; esac
release=$(cd -P "${startd%/*}" && cd .. && pwd)
libexec=$release/libexec
[ ! -d "$libexec/condor" ] || libexec=$libexec/condor
python=$(command -v python3) || fail "python3 is not on the PATH of the node or its STARTD_IMAGE"

printf '#!/bin/sh\nexec "%s" -IS "%s/bin/job_wrapper.py" "%s/notes" "$@"\n' "$python" "$folder" "$folder" >"$folder/bin/job_wrapper"
# If the batch system's SIGTERM ended the procd, the starters would die without a word to their shadows.
printf '#!/bin/sh\ntrap "" TERM\nexec "%s/sbin/condor_procd" "$@"\n' "$release" >"$folder/bin/procd"
chmod 755 "$folder/bin/job_wrapper" "$folder/bin/procd"
echo $$ >"$folder/pid"
export CONDOR_CONFIG="$folder/condor_config" _condor_RELEASE_DIR="$release" _condor_LIBEXEC="$libexec"
exec "$startd" -f
