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

remove_condor() {
    dpkg -L condor | xargs -d '\n' rm -f 2>/dev/null || true # folders stay
    rm -rf /etc/condor /usr/bin/condor* /usr/{lib,libexec,share}/condor /usr/lib/python3/dist-packages/{htcondor,classad}*
}

prepare_hpc() {
    useradd --uid 2000 --user-group --password '*' --shell /bin/bash --home-dir /gpfs/home/hpcuser hpcuser
    cp slurm.conf /etc/slurm/
    echo CgroupPlugin=disabled >/etc/slurm/cgroup.conf
    printf 'NodeName=cn[2-3] Name=gpu File=/dev/%s\n' zero full >/etc/slurm/gres.conf
    echo "$1" >/etc/munge/munge.key
    install -d -o munge -g munge /run/munge
    setpriv --reuid=munge --regid=munge --clear-groups munged 3>&-
}

start_sshd() {
    rm /etc/ssh/ssh_host_*
    ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
    cat /etc/ssh/ssh_host_ed25519_key.pub >&3
    mkdir -p /run/sshd
    /usr/sbin/sshd -o HostKey=/etc/ssh/ssh_host_ed25519_key -E /var/log/sshd.log 3>&-
}

case $1 in
ap)
    prepare_condor
    cp ap.conf /etc/condor/config.d/20-ap.conf
    useradd --uid 1001 --create-home alice
    install -d -o alice -g alice -m 700 ~alice/.ssh
    setpriv --reuid=alice --regid=alice --clear-groups ssh-keygen -q -t ed25519 -N '' -f ~alice/.ssh/id_ed25519
    useradd --uid 1002 --create-home bob
    (umask 077 && openssl rand -hex 32 >/etc/condor/passwords.d/POOL && echo "$2" >/etc/condor/passwords.d/allocations)
    condor_token_create -identity condor@testbed.test >&3
    condor_master 3>&-
    ;;
export) # on the access point, for a bridge's key
    install -d -m 700 /root/.ssh
    echo "restrict,command=\"/usr/local/bin/condor-hooks lumberjack serve T3_DEMO_EXPORT\" $2" >/root/.ssh/authorized_keys
    start_sshd
    ;;
bridge)
    prepare_condor
    rm -f /etc/condor/passwords.d/*
    sed "s/@arch@/$(uname -m)/" site.conf >/etc/condor/config.d/90-site.conf
    (umask 077 && echo "$2" >/etc/condor/tokens.d/pool)
    install -d -o condor -g condor -m 700 /etc/condor/hpc
    install -o condor -g condor -m 600 <(echo "$4") /etc/condor/hpc/allocations
    printf 'login %s\nstorage %s\n' "$3" "$5" >/etc/condor/hpc/known_hosts
    for key in key storage_key; do
        setpriv --reuid=condor --regid=condor --clear-groups ssh-keygen -q -t ed25519 -N '' -f /etc/condor/hpc/$key
    done
    cat /etc/condor/hpc/key.pub >&3
    ;;
login)
    remove_condor
    prepare_hpc "$2"
    install -d -o hpcuser -g hpcuser -m 700 /gpfs/home/hpcuser{,/.ssh} /gpfs/projects/demo
    # Towards the grid site, this host only answers SSH.
    nft 'table inet testbed { chain wall { type filter hook output priority 0;
        oifname "site" tcp sport { 22, 2222 } tcp flags & (syn | ack) != syn accept; oifname "site" reject; }; }'
    start_sshd
    slurmctld 3>&-
    ;;
storage)
    useradd --uid 1001 --password '*' --create-home alice
    useradd --uid 1003 --password '*' --create-home dropbox
    mkdir /data
    mount -t tmpfs -o size=8g,mode=1777 data /data
    printf 'AuthorizedKeysFile /etc/ssh/authorized_keys\nMatch User dropbox\nForceCommand internal-sftp\n' \
        >>/etc/ssh/sshd_config
    start_sshd
    ;;
node | connected)
    if [[ $1 == node ]]; then
        remove_condor
    else # it has HTCondor's programs and can connect to the grid site, as from behind a NAT
        rm -r /etc/condor
        nft 'table inet testbed { chain wall { type filter hook input priority 0;
            iifname "site" tcp flags & (syn | ack) == syn reject; iifname "site" meta l4proto udp reject; }; }'
    fi
    prepare_hpc "$2"
    slurmd -N "$(hostname -s)" 3>&-
    ;;
esac
