#!/bin/bash
# Sets one host up and starts its daemons. What a role prints is a credential for another host.
set -euo pipefail
cd /opt/testbed
exec 3>&1 >&2

prepare_condor() {
    install -d -o condor -g condor /run/condor /run/lock/condor
    install -d -m 700 /etc/condor/{passwords,tokens}.d
    cp pool.conf /etc/condor/config.d/10-testbed-pool.conf
}

prepare_hpc() {
    dpkg -L condor | xargs -d '\n' rm -f 2>/dev/null || true # folders stay
    rm -rf /etc/condor /usr/{lib,libexec,share}/condor /usr/lib/python3/dist-packages/{htcondor,classad}*
    useradd --uid 2000 --user-group --password '*' --shell /bin/bash --home-dir /gpfs/home/hpcuser hpcuser
    cp slurm.conf /etc/slurm/
    echo CgroupPlugin=disabled >/etc/slurm/cgroup.conf
    echo "$1" >/etc/munge/munge.key
    install -d -o munge -g munge /run/munge
    setpriv --reuid=munge --regid=munge --clear-groups munged 3>&-
}

nft 'table inet testbed { chain cut { type filter hook input priority 0; }; }'

case $1 in
ap)
    prepare_condor
    cp ap.conf /etc/condor/config.d/20-ap.conf
    useradd --uid 1001 --create-home alice
    useradd --uid 1002 --create-home bob
    (umask 077 && openssl rand -hex 32 >/etc/condor/passwords.d/POOL)
    condor_token_create -identity condor@testbed.test >&3
    condor_master 3>&-
    ;;
bridge)
    prepare_condor
    rm -f /etc/condor/passwords.d/*
    cp site.conf /etc/condor/config.d/90-site.conf
    (umask 077 && echo "$2" >/etc/condor/tokens.d/pool)
    install -d -o condor -g condor -m 700 /etc/condor/hpc
    echo "login $3" >/etc/condor/hpc/known_hosts
    setpriv --reuid=condor --regid=condor --clear-groups ssh-keygen -q -t ed25519 -N '' -f /etc/condor/hpc/key
    cat /etc/condor/hpc/key.pub >&3
    ;;
login)
    prepare_hpc "$2"
    install -d -o hpcuser -g hpcuser -m 700 /gpfs/home/hpcuser{,/.ssh} /gpfs/projects/demo
    # Towards the grid site, this host only answers SSH.
    nft 'table inet testbed { chain wall { type filter hook output priority 0;
        oifname "site" tcp sport { 22, 2222 } tcp flags & (syn | ack) != syn accept; oifname "site" reject; }; }'
    rm /etc/ssh/ssh_host_*
    ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
    cat /etc/ssh/ssh_host_ed25519_key.pub >&3
    mkdir -p /run/sshd
    /usr/sbin/sshd -o HostKey=/etc/ssh/ssh_host_ed25519_key -E /var/log/sshd.log 3>&-
    slurmctld 3>&-
    ;;
node)
    prepare_hpc "$2"
    slurmd -N "$(hostname -s)" 3>&-
    ;;
esac
