route:
  receiver: on-call
  # A damaged cache takes many prompt types together. They make one message.
  group_by: [alertname, run]

receivers:
  # As it stands, alerts show in Alertmanager's own page and go no further. Add pagerduty_configs or the like.
  - name: on-call

inhibit_rules:
  - source_matchers: [alertname = AlhBlind]
    target_matchers: [alertname =~ AlhReplicaUnreadable|AlhCannotJudge]
    equal: [run]
