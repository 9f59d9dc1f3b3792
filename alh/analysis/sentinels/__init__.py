"""Judges fixed prompts against their own baseline, and their fresh twins."""
