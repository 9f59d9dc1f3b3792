"""Reads CSV tables, numbers and times as people really save them, for request logs and for traces alike."""
