"""Provokes a fault with schedules of overlapping requests, shrinks it, and writes a script that shows it."""
