"""Append, read, import and export records."""
