"""Show a verdict to people and to other programs. Nothing here judges."""
