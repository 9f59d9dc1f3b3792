# promtool test rules deploy/prometheus/rules.test.yml
rule_files: [rules.yml]

tests:
  - name: a healthy watch, and a soak that passes and ends, page no one
    interval: 1m
    input_series:
      - { series: 'alh_run_info{run="prod", command="watch"}', values: 1x60 }
      - { series: 'alh_start_timestamp_seconds{run="prod"}', values: 0x60 }
      - { series: 'alh_last_evidence_timestamp_seconds{run="prod"}', values: 0+60x60 }
      - { series: 'alh_replica_up{run="prod", source="a"}', values: 1x20 0x5 1x35 }
      - { series: 'alh_event_loop_lag_seconds{run="prod"}', values: 0.01x20 9 0.01x38 }
      - { series: 'alh_deliveries_total{run="prod", receiver="slack", result="failed"}', values: 0x20 3x40 }
      - { series: 'alh_deliveries_total{run="prod", receiver="slack", result="delivered"}', values: 0x21 1x39 }
      - { series: 'alh_run_info{run="nightly", command="soak"}', values: 1x30 stale }
      - { series: 'alh_start_timestamp_seconds{run="nightly"}', values: 0 60 120 180 240x26 stale }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: [] }

  - name: a finding fires at once, stays open while alh restarts, and resolves with it
    interval: 1m
    input_series:
      - series: 'alh_finding{run="prod", signal="acceptance_length", prompt_type="chat", source="a", evidence="sentinels"}'
        values: _ 1x4 stale _x5 1x4 0x10
    alert_rule_test:
      - alertname: AlhRegression
        eval_time: 1m
        exp_alerts: &regression
          - exp_labels:
              { severity: critical, sender: prometheus, run: prod, signal: acceptance_length, prompt_type: chat, source: a, evidence: sentinels }
            exp_annotations:
              summary: "prod: regression in acceptance_length on chat at a"
              runbook: >-
                alh's log has the finding in words, and the dashboard has its levels. If the cache is shown as damaged,
                reset the replica's prefix cache or restart it. For a stall, take a stack dump and restart. For
                availability, check that the replica is up, and the log or Prometheus that alh reads. Otherwise look at
                what was deployed last, and run `alh probe` on the replica.
      - { alertname: AlhRegression, eval_time: 10m, exp_alerts: *regression }
      - { alertname: AlhRegression, eval_time: 17m, exp_alerts: [] }

  - name: the rule stands in only when alh's own alerts stop reaching Alertmanager
    interval: 1m
    input_series:
      - { series: 'alh_finding{run="prod", signal="stall"}', values: _ 1x60 }
      - { series: 'alh_deliveries_total{run="prod", receiver="alertmanager-1", result="delivered"}', values: 0+1x10 10x50 }
      - { series: 'alh_deliveries_total{run="prod", receiver="alertmanager-1", result="failed"}', values: 0x10 1+1x50 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname, run) (ALERTS{alertstate="firing", run!=""})', eval_time: 10m, exp_samples: [] }
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - { labels: '{alertname="AlhRegression", run="prod"}', value: 1 }
          - { labels: '{alertname="AlhAlertsUndelivered", run="prod"}', value: 1 }

  - name: a dropped message is reported, though later ones arrive
    interval: 1m
    input_series:
      - { series: 'alh_deliveries_total{run="prod", receiver="slack", result="dropped"}', values: 0x5 1x30 }
      - { series: 'alh_deliveries_total{run="prod", receiver="slack", result="delivered"}', values: 0+1x35 }
    promql_expr_test:
      - { expr: *firing, eval_time: 20m, exp_samples: [{ labels: '{alertname="AlhAlertsUndelivered", run="prod"}', value: 1 }] }

  - name: one of two watches dies, and the other moves to a new pod
    interval: 1m
    input_series:
      - { series: 'alh_run_info{run="a", command="watch"}', values: 1x10 stale }
      - { series: 'alh_run_info{run="b", command="watch", pod="old"}', values: 1x10 stale }
      - { series: 'alh_run_info{run="b", command="watch", pod="new"}', values: _x13 1x30 }
    promql_expr_test:
      - { expr: *firing, eval_time: 14m, exp_samples: [] }
      - { expr: *firing, eval_time: 20m, exp_samples: [{ labels: '{alertname="AlhDown", run="a"}', value: 1 }] }

  - name: a watch that never started
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="AlhDown"}', value: 1 }]

  - name: a watch that keeps restarting
    interval: 1m
    input_series:
      - { series: 'alh_run_info{run="prod", command="watch"}', values: 1x10 }
      - { series: 'alh_start_timestamp_seconds{run="prod"}', values: 0+60x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 3m, exp_samples: [] }
      - { expr: *firing, eval_time: 4m, exp_samples: [{ labels: '{alertname="AlhRestarting", run="prod"}', value: 1 }] }

  - name: one watch never judges anything, and another stops judging
    interval: 1m
    input_series:
      - { series: 'alh_run_info{run="never", command="watch"}', values: 1x30 }
      - { series: 'alh_start_timestamp_seconds{run="never"}', values: 0x30 }
      - { series: 'alh_run_info{run="later", command="watch"}', values: 1x30 }
      - { series: 'alh_start_timestamp_seconds{run="later"}', values: 0x30 }
      - { series: 'alh_last_evidence_timestamp_seconds{run="later"}', values: 0+60x10 600x20 }
      - { series: 'alh_last_judged_timestamp_seconds{run="later"}', values: 0+60x10 600x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 15m, exp_samples: [] }
      - { expr: *firing, eval_time: 16m, exp_samples: [{ labels: '{alertname="AlhBlind", run="never"}', value: 1 }] }
      - expr: *firing
        eval_time: 26m
        exp_samples:
          - { labels: '{alertname="AlhBlind", run="never"}', value: 1 }
          - { labels: '{alertname="AlhBlind", run="later"}', value: 1 }

  - name: an outage pages once, as alh's own finding
    interval: 1m
    input_series:
      - { series: 'alh_run_info{run="prod", command="watch"}', values: 1x60 }
      - { series: 'alh_last_evidence_timestamp_seconds{run="prod"}', values: 0x60 }
      - { series: 'alh_last_judged_timestamp_seconds{run="prod"}', values: 0+60x60 }
      - { series: 'alh_replica_up{run="prod", source="a"}', values: 0x60 }
      - { series: 'alh_sentinel_failing{run="prod", prompt_type="chat"}', values: 1x60 }
      - { series: 'alh_finding{run="prod", signal="availability", source="a", evidence="metrics"}', values: _ 1x59 }
    promql_expr_test:
      - { expr: *firing, eval_time: 1h, exp_samples: [{ labels: '{alertname="AlhRegression", run="prod"}', value: 1 }] }

  - name: a log that is idle for a night pages no one, and for over a day gets a warning
    interval: 5m
    input_series:
      - { series: 'alh_run_info{run="prod", command="watch"}', values: 1x400 }
      - { series: 'alh_last_evidence_timestamp_seconds{run="prod"}', values: 0x400 }
      - { series: 'alh_last_judged_timestamp_seconds{run="prod"}', values: 0+300x400 }
      - { series: 'alh_verdict{run="prod", verdict="inconclusive"}', values: 0 1x399 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[1d])', eval_time: 1d, exp_samples: [] }
      - { expr: *firing, eval_time: 31h, exp_samples: [{ labels: '{alertname="AlhCannotJudge", run="prod"}', value: 1 }] }

  - name: lasting trouble short of blindness
    interval: 1m
    input_series:
      - { series: 'alh_run_info{run="prod", command="watch"}', values: 1x400 }
      - { series: 'alh_replica_up{run="prod", source="a"}', values: 1x400 }
      - { series: 'alh_replica_up{run="prod", source="b"}', values: 0x400 }
      - { series: 'alh_event_loop_lag_seconds{run="prod"}', values: 8x20 0x380 }
      - { series: 'alh_verdict{run="prod", verdict="inconclusive"}', values: 1x400 }
      - { series: 'alh_sentinel_failing{run="prod", prompt_type="chat"}', values: 1x400 }
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="AlhReplicaUnreadable", run="prod"}', value: 1 }
          - { labels: '{alertname="AlhLagging", run="prod"}', value: 1 }
      - expr: *firing
        eval_time: 6h
        exp_samples:
          - { labels: '{alertname="AlhReplicaUnreadable", run="prod"}', value: 1 }
          - { labels: '{alertname="AlhCannotJudge", run="prod"}', value: 1 }
          - { labels: '{alertname="AlhSentinelsFailing", run="prod"}', value: 1 }
