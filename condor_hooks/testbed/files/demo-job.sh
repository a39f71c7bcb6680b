#!/bin/bash
echo "Hello from $(hostname -s), as $(id -un), in $PWD"
echo "HTCondor on this node: $(command -v condor_version || echo none)"
for host in ap bridge; do
    if error=$( (exec 3<>"/dev/tcp/$host/9618") 2>&1); then
        echo "Connecting to $host: it answers"
    else
        echo "Connecting to $host: ${error##*: }"
    fi
done
