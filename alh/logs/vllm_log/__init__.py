"""vLLM's own log, read as if its metrics had been scraped."""
