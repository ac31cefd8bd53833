# Prometheus alert rules for gridmanager. List this file under rule_files in prometheus.yml.
# The alerts about sites are quiet for an owner who is drained there.
groups:
  - name: gridmanager
    rules:
      - alert: GridmanagerSiteDown
        expr: |
          sum without (owner, state) (
            gridmanager_resources{state="down"}
            unless gridmanager_resources == gridmanager_unused_resources
            unless ignoring (state) gridmanager_resource_drained == 1
          ) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.schedd }} is down. `gridmanager status` gives the cause."

      - alert: GridmanagerResourceDenied
        expr: |
          sum without (state) (
            gridmanager_resources{state="denied"} unless gridmanager_resources == gridmanager_unused_resources
          ) > 0
          unless gridmanager_resource_drained == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A credential of {{ $labels.owner }} is no good at {{ $labels.schedd }}. `gridmanager status` gives the cause."

      # A site that was never polled counts as stale. One with no submitted jobs needs no polls,
      # and one that is down has its own alert.
      - alert: GridmanagerPollsStale
        expr: |
          time() - (gridmanager_last_poll_timestamp_seconds or 0 * gridmanager_poll_interval_seconds)
            > 3 * gridmanager_poll_interval_seconds
          and sum without (owner, state, remote_status) (
            gridmanager_jobs{state=~"found|missing|unknown"}
            unless ignoring (state, remote_status) gridmanager_resource_drained == 1
          ) > 0
          unless sum without (owner, state) (gridmanager_resources{state="down"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.schedd }} has had no good poll for three intervals. Try `gridmanager poll`."

      - alert: GridmanagerJobsMissing
        expr: gridmanager_missing_jobs > 0 unless gridmanager_resource_drained == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.schedd }} has lost {{ $value }} of {{ $labels.owner }}'s jobs. See `gridmanager jobs --state missing`."

      - alert: GridmanagerSiteDegraded
        expr: |
          gridmanager_verdicts{verdict=~"failing|holding|stalled"} > 0
          unless ignoring (verdict) gridmanager_resource_drained == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.schedd }} is {{ $labels.verdict }} for {{ $labels.owner }}. Send it `gridmanager diagnose`."

      - alert: GridmanagerGroupDegraded
        expr: |
          gridmanager_degraded_groups > 0
          unless ignoring (verdict) gridmanager_verdicts{verdict=~"failing|holding|stalled"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} of {{ $labels.owner }}'s groups at {{ $labels.schedd }} don't run. See `gridmanager status`."

      - alert: GridmanagerBadJobs
        expr: |
          sum without (schedd, pool, verdict) (
            gridmanager_verdicts{verdict="bad_jobs"} unless ignoring (verdict) gridmanager_resource_drained == 1
          ) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The jobs of {{ $labels.owner }} go wrong at every site. See `gridmanager report --by owner`."

      # Tokens often live for an hour and are renewed well before their last quarter.
      - alert: GridmanagerCredentialExpiring
        expr: gridmanager_credential_expiry_timestamp_seconds - time() < 15 * 60 unless gridmanager_resource_drained == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "A credential of {{ $labels.owner }} for {{ $labels.schedd }} has under 15 minutes left. Renew it."

      - alert: GridmanagerLocalScheddDown
        expr: gridmanager_local_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The local schedd doesn't answer. Run `gridmanager check`."

      - alert: GridmanagerReloadFailed
        expr: gridmanager_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The new settings were refused and the old ones are in force. Run `gridmanager check --offline`."
