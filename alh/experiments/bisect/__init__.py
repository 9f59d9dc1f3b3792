"""Finds the release or the commit at which a command's verdict changes."""
