"""Turns prompts into records."""
