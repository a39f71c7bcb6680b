"""The workloads that the bridge daemon is started with."""

from condor_hooks.bridge.workload import Workloads
from condor_hooks.provision.records import CONNECTED, LUMBERJACK, SPLIT
from condor_hooks.workloads.connected.workload import ConnectedWorkload
from condor_hooks.workloads.lumberjack.workload import LumberjackWorkload
from condor_hooks.workloads.split import SplitWorkload

WORKLOADS: Workloads = {SPLIT: SplitWorkload, CONNECTED: ConnectedWorkload, LUMBERJACK: LumberjackWorkload}
