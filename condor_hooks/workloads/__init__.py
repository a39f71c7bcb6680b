"""What an allocation runs, as the bridge daemon sees it. The agent has the other half of each.

A workload implements `bridge.workload.Workload`, has its traits in `provision.records`, and is listed in `registry.py`.
"""
