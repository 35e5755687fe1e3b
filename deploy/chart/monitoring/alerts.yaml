# A plain Prometheus rule file. The chart narrows each job=~".+" to one driver's sidecars.
# docs/operations.md has a section for each alert.
groups:
  - name: sutler
    rules:
      - alert: SutlerPolicyRejected
        expr: max by (namespace, job) (sutler_policy_rejected{job=~".+"}) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The policy of {{ $labels.job }} does not load.
          description: >-
            The last good policy stays in force only in memory, so a restart would now halt provisioning.
            `sutler status` gives the cause. Fix or revert the ConfigMap.

      - alert: SutlerJournalEntryUnsettled
        expr: max by (namespace, job) (sutler_journal_oldest_unsettled_seconds{job=~".+"}) > 900
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A CreateVolume call of {{ $labels.job }} has had no definite outcome for {{ $value | humanizeDuration }}.
          description: >-
            The backend may hold a volume that no PV names. `sutler status` lists the entry.
            Mend what keeps the driver from answering, or use `sutler dismiss` and check the backend.

      - alert: SutlerDetachHeld
        expr: max by (namespace, job) (sutler_detach_held{job=~".+"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} holds back {{ $value }} detaches of volumes that a Ready node still uses."
          description: >-
            A VolumeAttachment was deleted under a running pod, and new pods that want the volume wait.
            Delete the pod, or annotate the attachment with sutler.io/release=true to detach at once.

      - alert: SutlerBacklogOld
        expr: max by (namespace, job, operation) (sutler_queue_oldest_seconds{job=~".+"}) > 600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The oldest {{ $labels.operation }} of {{ $labels.job }} has waited {{ $value | humanizeDuration }}.
          description: >-
            The driver is slow or failing, or the workers or --kube-api-qps are too few for the load.
            Look at the driver's latency and status codes, and at the warning events.

      # The look back keeps the alert alive when the pods are gone and report nothing at all.
      - alert: SutlerNoLeader
        expr: >-
          group by (namespace, job, role) (max_over_time(sutler_leader{job=~".+"}[6h]))
          unless on (namespace, job, role) sutler_leader{job=~".+"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica of {{ $labels.job }} leads the {{ $labels.role }} role.
          description: >-
            The role's work has stopped. Check that the pods run, that they reach the API server and the driver,
            and who holds the Lease.

      - alert: SutlerDriverUnreachable
        expr: min by (namespace, job, instance) (sutler_driver_connected{job=~".+"}) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The sidecar at {{ $labels.instance }} cannot reach its driver.
          description: >-
            The sidecar waits instead of exiting, so no restart count shows this.
            Look at the driver's container in the same pod, and at the socket's owner and mode in the sidecar's log.
