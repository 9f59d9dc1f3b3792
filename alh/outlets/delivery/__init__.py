"""Carries alerts to Alertmanager, webhooks and Grafana, in tasks of its own, so that a receiver cannot hold up a run."""
