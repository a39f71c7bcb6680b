#!/bin/bash
# Stands in for HTCondor's condor_chirp, which a compute node lacks. Bash, because a container
# may have no Python. It prints what that program prints, and has its odd exit statuses.
export LC_ALL=C
errors=(
    "" "13 (Permission denied)" "13 (Permission denied)" "2 (No such file or directory)" "17 (File exists)"
    "27 (File too large)" "28 (No space left on device)" "12 (Cannot allocate memory)" "22 (Invalid argument)"
    "24 (Too many open files)" "16 (Device or resource busy)" "11 (Resource temporarily unavailable)"
    "9 (Bad file descriptor)" "21 (Is a directory)" "20 (Not a directory)" "39 (Directory not empty)"
    "18 (Invalid cross-device link)" "110 (Connection timed out)"
)
piece=4194304

fail() {
    echo "condor_chirp: $1" >&2
    exit 255
}

usage() {
    fail "usage: condor_chirp COMMAND [OPTION]... [ARGUMENT]..., as in HTCondor's manual"
}

send() {
    local word line=
    for word; do
        word=${word//\\/\\\\}
        line+="${word//[[:space:]]/\\ } "
    done
    printf '%s\n' "${line% }" >&3
}

receive() {
    read -r status <&3 || fail "the connection has ended"
    ((status >= 0)) || fail "$command failed. Error: ${errors[-status]:-$status}"
}

ask() {
    send "$@"
    receive
}

show_data() {
    ((status == 0)) || head -c "$status" <&3
}

open_remote() {
    ask open "$@"
    descriptor=$status
    read -r _ <&3
}

# show_fields INDENT NAME... reads a line with a number for each name.
show_fields() {
    local indent=$1 value values
    shift
    read -r -a values
    for value in "${values[@]}"; do
        [[ $1 == *time ]] && printf -v value '%(%a %b %e %H:%M:%S %Y)T' "$value"
        echo "$indent$1: $value"
        shift
    done
}

show_stat() {
    show_fields "$1" device inode mode nlink uid gid rdevice size blksize blocks atime mtime ctime
}

# write_pieces SIZE SKIP sends stdin in pieces, for `write` from $offset on.
write_pieces() {
    local buffer size
    buffer=$(mktemp /tmp/condor_chirp.XXXXXX) || exit 255
    trap "rm -f $buffer" EXIT
    total=0
    while head -c "$1" >"$buffer" && size=$(wc -c <"$buffer") && ((size)); do
        case $command in
        put) send write "$descriptor" "$size" ;;
        write) send pwrite "$descriptor" "$size" "$offset" ;;
        esac
        cat "$buffer" >&3
        receive
        ((status == size)) || fail "only $status of $size bytes were written"
        ((offset += $2 ? $2 : size, total += size))
    done
    ask close "$descriptor"
}

from() {
    [[ $1 == - ]] || { [[ -r $1 && ! -d $1 ]] && exec <"$1"; } || fail "Can't open local file $1"
}

command=$1 flag= mode= permissions=777 offset=0 stride=0 skip=0
shift
while (($# > 1)); do
    case $command:$1 in
    put:-mode) mode=$2 && shift ;;
    put:-perm) permissions=$2 && shift ;;
    read:-offset | write:-offset) offset=$((10#$2)) && shift ;;
    read:-stride | write:-stride) stride=$((10#$2)) skip=$((10#$3)) && shift 2 ;;
    rmdir:-r | getdir:-l | link:-s) flag=$1 ;;
    *) break ;;
    esac
    shift
done

read -r host port cookie <"${_CONDOR_CHIRP_CONFIG:-${_CONDOR_SCRATCH_DIR:-.}/.chirp.config}" ||
    fail "cannot read the chirp configuration"
exec 3<>"/dev/tcp/$host/$port" || exit 255
ask cookie "$cookie"

case $command$flag:$# in
set_job_attr:2 | set_job_attr_delayed:2 | ulog:1 | rmdir:1 | link:2 | chown:3 | lchown:3 | truncate:2 | utime:3)
    ask "$command" "$@"
    ;;
get_job_attr:1 | get_job_attr_delayed:1) ask "$command" "$1" && show_data && echo ;;
remove:1) ask unlink "$1" ;;
rmdir-r:1) ask rmall "$1" ;;
link-s:2) ask symlink "$@" ;;
chmod:2) ask chmod "$1" $((8#$2)) ;;
access:2)
    [[ $2 =~ ^[rwxf]*$ ]] || usage
    wanted=0
    for right in r4 w2 x1; do [[ $2 == *${right%?}* ]] && ((wanted += ${right#?})); done
    ask access "$1" $wanted
    ;;
stat:1 | lstat:1) ask "$command" "$1" && show_stat "" <&3 ;;
statfs:1) ask statfs "$1" && show_fields "" f_type f_bsize f_blocks f_bfree f_bavail f_files f_ffree <&3 ;;
getdir:1) ask getdir "$1" && show_data && exit "$status" ;;
getdir-l:1)
    ask getlongdir "$1"
    show_data | while IFS= read -r name && [[ $name ]]; do printf '%s\n' "$name" && show_stat $'\t'; done
    exit "$status"
    ;;
whoami:0 | whoareyou:1) ask "$command" "$@" 5120 && show_data && echo && exit "$status" ;;
readlink:2) ask readlink "$@" && show_data && echo && exit "$status" ;;
fetch:2)
    ask getfile "$1"
    if [[ $2 == - ]]; then exec 4>&1; else exec 4>"$2" || exit 255; fi
    # The connection ends if the file does so early, and then even an empty request gets no answer.
    { show_data && send && read -r _ <&3; } >&4 || fail "$1 did not arrive whole"
    ;;
put:2)
    from "$1"
    [[ $mode || $1 == - ]] || mode=wct
    open_remote "$2" "${mode:-cwb}" $((8#$permissions))
    write_pieces $piece 0
    ;;
read:2)
    open_remote "$1" r 0
    if ((stride)); then ask sread "$descriptor" "$2" $offset $stride $skip; else ask pread "$descriptor" "$2" $offset; fi
    total=$status
    show_data && echo && ask close "$descriptor" && exit "$total"
    ;;
write:2 | write:3)
    from "$2"
    open_remote "$1" w 0
    if ((stride)); then
        if [[ $3 ]]; then write_pieces $stride $skip < <(head -c "$3"); else write_pieces $stride $skip; fi
    else
        write_pieces $piece 0 < <(head -c "${3:-1024}")
    fi
    exit "$total"
    ;;
*) usage ;;
esac
