#!/bin/bash
# Stands in for HTCondor's condor_chirp, which a compute node lacks. Bash, because a container
# may have no Python.
fail() {
    echo "condor_chirp: $1" >&2
    exit 1
}

case $1:$# in
set_job_attr:3 | set_job_attr_delayed:3 | get_job_attr_delayed:2) ;;
*) fail "this slot offers set_job_attr NAME VALUE, set_job_attr_delayed NAME VALUE and get_job_attr_delayed NAME" ;;
esac
read -r host port cookie <"${_CONDOR_CHIRP_CONFIG:-.chirp.config}" || fail "cannot read the chirp configuration"
exec 3<>"/dev/tcp/$host/$port" || exit 1

request=
for word; do
    word=${word//\\/\\\\}
    request+="${word//[[:space:]]/\\ } "
done
printf 'cookie %s\n%s\n' "$cookie" "$request" >&3
read -r _ <&3
read -r status <&3
((${status:--1} >= 0)) || fail "$1 $2 was refused (error $status)"
if ((status > 0)); then
    LC_ALL=C read -r -N "$status" value <&3
    printf '%s\n' "$value"
fi
