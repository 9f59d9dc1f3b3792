"""Reads text files and CSV tables as people really save them, for request logs and for traces alike."""
