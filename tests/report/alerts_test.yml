rule_files: [../../config/alerts.yml]
evaluation_interval: 1m
tests:
  - name: an outage alerts once for a site, a blip not at all, and a bad credential separately
    interval: 1m
    input_series:
      - {series: 'gridmanager_resources{schedd="a",owner="ann",state="down"}', values: 1x20}
      - {series: 'gridmanager_resources{schedd="a",owner="bob",state="down"}', values: 1x20}
      - {series: 'gridmanager_resources{schedd="blip",owner="ann",state="down"}', values: 0x8 1 1 1 1 0x8}
      - {series: 'gridmanager_resources{schedd="b",owner="ann",state="denied"}', values: 1x20}
      - {series: 'gridmanager_resources{schedd="b",owner="bob",state="denied"}', values: 0x20}
    alert_rule_test:
      - eval_time: 11m
        alertname: GridmanagerSiteDown
        exp_alerts:
          - exp_labels: {schedd: a, severity: warning}
            exp_annotations: {summary: "a is down. `gridmanager status` gives the cause."}
      - eval_time: 11m
        alertname: GridmanagerResourceDenied
        exp_alerts:
          - exp_labels: {owner: ann, severity: warning}
            exp_annotations: {summary: "A credential of ann is no good at 1 of the sites. See `gridmanager status --trouble`."}

  - name: staleness follows each site's interval, and spares sites that are empty or down
    interval: 1m
    input_series:
      - {series: 'gridmanager_poll_interval_seconds{schedd="stale"}', values: 60x20}
      - {series: 'gridmanager_last_poll_timestamp_seconds{schedd="stale"}', values: 0x20}
      - {series: 'gridmanager_jobs{schedd="stale",owner="ann",state="found",remote_status="IDLE"}', values: 1x20}
      - {series: 'gridmanager_poll_interval_seconds{schedd="never"}', values: 60x20}
      - {series: 'gridmanager_jobs{schedd="never",owner="ann",state="unknown"}', values: 1x20}
      - {series: 'gridmanager_poll_interval_seconds{schedd="fresh"}', values: 60x20}
      - {series: 'gridmanager_last_poll_timestamp_seconds{schedd="fresh"}', values: 0+60x20}
      - {series: 'gridmanager_jobs{schedd="fresh",owner="ann",state="found"}', values: 1x20}
      - {series: 'gridmanager_poll_interval_seconds{schedd="slow"}', values: 600x20}
      - {series: 'gridmanager_last_poll_timestamp_seconds{schedd="slow"}', values: 0x20}
      - {series: 'gridmanager_jobs{schedd="slow",owner="ann",state="found"}', values: 1x20}
      - {series: 'gridmanager_poll_interval_seconds{schedd="empty"}', values: 60x20}
      - {series: 'gridmanager_last_poll_timestamp_seconds{schedd="empty"}', values: 0x20}
      - {series: 'gridmanager_poll_interval_seconds{schedd="down"}', values: 60x20}
      - {series: 'gridmanager_jobs{schedd="down",owner="ann",state="unknown"}', values: 1x20}
      - {series: 'gridmanager_resources{schedd="down",owner="ann",state="down"}', values: 1x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: GridmanagerPollsStale
        exp_alerts:
          - exp_labels: {schedd: stale, severity: warning}
            exp_annotations: {summary: "stale has had no good poll for three intervals. Try `gridmanager poll`."}
          - exp_labels: {schedd: never, severity: warning}
            exp_annotations: {summary: "never has had no good poll for three intervals. Try `gridmanager poll`."}

  - name: lost jobs, whoever's they are
    interval: 1m
    input_series:
      - {series: 'gridmanager_missing_jobs{schedd="a",owner="ann"}', values: 3x20}
      - {series: 'gridmanager_missing_jobs{schedd="a",owner="bob"}', values: 2x20}
      - {series: 'gridmanager_missing_jobs{schedd="b",owner="bob"}', values: 0x20}
    alert_rule_test:
      - eval_time: 3m
        alertname: GridmanagerJobsMissing
        exp_alerts:
          - exp_labels: {schedd: a, severity: warning}
            exp_annotations: {summary: "a has lost 5 of our jobs. See `gridmanager jobs --state missing`."}

  - name: the service's own trouble fires and clears
    interval: 1m
    input_series:
      - {series: gridmanager_local_up, values: 0x9 1x10}
      - {series: gridmanager_last_reload_successful, values: 0x9 1x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: GridmanagerLocalScheddDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The local schedd doesn't answer. Run `gridmanager check`."}
      - eval_time: 6m
        alertname: GridmanagerReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The new settings were refused and the old ones are in force. Run `gridmanager check --offline`."
      - {eval_time: 18m, alertname: GridmanagerLocalScheddDown}
      - {eval_time: 18m, alertname: GridmanagerReloadFailed}

  - name: a bad site, a bad group and bad jobs each alert once
    interval: 1m
    input_series:
      - {series: 'gridmanager_verdicts{schedd="hole",owner="ann",verdict="failing"}', values: 1x20}
      - {series: 'gridmanager_degraded_groups{schedd="hole",owner="ann"}', values: 1x20}
      - {series: 'gridmanager_verdicts{schedd="big",owner="ann",verdict="good"}', values: 1x20}
      - {series: 'gridmanager_degraded_groups{schedd="big",owner="ann"}', values: 2x20}
      - {series: 'gridmanager_verdicts{schedd="hole",owner="bob",verdict="bad_jobs"}', values: 1x20}
      - {series: 'gridmanager_verdicts{schedd="big",owner="bob",verdict="bad_jobs"}', values: 1x20}
    alert_rule_test:
      - eval_time: 6m
        alertname: GridmanagerSiteDegraded
        exp_alerts:
          - exp_labels: {schedd: hole, verdict: failing, severity: warning}
            exp_annotations: {summary: "hole is failing. Send it `gridmanager diagnose`."}
      - eval_time: 6m
        alertname: GridmanagerGroupDegraded
        exp_alerts:
          - exp_labels: {schedd: big, severity: warning}
            exp_annotations: {summary: "2 of the groups at big don't run. See `gridmanager status`."}
      - eval_time: 6m
        alertname: GridmanagerBadJobs
        exp_alerts:
          - exp_labels: {owner: bob, severity: warning}
            exp_annotations: {summary: "The jobs of bob go wrong at every site. See `gridmanager report --by owner`."}

  - name: a downtime is quiet until it ends, and so is a resource with no jobs left
    interval: 1m
    input_series:
      - {series: 'gridmanager_resource_drained{schedd="a",owner="ann"}', values: 1x15 0x10}
      - {series: 'gridmanager_resources{schedd="a",owner="ann",state="down"}', values: 1x25}
      - {series: 'gridmanager_resource_drained{schedd="b",owner="ann"}', values: 1x25}
      - {series: 'gridmanager_resources{schedd="b",owner="ann",state="denied"}', values: 1x25}
      - {series: 'gridmanager_verdicts{schedd="b",owner="ann",verdict="stalled"}', values: 1x25}
      - {series: 'gridmanager_missing_jobs{schedd="b",owner="ann"}', values: 1x25}
      - {series: 'gridmanager_credential_expiry_timestamp_seconds{schedd="b",owner="ann"}', values: 0x25}
      - {series: 'gridmanager_poll_interval_seconds{schedd="b"}', values: 60x25}
      - {series: 'gridmanager_jobs{schedd="b",owner="ann",state="unknown",remote_status="IDLE"}', values: 1x25}
      - {series: 'gridmanager_resources{schedd="c",owner="ann",state="down"}', values: 1x25}
      - {series: 'gridmanager_unused_resources{schedd="c",owner="ann",state="down"}', values: 1x25}
      - {series: 'gridmanager_resources{schedd="d",owner="ann",state="denied"}', values: 2x25}
      - {series: 'gridmanager_unused_resources{schedd="d",owner="ann",state="denied"}', values: 2x25}
    alert_rule_test:
      - {eval_time: 15m, alertname: GridmanagerSiteDown}
      - {eval_time: 15m, alertname: GridmanagerResourceDenied}
      - {eval_time: 15m, alertname: GridmanagerSiteDegraded}
      - {eval_time: 15m, alertname: GridmanagerJobsMissing}
      - {eval_time: 15m, alertname: GridmanagerCredentialExpiring}
      - {eval_time: 15m, alertname: GridmanagerPollsStale}
      - eval_time: 23m
        alertname: GridmanagerSiteDown
        exp_alerts:
          - exp_labels: {schedd: a, severity: warning}
            exp_annotations: {summary: "a is down. `gridmanager status` gives the cause."}

  - name: what the alerts about a credential, a site that refuses all, and a feed say
    interval: 1m
    input_series:
      - {series: 'gridmanager_credential_expiry_timestamp_seconds{schedd="a",owner="cy"}', values: 0x70}
      - {series: 'gridmanager_resources{schedd="a",owner="ann",state="denied"}', values: 1x70}
      - {series: 'gridmanager_resources{schedd="a",owner="bob",state="denied"}', values: 1x70}
      - {series: 'gridmanager_downtime_feed_up{source="/feed"}', values: 0x70}
    alert_rule_test:
      - eval_time: 65m
        alertname: GridmanagerCredentialExpiring
        exp_alerts:
          - exp_labels: {owner: cy, severity: warning}
            exp_annotations: {summary: "A credential of cy has expired, or is about to. Renew it in place."}
      - eval_time: 65m
        alertname: GridmanagerSiteDeniesAll
        exp_alerts:
          - exp_labels: {schedd: a, severity: warning}
            exp_annotations: {summary: "a refuses all of its 2 owners. Send it `gridmanager diagnose`."}
      - eval_time: 65m
        alertname: GridmanagerFeedFailing
        exp_alerts:
          - exp_labels: {source: /feed, severity: warning}
            exp_annotations: {summary: "The downtimes in /feed can't be read. `gridmanager downtimes` gives the cause."}
