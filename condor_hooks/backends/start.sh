# Starts the agent on one node, in the site's environment. The arguments are Python and its own.
# With --launcher first, they are any command. The lines up to the preparation must not need Bash.
hooks_has_python() {
    command -v "$1" >/dev/null || return
    # The prologue may load a newer Python than the system's, or the libraries that this one needs.
    [ -z "$hooks_prologue" ] || "$1" -Ic 'import sys; sys.exit(sys.version_info < (3, 6))' 2>/dev/null
}

if [ "$1" != --in-bash ]; then
    [ -z "$hooks_has_setup" ] && hooks_has_python "$1" && exec "$@"
    exec @bash@ "$0" --in-bash "$@"
fi
shift

@preparation@

if [[ $1 == --launcher ]]; then
    shift
elif ! hooks_has_python "$1"; then
    # The prologue is written for a job, so it gets a scratch directory, and may fail for want of the job's variables.
    hooks_folder=$(mktemp -d) || exit
    (
        trap 'declare -p PATH ${LD_LIBRARY_PATH+LD_LIBRARY_PATH} >"$hooks_folder/paths"' EXIT
        export _CONDOR_SCRATCH_DIR=$hooks_folder TMPDIR=$hooks_folder
        cd "$hooks_folder" && eval "$hooks_prologue"
    ) >&2 </dev/null
    . "$hooks_folder/paths"
    rm -rf "$hooks_folder"
    if ! hooks_has_python "$1"; then
        echo "$HOSTNAME has no Python 3.6 or newer under the name $1: load one in SETUP, or set PYTHON" >&2
        exit 127
    fi
fi
hooks_note_changes
exec "$@"
