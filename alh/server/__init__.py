"""Talks to one server: HTTP, streams, metrics, and each engine's dialect."""
