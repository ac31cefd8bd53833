# Prometheus alert rules for gridmanager. List this file under rule_files in prometheus.yml.
# One trouble is one alert, however many owners, sites or instances it touches. A drain keeps its site's alerts quiet.
groups:
  - name: gridmanager
    rules:
      - alert: GridmanagerSiteDown
        expr: |
          sum without (instance, owner, state) (
            gridmanager_resources{state="down"}
            unless gridmanager_resources == gridmanager_unused_resources
            unless ignoring (state) gridmanager_resource_drained == 1
          ) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.schedd }} is down. `gridmanager status` gives the cause."

      # This and the next leave out a credential that has expired, which has an alert of its own.
      - alert: GridmanagerSiteDeniesAll
        expr: |
          count without (owner) (sum without (instance, state) (
            gridmanager_resources{state="denied"} > 0
            unless gridmanager_resources == gridmanager_unused_resources
            unless ignoring (state) gridmanager_resource_drained == 1
            unless ignoring (state) gridmanager_credential_expiry_timestamp_seconds <= time()
          )) > 1
          unless sum without (instance, owner, state) (gridmanager_resources{state="up"}) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.schedd }} refuses all of its {{ $value }} owners. Send it `gridmanager diagnose`."

      - alert: GridmanagerResourceDenied
        expr: |
          count without (schedd, pool) (
            sum without (instance, state) (
              gridmanager_resources{state="denied"} > 0
              unless gridmanager_resources == gridmanager_unused_resources
              unless ignoring (state) gridmanager_resource_drained == 1
              unless ignoring (state) gridmanager_credential_expiry_timestamp_seconds <= time()
            )
            unless ignoring (owner) sum without (alertname, alertstate, severity) (
              ALERTS{alertname="GridmanagerSiteDeniesAll"}
            )
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A credential of {{ $labels.owner }} is no good at {{ $value }} of the sites. See `gridmanager status --trouble`."

      # A site that was never polled counts as stale. One with no submitted jobs needs no polls,
      # and an outage or a bad credential has its own alert.
      - alert: GridmanagerPollsStale
        expr: |
          max without (instance) (
            time() - (gridmanager_last_poll_timestamp_seconds or 0 * gridmanager_poll_interval_seconds)
              > 3 * gridmanager_poll_interval_seconds
            and sum without (owner, state, remote_status) (
              gridmanager_jobs{state=~"found|missing|unknown"}
              unless ignoring (state, remote_status) gridmanager_resource_drained == 1
              unless ignoring (state, remote_status) gridmanager_resources{state=~"down|denied"} > 0
            ) > 0
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.schedd }} has had no good poll for three intervals. Try `gridmanager poll`."

      - alert: GridmanagerJobsMissing
        expr: sum without (instance, owner) (gridmanager_missing_jobs unless gridmanager_resource_drained == 1) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.schedd }} has lost {{ $value }} of our jobs. See `gridmanager jobs --state missing`."

      # The verdict on the whole site, or if that isn't bad, the commonest bad one on its resources.
      - alert: GridmanagerSiteDegraded
        expr: |
          topk without (verdict) (1,
            sum without (instance) (
              gridmanager_site_verdict{verdict!="good"}
              unless ignoring (verdict) min without (owner) (gridmanager_resource_drained) == 1
            )
            or ignoring (verdict) sum without (instance, owner) (
              gridmanager_verdicts{verdict!~"good|bad_jobs"} > 0
              unless ignoring (verdict) gridmanager_resource_drained == 1
            )
          )
          unless ignoring (verdict) sum without (instance, owner, state) (gridmanager_resources{state="down"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.schedd }} is {{ $labels.verdict }}. Send it `gridmanager diagnose`."

      - alert: GridmanagerGroupDegraded
        expr: |
          sum without (instance, owner) (gridmanager_degraded_groups) > 0
          unless sum without (instance, verdict) (gridmanager_site_verdict{verdict!="good"})
          unless sum without (instance, owner, verdict) (gridmanager_verdicts{verdict!~"good|bad_jobs"}) > 0
          unless sum without (instance, owner, state) (gridmanager_resources{state="down"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} of the groups at {{ $labels.schedd }} don't run. See `gridmanager status`."

      - alert: GridmanagerBadJobs
        expr: |
          sum without (instance, schedd, pool, verdict) (
            gridmanager_verdicts{verdict="bad_jobs"} unless ignoring (verdict) gridmanager_resource_drained == 1
          ) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The jobs of {{ $labels.owner }} go wrong at every site. See `gridmanager report --by owner`."

      # In its last 15 minutes, or the last sixth of a shorter life. So tokens that are renewed in time are quiet.
      - alert: GridmanagerCredentialExpiring
        expr: |
          count without (instance, schedd, pool) (
            gridmanager_credential_expiry_timestamp_seconds - time()
              <= clamp_max(max_over_time((gridmanager_credential_expiry_timestamp_seconds - time())[75m:1m]) / 6, 15 * 60)
            unless gridmanager_resource_drained == 1
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "A credential of {{ $labels.owner }} has expired, or is about to. Renew it in place."

      - alert: GridmanagerFeedFailing
        expr: min without (instance) (gridmanager_downtime_feed_up) == 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The downtimes in {{ $labels.source }} can't be read. `gridmanager downtimes` gives the cause."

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
