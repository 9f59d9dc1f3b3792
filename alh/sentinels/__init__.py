"""Sends sentinels and their fresh twins, within a budget."""
