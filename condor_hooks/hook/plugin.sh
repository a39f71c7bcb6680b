#!/bin/sh
# A split slot's file transfer plugin for the site's STORAGE. The starter asks for -classad at every job's start.
if [ "$1" = -classad ]; then
    read -r schemes <@node@/schemes
    printf '%s\n' 'MultipleFileSupport = true' 'PluginType = "FileTransfer"' 'PluginVersion = "1"' \
        "SupportedMethods = \"$schemes\""
    exit 0
fi
exec @python@ -IS @node@/plugin.py @node@/hooks/"$(id -u)" @socket@ "$@"
