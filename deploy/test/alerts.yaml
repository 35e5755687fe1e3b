# Unit tests for `promtool test rules`: each alert fires when it should, and not on its harmless look-alike.
rule_files: [../chart/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a rejected policy alerts once for all replicas, and says what a restart would do
    interval: 1m
    input_series:
      - {series: 'sutler_policy_rejected{namespace="csi", job="ebs", instance="a"}', values: 0 1x9 0x5}
      - {series: 'sutler_policy_rejected{namespace="csi", job="ebs", instance="b"}', values: 0 1x9 0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: SutlerPolicyRejected}
      - eval_time: 7m
        alertname: SutlerPolicyRejected
        exp_alerts:
          - exp_labels: {namespace: csi, job: ebs, severity: critical}
            exp_annotations:
              summary: The policy of ebs does not load.
              description: >-
                The last good policy stays in force only in memory, so a restart would now halt provisioning.
                `sutler status` gives the cause. Fix or revert the ConfigMap.
      - {eval_time: 12m, alertname: SutlerPolicyRejected}

  - name: an entry that stays unsettled alerts, and a run of short-lived ones does not
    interval: 1m
    input_series:
      - {series: 'sutler_journal_oldest_unsettled_seconds{namespace="csi", job="stuck"}', values: 0+60x30}
      - {series: 'sutler_journal_oldest_unsettled_seconds{namespace="csi", job="slow"}', values: 120x30}
    promql_expr_test:
      - {eval_time: 20m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 22m
        expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="SutlerJournalEntryUnsettled", job="stuck"}', value: 1}]

  - name: a lasting hold alerts, and one that ends at the two-minute limit does not
    interval: 1m
    input_series:
      - {series: 'sutler_detach_held{namespace="csi", job="lasting"}', values: 1x10}
      - {series: 'sutler_detach_held{namespace="csi", job="bounded"}', values: 0x3 1x2 0x4}
    promql_expr_test:
      - eval_time: 6m
        expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="SutlerDetachHeld", job="lasting"}', value: 1}]

  - name: an old backlog names its operation
    interval: 1m
    input_series:
      - {series: 'sutler_queue_oldest_seconds{namespace="csi", job="ebs", operation="detach"}', values: 0+60x20}
      - {series: 'sutler_queue_oldest_seconds{namespace="csi", job="ebs", operation="attach"}', values: 30x20}
    promql_expr_test:
      - eval_time: 17m
        expr: count by (alertname, operation) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="SutlerBacklogOld", operation="detach"}', value: 1}]

  - name: no leader alerts for each role, also when the pods have vanished, but not for a standby or a handover
    interval: 1m
    input_series:
      - {series: 'sutler_leader{namespace="csi", job="handover", role="provisioner", instance="a"}', values: 1x4 stale}
      - {series: 'sutler_leader{namespace="csi", job="handover", role="provisioner", instance="b"}', values: 0x5 1x30}
      - {series: 'sutler_leader{namespace="csi", job="half", role="provisioner", instance="a"}', values: 1x30}
      - {series: 'sutler_leader{namespace="csi", job="half", role="provisioner", instance="b"}', values: 0x30}
      - {series: 'sutler_leader{namespace="csi", job="half", role="attacher", instance="a"}', values: 1x4 0x25}
      - {series: 'sutler_leader{namespace="csi", job="gone", role="attacher", instance="a"}', values: 1x4 stale}
    promql_expr_test:
      - {eval_time: 6m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 25m
        expr: count by (alertname, job, role) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="SutlerNoLeader", job="half", role="attacher"}', value: 1}
          - {labels: '{alertname="SutlerNoLeader", job="gone", role="attacher"}', value: 1}

  - name: a driver that stays away alerts, and one that restarts does not
    interval: 1m
    input_series:
      - {series: 'sutler_driver_connected{namespace="csi", job="ebs", instance="away"}', values: 1 0x9}
      - {series: 'sutler_driver_connected{namespace="csi", job="ebs", instance="restarted"}', values: 1x5 0 0 1x3}
    promql_expr_test:
      - eval_time: 7m
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="SutlerDriverUnreachable", instance="away"}', value: 1}]
