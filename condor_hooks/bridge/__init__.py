"""The split starter on the bridge host: the daemon, the slots and the starter hook."""
