#!/bin/sh
# HOOK_JOB_EXIT. Keeps .job.ad.out out of the user's folder. The starter writes our input only
# after it has read that file for the last time that matters, and transfers output once we end.
cat >/dev/null
rm -f @hooks@/"$(id -u)"/sandbox/.job.ad.out
