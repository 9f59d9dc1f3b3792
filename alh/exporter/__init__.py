"""Serves a live run as Prometheus metrics. Their names are a promise, and docs/metrics.md lists them."""
