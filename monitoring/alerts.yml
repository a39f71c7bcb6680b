# Prometheus alert rules for condor-hooks. Name this file in rule_files, or copy it and change the thresholds.
# On the bridge, `condor-hooks status` gives the reason for each.
groups:
  - name: condor-hooks
    rules:
      - alert: CondorHooksMetricsMissing
        expr: >-
          max_over_time(condor_hooks_build_info[1d]) unless on (job, instance) condor_hooks_build_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has stopped sending the metrics of condor-hooks"

      - alert: CondorHooksMetricsStale
        expr: time() - condor_hooks_snapshot_timestamp_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The monitor on {{ $labels.instance }} has stopped: see CondorHooksMonitorLog"

      - alert: CondorHooksDaemonDown
        expr: condor_hooks_daemon_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }}: the bridge daemon is not running"

      - alert: CondorHooksStateUnwritable
        expr: condor_hooks_alarm{alarm="store"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }}: the bridge daemon cannot write in STATE_DIR"

      - alert: CondorHooksLinkDown
        expr: condor_hooks_link_failing == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }}: the link {{ $labels.link }} is down, or needs a login"

      - alert: CondorHooksBatchSystemSilent
        expr: condor_hooks_provisioner_age_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: the batch system has not answered for {{ $value | humanizeDuration }}"

      - alert: CondorHooksAllocationsFail
        expr: condor_hooks_alarm{alarm=~"allocations:.*"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: {{ $labels.alarm }} fail, or no job starts in them"

      - alert: CondorHooksSlotsClosed
        expr: condor_hooks_alarm{alarm=~"slots|link"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: no slot takes jobs"

      - alert: CondorHooksNodesUnused
        expr: condor_hooks_alarm{alarm="nodes"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: allocated nodes take no jobs"

      - alert: CondorHooksStartersDie
        expr: condor_hooks_alarm{alarm="starters"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: starters die again and again"

      - alert: CondorHooksReconfigurationRefused
        expr: condor_hooks_alarm{alarm="configuration"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: the last reconfiguration was refused"

      - alert: CondorHooksCredentialExpiring
        expr: condor_hooks_alarm{alarm=~"(certificate|token):.*"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: {{ $labels.alarm }} must be renewed"

      - alert: CondorHooksCredentialExpired
        expr: condor_hooks_alarm{alarm="expired"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }}: a certificate or a token has expired"

      - alert: CondorHooksLongWait
        expr: condor_hooks_alarm{alarm=~"wait:.*"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: allocations wait too long in the batch queue ({{ $labels.alarm }})"

      - alert: CondorHooksLowSlotUse
        expr: >-
          rate(condor_hooks_claimed_core_seconds_total[1h]) / avg_over_time(condor_hooks_allocated_cores[1h]) < 0.5
          and condor_hooks_allocated_cores > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: jobs claim only {{ $value | humanizePercentage }} of the allocated cores"

      - alert: CondorHooksLowCpuEfficiency
        expr: >-
          rate(condor_hooks_used_core_seconds_total[1h]) / rate(condor_hooks_claimed_core_seconds_total[1h]) < 0.5
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: jobs use only {{ $value | humanizePercentage }} of the cores that they claim"

      - alert: CondorHooksTransfersWait
        expr: condor_hooks_transfer_longest_wait_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: a transfer ({{ $labels.direction }}) has waited for {{ $value | humanizeDuration }}"

      - alert: CondorHooksTransfersFail
        expr: >-
          sum without (result) (increase(condor_hooks_transfers_ended_total{result="failed"}[1h]))
          / sum without (result) (increase(condor_hooks_transfers_ended_total[1h])) > 0.1
          and sum without (result) (increase(condor_hooks_transfers_ended_total{result="failed"}[1h])) >= 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: {{ $value | humanizePercentage }} of the transfers ({{ $labels.direction }}) fail"

      - alert: CondorHooksTunnelDown
        expr: condor_hooks_tunnel_nodes_up < ignoring (lane) group_left 0.9 * condor_hooks_served_nodes
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: the {{ $labels.lane }} tunnel is down for over a tenth of the nodes"

      - alert: CondorHooksServiceDown
        expr: condor_hooks_service_nodes_up < ignoring (service) group_left 0.5 * condor_hooks_served_nodes
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }}: {{ $labels.service }} is missing on most nodes"

      - alert: CondorHooksTunnelOverBudget
        expr: condor_hooks_alarm{alarm="tunnel_budget"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: a node's tunnels carry more than TUNNEL_BUDGET"

      - alert: CondorHooksReplicaOld
        expr: condor_hooks_replica_age_seconds > 6 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: the copy of {{ $labels.service }} is {{ $value | humanizeDuration }} old"

      - alert: CondorHooksBudgetNearlySpent
        expr: >-
          condor_hooks_budget_used_core_seconds / condor_hooks_budget_limit_core_seconds > 0.9
          or ignoring (unit) condor_hooks_budget_spent_seconds / condor_hooks_budget_amount_seconds > 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: {{ $value | humanizePercentage }} of the budget is spent"

      - alert: CondorHooksBudgetRunsOutEarly
        expr: >-
          (condor_hooks_budget_runs_out_timestamp_seconds < condor_hooks_budget_end_timestamp_seconds - 86400)
          - time() < 7 * 86400
          and ignoring (unit) condor_hooks_budget_left_seconds > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: at the present rate, the budget runs out within a week, and before its end"

      - alert: CondorHooksDiskNearlyFull
        expr: >-
          condor_hooks_disk_used_bytes / condor_hooks_disk_limit_bytes > 0.9
          or condor_hooks_disk_used_files / condor_hooks_disk_limit_files > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: {{ $value | humanizePercentage }} of the disk quota is used"
