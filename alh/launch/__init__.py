"""Start an engine, wait until it really answers, and stop its whole process tree."""
