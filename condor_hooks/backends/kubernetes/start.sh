#!/bin/sh
# A pod's command. It makes the allocation's folder from the Secret in which it lies, and becomes the agent.
#
# usage: start.sh RENDEZVOUS ALLOCATION PYTHON
set -eu
folder=$1/$2
mkdir -m 700 "$folder"
cp "${0%/*}"/* "$folder"
exec "$3" -I "$folder/agent.pyz" "$folder" "$(printf %.63s "${NODE_NAME%%.*}")"
