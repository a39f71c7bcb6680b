# For `promtool test rules`. In each case the site BAD has the problem, and GOOD comes close to it.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: MetricsMissing
    input_series:
      - {series: 'condor_hooks_build_info{instance="gone",version="1"}', values: 1x5}
      - {series: 'condor_hooks_build_info{instance="upgraded",version="1"}', values: 1x5}
      - {series: 'condor_hooks_build_info{instance="upgraded",version="2"}', values: _x5 1x30}
    alert_rule_test:
      - {alertname: CondorHooksMetricsMissing, eval_time: 15m}
      - alertname: CondorHooksMetricsMissing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: gone, version: '1', severity: warning}
            exp_annotations: {summary: "gone has stopped sending the metrics of condor-hooks"}

  - name: MetricsStale
    input_series:
      - {series: 'condor_hooks_snapshot_timestamp_seconds{instance="stuck"}', values: 0x20}
      - {series: 'condor_hooks_snapshot_timestamp_seconds{instance="good"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: CondorHooksMetricsStale, eval_time: 10m}
      - alertname: CondorHooksMetricsStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: stuck, severity: warning}
            exp_annotations: {summary: "The monitor on stuck has stopped: see CondorHooksMonitorLog"}

  - name: DaemonDown
    input_series:
      - {series: 'condor_hooks_daemon_up{site="BAD"}', values: 0x6}
      - {series: 'condor_hooks_daemon_up{site="GOOD"}', values: 0 0 1 0 0 0 0}
    alert_rule_test:
      - {alertname: CondorHooksDaemonDown, eval_time: 4m}
      - alertname: CondorHooksDaemonDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {site: BAD, severity: critical}
            exp_annotations: {summary: "BAD: the bridge daemon is not running"}

  - name: LinkDown
    input_series:
      - {series: 'condor_hooks_link_failing{site="BAD",link="control"}', values: 1x6}
      - {series: 'condor_hooks_link_failing{site="GOOD",link="control"}', values: 0x6}
    alert_rule_test:
      - {alertname: CondorHooksLinkDown, eval_time: 4m}
      - alertname: CondorHooksLinkDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {site: BAD, severity: critical, link: control}
            exp_annotations: {summary: "BAD: the link control is down, or needs a login"}

  - name: BatchSystemSilent
    input_series:
      - {series: 'condor_hooks_provisioner_age_seconds{site="BAD"}', values: 0+60x30}
      - {series: 'condor_hooks_provisioner_age_seconds{site="GOOD"}', values: 800x30}
    alert_rule_test:
      - {alertname: CondorHooksBatchSystemSilent, eval_time: 15m}
      - alertname: CondorHooksBatchSystemSilent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning}
            exp_annotations: {summary: "BAD: the batch system has not answered for 30m 0s"}

  - name: AllocationsFail
    input_series:
      - {series: 'condor_hooks_alarm{site="BAD",alarm="allocations:CPU"}', values: 1x20}
      - {series: 'condor_hooks_alarm{site="GOOD",alarm="allocations:CPU"}', values: 1x5}
    alert_rule_test:
      - {alertname: CondorHooksAllocationsFail, eval_time: 10m}
      - alertname: CondorHooksAllocationsFail
        eval_time: 20m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, alarm: 'allocations:CPU'}
            exp_annotations: {summary: "BAD: allocations:CPU fail, or no job starts in them"}

  - name: StateUnwritable
    input_series:
      - {series: 'condor_hooks_alarm{site="BAD",alarm="store"}', values: 1x10}
      - {series: 'condor_hooks_alarm{site="GOOD",alarm="store"}', values: 1x2}
    alert_rule_test:
      - {alertname: CondorHooksStateUnwritable, eval_time: 4m}
      - alertname: CondorHooksStateUnwritable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {site: BAD, severity: critical, alarm: store}
            exp_annotations: {summary: "BAD: the bridge daemon cannot write in STATE_DIR"}

  - name: SlotsClosed
    input_series:
      - {series: 'condor_hooks_alarm{site="BAD",alarm="slots"}', values: 1x20}
      - {series: 'condor_hooks_alarm{site="GOOD",alarm="slots"}', values: 1x5}
    alert_rule_test:
      - {alertname: CondorHooksSlotsClosed, eval_time: 10m}
      - alertname: CondorHooksSlotsClosed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, alarm: slots}
            exp_annotations: {summary: "BAD: no slot takes jobs"}

  - name: NodesUnused
    input_series:
      - {series: 'condor_hooks_alarm{site="BAD",alarm="nodes"}', values: 1x16}
      - {series: 'condor_hooks_alarm{site="GOOD",alarm="tunnel_budget"}', values: 1x16}
    alert_rule_test:
      - {alertname: CondorHooksNodesUnused, eval_time: 14m}
      - alertname: CondorHooksNodesUnused
        eval_time: 16m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, alarm: "nodes"}
            exp_annotations: {summary: "BAD: allocated nodes take no jobs"}

  - name: StartersDie
    input_series:
      - {series: 'condor_hooks_alarm{site="BAD",alarm="starters"}', values: 1x6}
      - {series: 'condor_hooks_alarm{site="GOOD",alarm="tunnel_budget"}', values: 1x6}
    alert_rule_test:
      - {alertname: CondorHooksStartersDie, eval_time: 4m}
      - alertname: CondorHooksStartersDie
        eval_time: 6m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, alarm: "starters"}
            exp_annotations: {summary: "BAD: starters die again and again"}

  - name: ReconfigurationRefused
    input_series:
      - {series: 'condor_hooks_alarm{site="BAD",alarm="configuration"}', values: 1x6}
      - {series: 'condor_hooks_alarm{site="GOOD",alarm="tunnel_budget"}', values: 1x6}
    alert_rule_test:
      - {alertname: CondorHooksReconfigurationRefused, eval_time: 4m}
      - alertname: CondorHooksReconfigurationRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, alarm: "configuration"}
            exp_annotations: {summary: "BAD: the last reconfiguration was refused"}

  - name: CredentialExpiring
    input_series:
      - {series: 'condor_hooks_alarm{site="BAD",alarm="token:pool"}', values: 1x6}
      - {series: 'condor_hooks_alarm{site="GOOD",alarm="tunnel_budget"}', values: 1x6}
    alert_rule_test:
      - {alertname: CondorHooksCredentialExpiring, eval_time: 4m}
      - alertname: CondorHooksCredentialExpiring
        eval_time: 6m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, alarm: "token:pool"}
            exp_annotations: {summary: "BAD: token:pool must be renewed"}

  - name: CredentialExpired
    input_series:
      - {series: 'condor_hooks_alarm{site="BAD",alarm="expired"}', values: 1x6}
      - {series: 'condor_hooks_alarm{site="GOOD",alarm="tunnel_budget"}', values: 1x6}
    alert_rule_test:
      - {alertname: CondorHooksCredentialExpired, eval_time: 4m}
      - alertname: CondorHooksCredentialExpired
        eval_time: 6m
        exp_alerts:
          - exp_labels: {site: BAD, severity: critical, alarm: "expired"}
            exp_annotations: {summary: "BAD: a certificate or a token has expired"}

  - name: LongWait
    input_series:
      - {series: 'condor_hooks_alarm{site="BAD",alarm="wait:CPU"}', values: 1x6}
      - {series: 'condor_hooks_alarm{site="GOOD",alarm="tunnel_budget"}', values: 1x6}
    alert_rule_test:
      - {alertname: CondorHooksLongWait, eval_time: 4m}
      - alertname: CondorHooksLongWait
        eval_time: 6m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, alarm: "wait:CPU"}
            exp_annotations: {summary: "BAD: allocations wait too long in the batch queue (wait:CPU)"}

  - name: LowSlotUse
    input_series:
      - {series: 'condor_hooks_allocated_cores{site="BAD"}', values: 100x180}
      - {series: 'condor_hooks_allocated_cores{site="GOOD"}', values: 100x180}
      - {series: 'condor_hooks_claimed_core_seconds_total{site="BAD"}', values: 0+1500x180}
      - {series: 'condor_hooks_claimed_core_seconds_total{site="GOOD"}', values: 0+3300x180}
      - {series: 'condor_hooks_allocated_cores{site="EMPTY"}', values: 0x180}
      - {series: 'condor_hooks_claimed_core_seconds_total{site="EMPTY"}', values: 7x180}
    alert_rule_test:
      - {alertname: CondorHooksLowSlotUse, eval_time: 1h}
      - alertname: CondorHooksLowSlotUse
        eval_time: 3h
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning}
            exp_annotations: {summary: "BAD: jobs claim only 25% of the allocated cores"}

  - name: LowCpuEfficiency
    input_series:
      - {series: 'condor_hooks_claimed_core_seconds_total{site="BAD"}', values: 0+6000x180}
      - {series: 'condor_hooks_claimed_core_seconds_total{site="GOOD"}', values: 0+6000x180}
      - {series: 'condor_hooks_used_core_seconds_total{site="BAD"}', values: 0+1500x180}
      - {series: 'condor_hooks_used_core_seconds_total{site="GOOD"}', values: 0+3300x180}
      - {series: 'condor_hooks_used_core_seconds_total{site="EMPTY"}', values: 1x180}
      - {series: 'condor_hooks_claimed_core_seconds_total{site="EMPTY"}', values: 7x180}
    alert_rule_test:
      - {alertname: CondorHooksLowCpuEfficiency, eval_time: 1h}
      - alertname: CondorHooksLowCpuEfficiency
        eval_time: 3h
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning}
            exp_annotations: {summary: "BAD: jobs use only 25% of the cores that they claim"}

  - name: TransfersWait
    input_series:
      - {series: 'condor_hooks_transfer_longest_wait_seconds{site="BAD",direction="out"}', values: 0+60x120}
      - {series: 'condor_hooks_transfer_longest_wait_seconds{site="GOOD",direction="out"}', values: 3000x120}
    alert_rule_test:
      - {alertname: CondorHooksTransfersWait, eval_time: 1h}
      - alertname: CondorHooksTransfersWait
        eval_time: 2h
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, direction: out}
            exp_annotations: {summary: "BAD: a transfer (out) has waited for 2h 0m 0s"}

  - name: TransfersFail
    input_series:
      - {series: 'condor_hooks_transfers_ended_total{site="BAD",direction="out",result="done"}', values: 0+3x60}
      - {series: 'condor_hooks_transfers_ended_total{site="GOOD",direction="out",result="done"}', values: 0+30x60}
      - {series: 'condor_hooks_transfers_ended_total{site="BAD",direction="out",result="failed"}', values: 0+1x60}
      - {series: 'condor_hooks_transfers_ended_total{site="GOOD",direction="out",result="failed"}', values: 0+1x60}
      - {series: 'condor_hooks_transfers_ended_total{site="QUIET",direction="out",result="failed"}', values: 0x10 1x50}
    alert_rule_test:
      - {alertname: CondorHooksTransfersFail, eval_time: 10m}
      - alertname: CondorHooksTransfersFail
        eval_time: 1h
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, direction: out}
            exp_annotations: {summary: "BAD: 25% of the transfers (out) fail"}

  - name: TunnelDown
    input_series:
      - {series: 'condor_hooks_served_nodes{site="BAD"}', values: 100x15}
      - {series: 'condor_hooks_served_nodes{site="GOOD"}', values: 100x15}
      - {series: 'condor_hooks_tunnel_nodes_up{site="BAD",lane="backup"}', values: 80x15}
      - {series: 'condor_hooks_tunnel_nodes_up{site="GOOD",lane="backup"}', values: 95x15}
    alert_rule_test:
      - {alertname: CondorHooksTunnelDown, eval_time: 5m}
      - alertname: CondorHooksTunnelDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, lane: backup}
            exp_annotations: {summary: "BAD: the backup tunnel is down for over a tenth of the nodes"}

  - name: ServiceDown
    input_series:
      - {series: 'condor_hooks_served_nodes{site="BAD"}', values: 10x15}
      - {series: 'condor_hooks_served_nodes{site="GOOD"}', values: 0x15}
      - {series: 'condor_hooks_service_nodes_up{site="BAD",service="frontier"}', values: 4x15}
      - {series: 'condor_hooks_service_nodes_up{site="GOOD",service="frontier"}', values: 0x15}
    alert_rule_test:
      - {alertname: CondorHooksServiceDown, eval_time: 5m}
      - alertname: CondorHooksServiceDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {site: BAD, severity: critical, service: frontier}
            exp_annotations: {summary: "BAD: frontier is missing on most nodes"}

  - name: TunnelOverBudget
    input_series:
      - {series: 'condor_hooks_alarm{site="BAD",alarm="tunnel_budget"}', values: 1x1}
      - {series: 'condor_hooks_alarm{site="GOOD",alarm="budget"}', values: 1x1}
    alert_rule_test:
      - alertname: CondorHooksTunnelOverBudget
        eval_time: 1m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, alarm: tunnel_budget}
            exp_annotations: {summary: "BAD: a node's tunnels carry more than TUNNEL_BUDGET"}

  - name: ReplicaOld
    input_series:
      - {series: 'condor_hooks_replica_age_seconds{site="BAD",service="cms.cern.ch"}', values: 25200x6}
      - {series: 'condor_hooks_replica_age_seconds{site="GOOD",service="cms.cern.ch"}', values: 18000x6}
    alert_rule_test:
      - {alertname: CondorHooksReplicaOld, eval_time: 4m}
      - alertname: CondorHooksReplicaOld
        eval_time: 6m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, service: cms.cern.ch}
            exp_annotations: {summary: "BAD: the copy of cms.cern.ch is 7h 0m 0s old"}

  - name: BudgetNearlySpent
    input_series:
      - {series: 'condor_hooks_budget_used_core_seconds{site="BAD"}', values: 95x1}
      - {series: 'condor_hooks_budget_used_core_seconds{site="GOOD"}', values: 85x1}
      - {series: 'condor_hooks_budget_limit_core_seconds{site="BAD"}', values: 100x1}
      - {series: 'condor_hooks_budget_limit_core_seconds{site="GOOD"}', values: 100x1}
    alert_rule_test:
      - alertname: CondorHooksBudgetNearlySpent
        eval_time: 1m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning}
            exp_annotations: {summary: "BAD: 95% of the budget is spent"}

  - name: BudgetNearlySpent, in node-hours
    input_series:
      - {series: 'condor_hooks_budget_spent_seconds{site="BAD",unit="node"}', values: 95x1}
      - {series: 'condor_hooks_budget_spent_seconds{site="GOOD",unit="node"}', values: 85x1}
      - {series: 'condor_hooks_budget_amount_seconds{site="BAD",unit="node"}', values: 100x1}
      - {series: 'condor_hooks_budget_amount_seconds{site="GOOD",unit="node"}', values: 100x1}
    alert_rule_test:
      - alertname: CondorHooksBudgetNearlySpent
        eval_time: 1m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning, unit: node}
            exp_annotations: {summary: "BAD: 95% of the budget is spent"}

  - name: BudgetRunsOutEarly
    input_series:
      - {series: 'condor_hooks_budget_runs_out_timestamp_seconds{site="BAD"}', values: 300000x70}
      - {series: 'condor_hooks_budget_runs_out_timestamp_seconds{site="GOOD"}', values: 300000x70}
      - {series: 'condor_hooks_budget_runs_out_timestamp_seconds{site="LATER"}', values: 900000x70}
      - {series: 'condor_hooks_budget_end_timestamp_seconds{site="BAD"}', values: 2000000x70}
      - {series: 'condor_hooks_budget_end_timestamp_seconds{site="GOOD"}', values: 300000x70}
      - {series: 'condor_hooks_budget_end_timestamp_seconds{site="LATER"}', values: 2000000x70}
      - {series: 'condor_hooks_budget_left_seconds{site="BAD",unit="core"}', values: 5x70}
      - {series: 'condor_hooks_budget_left_seconds{site="GOOD",unit="core"}', values: 5x70}
      - {series: 'condor_hooks_budget_left_seconds{site="LATER",unit="core"}', values: 5x70}
    alert_rule_test:
      - {alertname: CondorHooksBudgetRunsOutEarly, eval_time: 30m}
      - alertname: CondorHooksBudgetRunsOutEarly
        eval_time: 65m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning}
            exp_annotations: {summary: "BAD: at the present rate, the budget runs out within a week, and before its end"}

  - name: DiskNearlyFull
    input_series:
      - {series: 'condor_hooks_disk_used_bytes{site="BAD"}', values: 95x20}
      - {series: 'condor_hooks_disk_used_bytes{site="GOOD"}', values: 85x20}
      - {series: 'condor_hooks_disk_limit_bytes{site="BAD"}', values: 100x20}
      - {series: 'condor_hooks_disk_limit_bytes{site="GOOD"}', values: 100x20}
    alert_rule_test:
      - {alertname: CondorHooksDiskNearlyFull, eval_time: 10m}
      - alertname: CondorHooksDiskNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning}
            exp_annotations: {summary: "BAD: 95% of the disk quota is used"}

  - name: DiskNearlyFull, by files
    input_series:
      - {series: 'condor_hooks_disk_used_files{site="BAD"}', values: 99x20}
      - {series: 'condor_hooks_disk_used_files{site="GOOD"}', values: 85x20}
      - {series: 'condor_hooks_disk_limit_files{site="BAD"}', values: 100x20}
      - {series: 'condor_hooks_disk_limit_files{site="GOOD"}', values: 100x20}
    alert_rule_test:
      - alertname: CondorHooksDiskNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {site: BAD, severity: warning}
            exp_annotations: {summary: "BAD: 99% of the disk quota is used"}
