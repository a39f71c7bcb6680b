#!/bin/sh
# In place of HTCondor's condor_ssh_to_job_sshd_setup, which would run the client's -keygen-options on the bridge.
# It ignores its arguments, and keeps the session's files out of the sandbox.
set -e
PATH=/usr/bin:/bin
folder=$(mktemp -d @node@/hooks/"$(id -u)"/session.XXXXXXXX)
cd "$folder"
HOME=/ _CONDOR_SCRATCH_DIR=/ LD_PRELOAD=@getpwnam@ ssh-keygen -q -t ecdsa -N '' -C '' -f key
printf %s "$_CONDOR_SHELL" >shell
printf %s "$_CONDOR_SLOT_NAME" >slot
sed "s|@folder@|$folder|" @node@/sshd.conf >sshd_config

part() {
    echo "condor_ssh_to_job_sshd_setup $1 BEGIN"
    cat
    echo "condor_ssh_to_job_sshd_setup $1 END"
}
echo job | part "SSHD USER"
echo "$folder" | part "SSHD DIR"
part "PUBLIC SERVER KEY" <key.pub
part "AUTHORIZED CLIENT KEY" <key
echo "condor_ssh_to_job_sshd_setup SUCCESS"
