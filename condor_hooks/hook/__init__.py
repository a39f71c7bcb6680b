"""The starter hook. It runs once for each job, as that job's uid, and imports only what that needs."""

STAND_IN = ".condor_hooks"  # This folder stands for the outputs that the starter cannot be given by name.
