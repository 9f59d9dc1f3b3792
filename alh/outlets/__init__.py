"""Where a live run's figures and alerts go: Prometheus, Alertmanager, webhooks and Grafana. Nothing here judges."""
