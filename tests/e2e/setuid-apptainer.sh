# Makes a set-uid installation on this host from conda-forge's Apptainer in $1, and prints its folder.
# Apptainer runs set-uid if it finds a starter-suid, but only under the prefix that it was compiled for.
set -eu
prefix=$("$1/bin/apptainer" buildcfg | sed -n 's/^PREFIX=//p')
mkdir -p "$prefix"/{bin,etc,libexec/apptainer/bin,var/apptainer/mnt/session}
install "$1/bin/apptainer" "$prefix/bin/"
install -m 4755 "$1/libexec/apptainer/bin/starter" "$prefix/libexec/apptainer/bin/starter-suid"
cp -r "$1/etc/apptainer" "$prefix/etc/"
ln -s "$prefix/bin/apptainer" "$1"/bin/{squashfuse_ll,unsquashfs} /usr/local/bin/
# As at many centres, a container gets the shared filesystem unless it declines.
sed -i 's|^mount hostfs = no|mount hostfs = yes\nbind path = /gpfs\nbind path = /scratch|' "$prefix/etc/apptainer/apptainer.conf"
echo "$prefix"
