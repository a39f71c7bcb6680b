#!/bin/sh
# SSH_TO_JOB_SSHD. A job's uid has no account, so HTCondor's library makes one up from these variables.
# Its shell is session.sh, and its home is not the sandbox, where the job could have put start-up files.
cd / && exec /usr/bin/env -i HOME=/ _CONDOR_SCRATCH_DIR=/ _CONDOR_SHELL=@node@/session.sh LD_PRELOAD=@getpwnam@ \
    @sshd@ -i -e -f "$1"
