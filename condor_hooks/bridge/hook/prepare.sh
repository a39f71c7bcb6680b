#!/bin/sh
# HOOK_PREPARE_JOB_BEFORE_TRANSFER. What this prints changes the starter's copy of the job ad.
own=@hooks@/$(id -u)
find "$own" -mindepth 1 ! -name bell -delete || exit 1

# START refuses jobs that have these. But the starter takes its ad from the shadow, not from the
# match, and with any of them it would run something of the job's on the bridge.
cat <<'ATTRIBUTES'
PreCmd = undefined
PostCmd = undefined
ToolDaemonCmd = undefined
TransferPlugins = undefined
WantDocker = false
DockerImage = undefined
ATTRIBUTES

