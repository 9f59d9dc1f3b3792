"""Turns a plan into records: the HTTP client, stream parsing, and metrics scraping."""
