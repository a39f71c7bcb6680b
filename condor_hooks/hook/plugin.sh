#!/bin/sh
# A split slot's file transfer plugin for scp:// and sftp://. The starter asks for -classad at every job's start.
if [ "$1" = -classad ]; then
    printf '%s\n' 'MultipleFileSupport = true' 'PluginType = "FileTransfer"' 'PluginVersion = "1"' \
        'SupportedMethods = "scp,sftp"'
    exit 0
fi
exec @python@ -IS @node@/plugin.py @node@/hooks/"$(id -u)" @socket@ "$@"
