"""Carries alerts to Alertmanager, webhooks and Grafana in tasks of their own, so that no receiver holds up a run."""
