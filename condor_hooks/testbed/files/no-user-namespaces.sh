#!/bin/sh
# Python on a node that allows no user namespaces. The limit is set in a namespace, so the machine's own stays.
exec unshare -U --map-current-user --keep-caps sh -ec 'echo 0 >/proc/sys/user/max_user_namespaces
    exec setpriv --inh-caps=-all --ambient-caps=-all python3 "$@"' - "$@"
