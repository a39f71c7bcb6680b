# Bash lines that give a command what a person has who logs in and then types the lines in $hooks_setup.
# A profile may assign to any name and may replace the arguments, so all names here begin with hooks_.
hooks_command=("$@")
hooks_inherited_path=$PATH

# sbatch hands a prepared environment on to the nodes, where its modules would count as loaded already.
for hooks_name in ${HOOKS_CHANGED-}; do
    hooks_was=HOOKS_WAS_$hooks_name hooks_set=HOOKS_SET_$hooks_name
    if [[ ${!hooks_name-} == "${!hooks_set-}" ]]; then
        if [[ ${!hooks_was+set} ]]; then export "$hooks_name=${!hooks_was}"; else unset "$hooks_name"; fi
    fi
    unset "$hooks_was" "$hooks_set"
done
unset HOOKS_CHANGED
declare -A hooks_before
for hooks_name in $(compgen -e); do hooks_before[$hooks_name]=${!hooks_name}; done

# Notes what has changed since, for the loop above and for common/environment.py.
hooks_note_changes() {
    local hooks_name hooks_changed= IFS=$' \t\n'
    for hooks_name in $(compgen -e) "${!hooks_before[@]}"; do
        case " _ PWD OLDPWD SHLVL$hooks_changed " in *" $hooks_name "*) continue ;; esac
        [[ ${hooks_before[$hooks_name]+=}${hooks_before[$hooks_name]-} == "${!hooks_name+=}${!hooks_name-}" ]] && continue
        hooks_changed+=" $hooks_name"
        export "HOOKS_SET_$hooks_name=${!hooks_name-}"
        [[ ${hooks_before[$hooks_name]+set} ]] && export "HOOKS_WAS_$hooks_name=${hooks_before[$hooks_name]}"
    done
    export HOOKS_CHANGED=$hooks_changed
}

# Prints the folders of the first search path that the second lacks, each followed by a colon.
hooks_missing() {
    local folder folders
    IFS=: read -ra folders <<<"$1"
    for folder in "${folders[@]}"; do [[ :$2: == *:"$folder":* || -z $folder ]] || printf %s: "$folder"; done
}

trap 'echo "The account'\''s login profile has ended the shell" >&2; exit 125' EXIT
for hooks_profile in ~/.bash_profile ~/.bash_login ~/.profile /dev/null; do [[ -r $hooks_profile ]] && break; done
{
    [[ -r /etc/profile ]] && . /etc/profile
    . "$hooks_profile"
    set +eu
    # As where only tcsh's profile, or the SETUP of the process before this one, has named the module system.
    type module || . "$MODULESHOME/init/bash"
} >/dev/null 2>&1 </dev/null
# Some profiles start PATH afresh, which would lose what the batch system has put there.
PATH=$(hooks_missing "$PATH" "${hooks_before[PATH]-}")${hooks_before[PATH]-/usr/bin:/bin}

trap 'echo "The site'\''s SETUP has failed with the status $?" >&2; exit 125' EXIT
printf %s "${hooks_mark-}" >&2
set -e
eval "$hooks_setup" >&2 </dev/null
set +eu
trap - EXIT

hooks_rest=$(hooks_missing "$hooks_inherited_path" "$PATH")
export PATH=$PATH${hooks_rest:+:${hooks_rest%:}}
export -f module ml _module_raw 2>/dev/null
set -- "${hooks_command[@]}"
