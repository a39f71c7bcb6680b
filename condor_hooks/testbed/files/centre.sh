#!/bin/bash
# Gives one of the supercomputer's hosts the habits of a real centre, or takes them away again.
#
# usage: centre.sh on|off APPTAINER_FOLDER
set -euo pipefail
cd /opt/testbed
exec >&2
slurm=(sacct salloc sbatch scancel scontrol sinfo squeue srun)
home=/gpfs/home/hpcuser

# Only a module puts the program on a user's PATH. Root still finds it, in /usr/local/sbin.
hide() {
    mkdir -p "/apps/hidden${1%/*}"
    mv "$1" "/apps/hidden$1"
    ln -sf "$2" "/usr/local/sbin/${1##*/}"
}

modulefile() {
    mkdir -p "/apps/modulefiles/${1%/*}"
    printf 'prepend_path("PATH", "/apps/%s/bin")\n%s\n' "$1" "${2-}" >"/apps/modulefiles/$1.lua"
}

install_modules() {
    local program python
    mkdir -p /apps/{slurm/current/bin,python/3/{bin,lib}}
    for program in "${slurm[@]}"; do
        cp "/usr/bin/$program" /apps/slurm/current/bin/
        hide "/usr/bin/$program" "/apps/slurm/current/bin/$program"
    done
    modulefile slurm/current

    # Like many a centre's Python, this one does not start without its module's LD_LIBRARY_PATH.
    python=$(realpath /usr/bin/python3)
    LC_ALL=C sed 's/libexpat\.so\.1/libcentr.so.1/' "$python" | install /dev/stdin /apps/python/3/bin/python3
    ln -s /usr/lib/*/libexpat.so.1 /apps/python/3/lib/libcentr.so.1
    ln -s "/usr/lib/${python##*/}" /apps/python/3/lib/
    for program in /usr/{,local/}bin/python3; do [[ ! -e $program ]] || hide "$program" "$python"; done
    modulefile python/3 'prepend_path("LD_LIBRARY_PATH", "/apps/python/3/lib")
prepend_path("PYTHONPATH", "/apps/python/3/lib")
setenv("PYTHONHOME", "/apps/python/3")'

    if [[ -x $1/apptainer ]]; then
        mkdir -p /apps/apptainer/1/bin
        ln -s "$1/apptainer" /apps/apptainer/1/bin/
        modulefile apptainer/1 'setenv("APPTAINER_BIND", "/gpfs")'
    fi
}

reload() {
    if [[ $(hostname -s) == login ]]; then
        kill -HUP "$(</run/sshd.pid)"
        scontrol reconfigure
    fi
}

case $1 in
on)
    install_modules "$2"
    cp centre-profile.sh /etc/profile.d/zz-centre.sh
    ln -s lmod.sh /etc/profile.d/modules.sh # as most centres call it
    cp centre-job_submit.lua /etc/slurm/job_submit.lua
    sed -i 's/^DefMemPerNode=.*/#&\nDefMemPerCPU=100\nJobSubmitPlugins=lua/' /etc/slurm/slurm.conf
    if [[ $(hostname -s) == login ]]; then
        mount -o remount,size=64g /gpfs # so that the default MIN_FREE_SPACE is free
        echo 'Authorised use only. All activity is logged.' >/apps/banner
        printf 'MaxSessions 2\nBanner /apps/banner\n' >/etc/ssh/sshd_config.d/centre.conf
        install -o hpcuser -g hpcuser -m 644 centre-bashrc.sh $home/.bashrc
        install -o hpcuser -g hpcuser -m 644 /dev/stdin $home/.bash_profile <<<'. ~/.bashrc'
        setsid sh centre-purge.sh </dev/null &>/dev/null &
        echo $! >/run/purge.pid
    fi
    reload
    ;;
off)
    if [[ $(hostname -s) == login ]]; then
        mount -o remount,size=8g /gpfs
        kill -- "-$(</run/purge.pid)"
        rm /run/purge.pid /etc/ssh/sshd_config.d/centre.conf $home/.{bashrc,bash_profile}
    fi
    (cd /apps/hidden && find . ! -type d) | while read -r program; do
        mv "/apps/hidden/$program" "/$program"
        rm -f "/usr/local/sbin/${program##*/}"
    done
    rm -r /apps /etc/profile.d/{modules,zz-centre}.sh /etc/slurm/job_submit.lua
    sed -i -e '/^DefMemPerCPU=100$/d' -e '/^JobSubmitPlugins=/d' -e 's/^#DefMemPerNode=/DefMemPerNode=/' /etc/slurm/slurm.conf
    reload
    ;;
esac
