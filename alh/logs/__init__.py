"""Reads, follows and exports request logs. Traces share its CSV, numbers and times."""
