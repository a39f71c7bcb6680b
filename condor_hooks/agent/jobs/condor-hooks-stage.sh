#!/bin/bash
# Has the bridge's transfer queue move a file or a folder for a running job, and waits for the result. Bash, because a
# container may have no Python.
fail() {
    printf 'condor-hooks-stage: %s\n' "$1" >&2
    exit "${2:-1}"
}

case $1:$# in
out:3) file=$2 url=$3 ;;
in:3) url=$2 file=$3 ;;
*) fail "usage: condor-hooks-stage out FILE URL, or condor-hooks-stage in URL FILE" 2 ;;
esac
[[ $file == /* ]] || file=$PWD/$file
read -r host port cookie <"${_CONDOR_CHIRP_CONFIG:-.chirp.config}" || fail "cannot read the chirp configuration"
exec 3<>"/dev/tcp/$host/$port" || exit 1

printf 'cookie %s\nstage\n' "$cookie" >&3
read -r _ <&3
read -r status <&3
[[ $status == 0 ]] || fail "the request was refused (error $status)"
printf '%s\0' "$1" "$file" "$url" >&3
LC_ALL=C read -r error <&3 || fail "no verdict has come"
[[ -z $error ]] || fail "$error"
