"""Sends sentinels and their fresh twins, within a budget. What they show is for the detector to say."""
