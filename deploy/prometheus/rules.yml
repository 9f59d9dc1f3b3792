# alh is the only detector. These rules pass its findings on, and say when it cannot be relied on.
groups:
  - name: alh
    rules:
      # The look-back keeps an alert open while alh restarts. Where alh reaches Alertmanager itself, its own
      # alert says more, and this one stands in only if that stops working.
      - alert: AlhRegression
        expr: |
          max by (run, signal, prompt_type, source, evidence) (last_over_time(alh_finding[15m])) == 1
          unless on (run) increase(alh_deliveries_total{receiver=~"alertmanager-.*", result="delivered"}[20m]) > 0
        labels:
          severity: critical
          sender: prometheus
        annotations:
          summary: >-
            {{ $labels.run }}: regression in {{ $labels.signal }}
            {{- with $labels.prompt_type }} on {{ . }}{{ end }}{{ with $labels.source }} at {{ . }}{{ end }}
          runbook: >-
            alh's log has the finding in words, and the dashboard has its levels. If the cache is shown as damaged,
            reset the replica's prefix cache or restart it. For a stall, take a stack dump and restart. For
            availability, check that the replica is up, and the log or Prometheus that alh reads. Otherwise look at
            what was deployed last, and run `alh probe` on the replica.

      - alert: AlhAlertsUndelivered
        expr: |
          sum by (run, receiver) (increase(alh_deliveries_total{result="dropped"}[1h])) > 0
          or (
            sum by (run, receiver) (increase(alh_deliveries_total{result="failed"}[5m])) > 0
            unless sum by (run, receiver) (increase(alh_deliveries_total{result="delivered"}[5m])) > 0
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: alh cannot deliver to {{ $labels.receiver }}"
          runbook: >-
            Someone may not have been told of a finding: look at the dashboard. alh's log gives the reason.
            HTTP 401, 403 or 404 means that the URL or its token is no longer valid.

      - alert: AlhLagging
        expr: max by (run) (alh_event_loop_lag_seconds) > 5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: alh itself keeps pausing for over 5 s"
          runbook: >-
            Its readings are late, and the latencies that it measures are partly its own.
            Give it more CPU or a faster disk, or share the replicas among several watches.

  # A soak ends by design, and its exit code tells how. Leave this group out if you run no watch.
  - name: alh-watch
    rules:
      - alert: AlhDown
        expr: |
          (
            max by (run) (last_over_time(alh_run_info{command="watch"}[1d]))
            unless on (run) alh_run_info
          )
          or on () absent(alh_run_info{command="watch"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ with $labels.run }}{{ . }}: {{ end }}alh watch is down, or Prometheus cannot scrape it"
          runbook: >-
            Nothing is watching these servers. The last line of alh's log names the cause, such as a full disk.
            Start it with the same --out, and it keeps its baselines and open alerts.
            If you retired it on purpose, silence this for a day.

      - alert: AlhRestarting
        expr: |
          max by (run) (changes(alh_start_timestamp_seconds[1h])) > 3
          and on (run) last_over_time(alh_run_info{command="watch"}[1h])
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }}: alh watch keeps restarting"
          runbook: >-
            It may never be up for long enough to judge anything. Read the log of its previous container,
            and check whether it was killed for memory.

      # A watch that works tells an outage from an idle spell itself, and reports the first as `availability`.
      - alert: AlhBlind
        expr: |
          time() - max by (run) (alh_start_timestamp_seconds) > 15 * 60
          and on (run) alh_run_info{command="watch"}
          unless on (run) time() - alh_last_evidence_timestamp_seconds <= 15 * 60
          unless on (run) time() - alh_last_judged_timestamp_seconds <= 15 * 60
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }}: alh watch is up, but has judged nothing for over 15 minutes"
          runbook: >-
            It is stuck on a source or on its disk, or is still reading history, so it would not report an outage.
            Read its log, and restart it with the same --out. If --interval is this long, raise the limit in this rule.

      # This and the next stay quiet while alh has a finding of its own that says the same.
      - alert: AlhReplicaUnreadable
        expr: |
          max by (run, source) (alh_replica_up) == 0
          and on (run) alh_run_info{command="watch"}
          unless on (run, source) alh_finding{signal="availability"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: alh cannot read the metrics of {{ $labels.source }}"
          runbook: >-
            This replica is not being judged. /metrics can fail while inference works, and it is on the workers,
            not on the load balancer. If the replica is gone for good, take its --url away.

      - alert: AlhSentinelsFailing
        expr: |
          max by (run) (alh_sentinel_failing) == 1
          and on (run) alh_run_info{command="watch"}
          unless on (run) (alh_finding{signal="errors", evidence="sentinels"} or alh_finding{signal="availability"}) == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: a replica has answered alh's sentinels with errors for half an hour"
          runbook: >-
            Damage to its cache would go unseen, and would not be healed. alh's log has the error.
            The usual causes are a new API key and a new name for the model.

      # Hours in which nothing came at all are an idle spell, for up to a day.
      - alert: AlhCannotJudge
        expr: |
          max by (run) (alh_verdict{verdict="inconclusive"}) == 1
          and on (run) alh_run_info{command="watch"}
          unless on (run) time() - alh_last_evidence_timestamp_seconds >= 6 * 3600 < 24 * 3600
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: alh watch has left something unchecked for six hours"
          runbook: >-
            Its silence is not a pass. The dashboard's Gaps panel shows what is unchecked, and `alh analyze` on its
            folder says what to do. For idle servers, give it --workload, so that it sends sentinels.
