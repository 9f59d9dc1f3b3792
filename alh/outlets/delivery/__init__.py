"""Carries alerts to Alertmanager, webhooks and Grafana in tasks of its own, so that no receiver holds up a run."""
