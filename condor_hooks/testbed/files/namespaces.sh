#!/bin/bash
# Process 1 of a rig: it holds the switches and the shared filesystem, and starts each host in
# namespaces of its own. Everything that it mounts or starts ends with it.
#
# usage: namespaces.sh ROOT STATE APPS NAME:NETWORK=ADDRESS[,NETWORK=ADDRESS]...
set -euo pipefail
umask 022

# /proc is still the machine's, so this is the number by which the machine knows the caller.
outer_pid() { read -r pid _ </proc/self/stat; }

boot_host() {
    local name=${1%%:*} links=${1#*:} link device
    local top=$state/mnt/$name/root
    outer_pid
    exec 8>"$state/$name.pid"
    mkdir -p "$state/mnt/$name"/{root,upper,work}
    mount -t overlay -o "lowerdir=$root,upperdir=$top/../upper,workdir=$top/../work$overlay" root "$top"
    mount -t proc proc "$top/proc"
    mount -t sysfs -o ro sysfs "$top/sys"
    mount -t tmpfs -o mode=755 dev "$top/dev"
    for device in null:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0 fuse:10:229; do
        IFS=: read -r device major minor <<<"$device"
        mknod -m 666 "$top/dev/$device" c "$major" "$minor" 2>/dev/null && continue
        # A user namespace can only borrow devices, and the demo needs no FUSE.
        [[ $device == fuse ]] || { touch "$top/dev/$device" && mount --bind "/dev/$device" "$top/dev/$device"; }
    done
    mkdir "$top/dev/pts"
    mkdir -m 1777 "$top/dev/shm"
    mount -t devpts -o newinstance,ptmxmode=666,gid=5,mode=620 devpts "$top/dev/pts"
    ln -s pts/ptmx /proc/self/fd "$top/dev/"
    ln -s fd/0 "$top/dev/stdin"
    ln -s fd/1 "$top/dev/stdout"
    ln -s fd/2 "$top/dev/stderr"
    if [[ $links == *hpc=* || $name == kube ]]; then
        mkdir -p "$top$apps"
        mount --bind -o ro "$apps" "$top$apps"
    fi
    if [[ $links == *hpc=* ]]; then
        mkdir -p "$top"/{gpfs,scratch}
        mount --bind "$state/mnt/gpfs" "$top/gpfs"
        mount -t tmpfs -o size=8g,mode=1777 scratch "$top/scratch"
        # A centre's own HTCondor, which is on no PATH.
        mkdir -p "$top/opt/condor/usr"
        mount --bind -o ro "$root/usr" "$top/opt/condor/usr"
    fi
    cd "$top"
    pivot_root . mnt
    hash -r
    cd /
    umount --lazy /mnt

    hostname "$name.testbed.test"
    ip link set dev lo up
    nft 'table inet testbed { chain cut { type filter hook input priority 0; }; }'
    for link in ${links//,/ }; do
        local network=${link%=*} switch="nsenter --net=/proc/self/fd/9 ip link"
        $switch show dev "$network" &>/dev/null || $switch add name "$network" up type bridge
        ip link add name "$network" up type veth peer name "$name.$network" netns /proc/self/fd/9
        $switch set dev "$name.$network" master "$network" up
        ip address add "${link#*=}/24" dev "$network"
    done
    echo "$pid" >&8
    exec tini -- sleep infinity 8>&- 9<&-
}

export root=$1 state=$2 apps=$3 PATH=/usr/sbin:/usr/bin:/sbin:/bin
shift 3
export -f outer_pid boot_host
outer_pid
echo "$pid" >"$state/rig.pid"
# In a user namespace an overlay needs user attributes, which tmpfs has only from Linux 6.6.
export overlay=,userxattr
if grep -qw 4294967295 /proc/self/uid_map; then
    overlay=
    mount -t tmpfs -o mode=755 rig "$state/mnt"
fi
mkdir "$state/mnt/gpfs"
mount -t tmpfs -o size=8g,mode=755 gpfs "$state/mnt/gpfs"
exec 9</proc/self/ns/net
for host; do
    unshare --mount --pid --uts --net --ipc --fork bash -euc 'boot_host "$0"' "$host" &
    until [[ -s $state/${host%%:*}.pid ]]; do
        kill -0 $!
        sleep 0.02
    done
done
wait
