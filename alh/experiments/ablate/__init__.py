"""The same seeded soak with one thing changed at a time, and what the differences point to."""
