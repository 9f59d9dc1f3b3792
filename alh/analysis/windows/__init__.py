"""Sums records over stretches of time, in memory that does not grow with the run."""
