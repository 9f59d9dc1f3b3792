"""Follows a measure through a run, and finds drifts and steps at like load."""
