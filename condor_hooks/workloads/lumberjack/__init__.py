"""The Lumberjack workload: an allocation runs a batch of exported jobs in a private pool."""
