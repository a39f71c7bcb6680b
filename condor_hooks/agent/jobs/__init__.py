"""The split workload, in which the agent itself runs the jobs that the bridge sends."""
